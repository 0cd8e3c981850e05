"""Runtimes run in a child process, so that a crash is an error like any other.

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
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from requant.errors import RequantError, RunError

T = TypeVar("T")
_PIPE_BYTES = 1 << 20
_held: dict[int, Any] = {}
"""In the child: what the parent has a `Remote` for."""


class Crash(RunError):
    """A runtime ended its process."""


class OutOfTime(RequantError):
    """A `time_limit` has passed. It is no `RunError`, which would be taken for the model's fault."""


_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """After so many seconds, a call that is under way is stopped, and no other begins."""
    token = _deadline.set(None if seconds is None else time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115, as it lives as long as the process
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(os.path.realpath(path) for path in sys.path)},
            pipesize=_PIPE_BYTES,
        )
        self.dropped: list[int] = []

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, runtime: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if (deadline := _deadline.get()) is None:
            return self._ask(runtime, function, arguments)
        if (left := deadline - time.monotonic()) > 0:
            (alarm := threading.Timer(left, self._process.kill)).start()
            try:
                return self._ask(runtime, function, arguments)
            except Crash:
                if time.monotonic() < deadline:
                    raise
            finally:
                alarm.cancel()
                alarm.join()
                if time.monotonic() >= deadline:  # the alarm may have gone off just after the answer
                    self.stop()
        raise OutOfTime(f"{runtime} ran out of time")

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

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._log)):
            with contextlib.suppress(OSError):
                stream.close()


class _InProcess:
    """Stands in where no interpreter can be started, as under an emulator. A crash then ends the process."""

    alive = True

    def __init__(self) -> None:
        self.dropped: list[int] = []

    def ask(self, runtime: str, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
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

    def child(self) -> _Child | _InProcess:
        with self.lock:
            if self.current is None or not self.current.alive:
                self.stop()
                try:
                    self.current = _Child()
                except OSError:
                    self.current = _InProcess()
            return self.current

    def stop(self) -> None:
        if self.current is not None:
            self.current.stop()


_keeper, _keys = _Keeper(), itertools.count()
atexit.register(_keeper.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keeper.forget)


def survives_crashes() -> bool:
    return isinstance(_keeper.child(), _Child)


def call(runtime: str, function: Callable[..., T], *arguments: Any) -> T:
    """Run a function in the child. A `Remote` among the arguments arrives as the thing itself."""
    with _keeper.lock:
        for each in (each for argument in arguments for each in (argument if type(argument) is list else [argument])):
            if isinstance(each, Remote):
                each.revive()
        return _keeper.child().ask(runtime, function, arguments)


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
        self._home: _Child | _InProcess | None = None
        self.revive()

    def revive(self) -> None:
        with _keeper.lock:
            if (child := _keeper.child()) is not self._home:
                with self._arguments() as arguments:
                    child.ask(self.runtime, _hold, (self._key, self._make, arguments))
                self._home = child
                weakref.finalize(self, child.dropped.append, self._key)

    def __call__(self, *arguments: Any) -> Any:
        return call(self.runtime, operator.call, self, *arguments)

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        return _fetch, (self._key,)


def start() -> None:
    """So that the child is ready when it is needed."""
    _keeper.child()


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """At the end, have the child free the sessions that are no longer held."""
    yield
    if (child := _keeper.current) is not None and child.dropped and child.alive:
        with contextlib.suppress(RunError, OutOfTime):
            call("", int)


def _hold(key: int, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    _held[key] = make(*arguments)


def _fetch(key: int) -> Any:
    return _held[key]


def serve() -> None:
    """The child's loop. It ends when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print banners
    import requant.runtimes.ort_child  # noqa: F401, while the parent is still compiling

    with contextlib.suppress(EOFError, BrokenPipeError):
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
