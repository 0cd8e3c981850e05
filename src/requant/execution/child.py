"""Runtimes run in a child process, so that a crash or a hang is an error like any other.

One child serves a process for as long as it lives. Functions are sent by name, and arguments are pickled.
"""

import atexit
import contextlib
import itertools
import operator
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from requant.execution.watchdog import LOADING, Hang, OutOfTime, bytes_in, patience, watching
from requant.support import janitor
from requant.support.errors import RunError
from requant.support.interpreter import start_python

T = TypeVar("T")
_PIPE_BYTES = 1 << 20
_READY = b"requant is ready\n"
_held: dict[int, Any] = {}
"""In the child: what the parent has a `Remote` for."""


class Crash(RunError):
    """A runtime ended its process."""


class _Child:
    def __init__(self) -> None:
        self._log = _open_log()
        try:
            self._process = start_python(
                "-c",
                f"import {__name__} as child; child.serve()",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pipesize=_PIPE_BYTES,
            )
        except OSError:
            self._log.close()
            raise
        janitor.watch(self._process.pid)
        self._ready = False
        self.dropped: list[int] = []

    @property
    def alive(self) -> bool:
        if self._process.poll() is not None:
            janitor.forget(self._process.pid)
        return self._process.returncode is None

    def comes_up(self) -> bool:
        """Wait for its greeting. An interpreter that cannot import requant ends without one."""
        if not self._ready and (replies := self._process.stdout) is not None and not replies.closed:
            with contextlib.suppress(Hang), watching("Python", self.kill, patience(0)):
                self._ready = any(line.endswith(_READY) for line in replies)  # start-up hooks may print first
        return self._ready

    def ask(self, runtime: str, function: Callable[..., T], arguments: tuple[Any, ...], seconds: float) -> T:
        with watching(runtime, self.kill, seconds):
            return self._ask(runtime, function, arguments)

    def _ask(self, runtime: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        start = os.fstat(self._log.fileno()).st_size
        try:
            pickle.dump((dropped, function, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            answer: tuple[T, BaseException | None] = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise Crash(f"{runtime} crashed: {self._epitaph(start)}") from error
        except BaseException:  # half a message is left in a pipe
            self.stop()
            raise
        if answer[1] is not None:
            raise answer[1]
        return answer[0]

    def _epitaph(self, start: int) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(start)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.stop()
        status = self._process.returncode
        how = signal.strsignal(-status) if status < 0 else f"it ended with status {status}"
        return ". ".join([str(how), *last_words])[:400]

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        janitor.forget(self._process.pid)

    def stop(self) -> None:
        self.kill()
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._log)):
            with contextlib.suppress(OSError):
                stream.close()


def _open_log() -> IO[bytes]:
    """For what runtimes print. A full temporary folder costs only their last words."""
    try:
        return tempfile.TemporaryFile()
    except OSError:
        return open(os.devnull, "w+b")  # noqa: PTH123


class _InProcess:
    """Stands in where no interpreter can be started, as in a frozen application or under an emulator. A crash then
    ends the process, and a hang is not stopped."""

    alive = True

    def __init__(self) -> None:
        self.dropped: list[int] = []

    def comes_up(self) -> bool:
        return True

    def ask(self, runtime: str, function: Callable[..., T], arguments: tuple[Any, ...], seconds: float) -> T:
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        result: T
        result, error = _answer(dropped, function, pickle.loads(pickle.dumps(arguments)))
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        _held.clear()


class _Keeper:
    """Starts a child when there is none, or the last has died."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked process must leave its parent's child alone."""
        self.lock = threading.RLock()
        self.current: _Child | _InProcess | None = None

    def start(self) -> _Child | _InProcess:
        with self.lock:
            if self.current is None or not self.current.alive:
                self.stop()
                try:
                    self.current = _Child()
                except OSError:
                    self.current = _InProcess()
            return self.current

    def child(self) -> _Child | _InProcess:
        with self.lock:
            if not (child := self.start()).comes_up():
                child.stop()
                child = self.current = _InProcess()
            return child

    def stop(self) -> None:
        if self.current is not None:
            self.current.stop()


_keeper, _keys = _Keeper(), itertools.count()
atexit.register(_keeper.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keeper.forget)


def survives_crashes() -> bool:
    return isinstance(_keeper.child(), _Child)


def call(runtime: str, function: Callable[..., T], *arguments: Any, lasting: float = 0) -> T:
    """Run a function in the child. A `Remote` among the arguments arrives as the thing itself. A function that is
    meant to go on for some seconds gives them as `lasting`."""
    with _keeper.lock:
        for each in (each for argument in arguments for each in (argument if type(argument) is list else [argument])):
            if isinstance(each, Remote):
                each.revive()
        return _keeper.child().ask(runtime, function, arguments, lasting + patience(bytes_in(arguments)))


class Remote:
    """A callable that lives in the child. After a crash it is made again.

    `arguments` gives those of `make`, in a context that keeps any files that they name.
    """

    def __init__(
        self,
        runtime: str,
        make: Callable[..., Any],
        arguments: Callable[[], contextlib.AbstractContextManager[tuple[Any, ...]]],
    ) -> None:
        self.runtime, self._make, self._arguments = runtime, make, arguments
        self._key = next(_keys)
        self.nbytes = 0
        """Of the model, which sets how long a call may take."""
        self._home: _Child | _InProcess | None = None
        self.revive()

    def revive(self) -> None:
        with _keeper.lock:
            if (child := _keeper.child()) is not self._home:
                with self._arguments() as arguments:
                    self.nbytes = bytes_in(arguments)
                    child.ask(self.runtime, _hold, (self._key, self._make, arguments), LOADING * patience(self.nbytes))
                self._home = child
                weakref.finalize(self, child.dropped.append, self._key)

    def __call__(self, *arguments: Any) -> Any:
        return call(self.runtime, operator.call, self, *arguments)

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        return _fetch, (self._key,)


def start() -> None:
    """So that the child is ready when it is needed."""
    _keeper.start()


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """At the end, have the child free the sessions that are no longer held, and remove the files that they held."""
    yield
    if (child := _keeper.current) is not None and child.dropped and child.alive:
        with contextlib.suppress(RunError, OutOfTime, Hang):
            call("", int)
    janitor.retry_removals()


def _hold(key: int, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    _held[key] = make(*arguments)


def _fetch(key: int) -> Any:
    return _held[key]


def serve() -> None:
    """The child's loop. When the parent ends, so does this, or else the janitor kills it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print banners
    import requant.execution.ort_child  # noqa: F401, while the parent is still compiling

    with contextlib.suppress(EOFError, BrokenPipeError):
        replies.write(_READY)
        replies.flush()
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    os._exit(0)


def _answer(dropped: list[int], function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    for key in dropped:
        del _held[key]
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error
