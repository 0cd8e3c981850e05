"""Make sure that no child process and no scratch file outlives this process.

A process that is killed cannot clean up, and a runtime that hangs cannot notice that its parent is gone. So a small
process, the janitor, is told through a pipe what there is to remove. It removes that when the pipe closes.
"""

import atexit
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from requant.support.interpreter import start_python

Litter = int | str
"""The id of a process, or the absolute path of a file or a folder."""
_ATTEMPTS, _PAUSE_SECONDS = 40, 0.05


class _Janitor:
    def __init__(self) -> None:
        self.litter: set[Litter] = set()
        self.busy: set[str] = set()
        """Paths that are done with, but could not be removed. Windows refuses while a runtime has them open."""
        self.process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def tell(self, litter: Litter, *, exists: bool) -> None:
        (self.litter.add if exists else self.litter.discard)(litter)
        with self._lock, contextlib.suppress(OSError):  # with no janitor, `clean_up` still covers every orderly end
            self.process = self.process or start_python(
                "-c",
                f"import {__name__} as janitor; janitor.serve()",
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # a signal to the whole process group must not reach it
            )
            assert self.process.stdin is not None
            self.process.stdin.write(json.dumps([litter, exists]).encode() + b"\n")

    def close_pipe(self) -> None:
        if self.process is not None and self.process.stdin is not None:
            self.process.stdin.close()


_janitor = _Janitor()


def watch(litter: Litter) -> None:
    _janitor.tell(litter, exists=True)


def forget(litter: Litter) -> None:
    """A process must be forgotten as soon as it has ended, because another may get its id."""
    if litter in _janitor.litter:
        _janitor.tell(litter, exists=False)


@contextlib.contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """The file or folder that the block makes at `path` is removed afterwards, or as soon as that is possible."""
    watch(name := str(path.absolute()))
    try:
        yield path
    finally:
        _remove_or_postpone(name)


def retry_removals() -> None:
    for name in list(_janitor.busy):
        _remove_or_postpone(name)


def _remove_or_postpone(name: str) -> None:
    if _removed(name):
        _janitor.busy.discard(name)
        forget(name)
    else:
        _janitor.busy.add(name)


def _removed(name: str) -> bool:
    try:
        if Path(name).is_dir():
            shutil.rmtree(name)
        else:
            Path(name).unlink()
    except OSError:
        return not os.path.lexists(name)
    return True


def _sweep(litter: Collection[Litter]) -> None:
    for process in (each for each in litter if isinstance(each, int)):
        with contextlib.suppress(OSError):
            os.kill(process, getattr(signal, "SIGKILL", signal.SIGTERM))  # on Windows, SIGTERM cannot be caught
    names = [each for each in litter if isinstance(each, str)]
    for _ in range(_ATTEMPTS):  # a killed process holds its files for a moment longer
        if not (names := [name for name in names if not _removed(name)]):
            break
        time.sleep(_PAUSE_SECONDS)


@atexit.register
def clean_up() -> None:
    """Do the janitor's work now, and end it. For a process that is about to exit."""
    _sweep(list(_janitor.litter))
    _janitor.litter.clear()
    if _janitor.process is not None:
        _janitor.process.kill()
        _janitor.process.wait()
        _janitor.close_pipe()


def _after_fork() -> None:
    """A forked process must leave its parent's litter alone, and must not keep the parent's pipe open."""
    global _janitor
    _janitor.close_pipe()
    _janitor = _Janitor()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def serve() -> None:
    """The janitor's loop."""
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):  # a service manager or a Windows console signals every process
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    litter: set[Litter] = set()
    for each, exists in map(json.loads, sys.stdin.buffer):
        (litter.add if exists else litter.discard)(each)
    _sweep(litter)
