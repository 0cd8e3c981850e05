"""How long a runtime may take, and the thread that stops it then."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

from requant.support.errors import RequantError

_LEAST_SECONDS, _SECONDS_PER_BYTE = 60.0, 20e-6
"""A run may take a minute, and 20 seconds more for each MB of the model and its inputs."""
LOADING = 10
"""Loading may take so many times as long as a run, because some runtimes compile then."""
_TICK_SECONDS = 1.0

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


class Hang(RequantError):
    """A runtime did not answer, and was stopped. It is no `RunError`, after which callers would try it again."""


class OutOfTime(RequantError):
    """A `time_limit` has passed. It is no `RunError`, which would be taken for the model's fault."""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """After so many seconds, a call that is under way is stopped, and no other begins. An outer limit still holds."""
    deadlines = [_deadline.get(), None if seconds is None else time.monotonic() + seconds]
    token = _deadline.set(min((each for each in deadlines if each is not None), default=None))
    try:
        yield
    finally:
        _deadline.reset(token)


def patience(size: int) -> float:
    """The seconds after which a run counts as hung, for a model and inputs of `size` bytes."""
    return _LEAST_SECONDS + _SECONDS_PER_BYTE * size


def bytes_in(argument: object) -> int:
    """The size of a call's arguments. A path counts with the files beside it, where external data lies."""
    if isinstance(argument, bytes | str):
        return len(argument)
    if isinstance(argument, list | tuple | Mapping):
        return sum(map(bytes_in, argument.values() if isinstance(argument, Mapping) else argument))
    if isinstance(argument, Path):
        with contextlib.suppress(OSError):  # the runtime will say what is wrong with the file
            return sum(file.stat().st_size for file in argument.parent.iterdir() if file.is_file())
    return int(getattr(argument, "nbytes", 0))


@contextlib.contextmanager
def watching(runtime: str, kill: Callable[[], None], seconds: float) -> Iterator[None]:
    """Calls `kill` if the block passes `seconds` or the `time_limit`. It then raises `Hang` or `OutOfTime`."""
    deadline, done = _deadline.get(), threading.Event()
    late = OutOfTime(f"{runtime} ran out of time")
    if deadline is not None and time.monotonic() >= deadline:
        raise late
    verdict: list[RequantError] = []

    def watch() -> None:
        # Ticks are counted, and not the clock, so that a pause by Ctrl-Z is not taken for a hang.
        waited = 0.0
        while waited < seconds and (left := seconds if deadline is None else deadline - time.monotonic()) > 0:
            if done.wait(tick := min(_TICK_SECONDS, seconds, left)):
                return
            waited += tick
        message = f"{runtime} gave no answer in {seconds:.0f} seconds, and was stopped"
        remedy = "if the model has a loop that only real inputs end, give some with `--samples`"
        verdict.append(late if waited < seconds else Hang(message, remedy))
        kill()

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if verdict:
            raise verdict[0] from None
