"""The interface of a runtime, and what is the same for all: importing, running, timing and failing."""

import contextlib
import importlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import onnx_ir as ir

from requant.execution.child import Remote, call
from requant.execution.scratch import NoScratchSpace, scratch_folder, writing_scratch
from requant.execution.stopwatch import seconds_of
from requant.graph.save import INLINE_LIMIT, serialize, weight_bytes, write_scratch
from requant.grid import Array
from requant.support.errors import InputError

Feed = Mapping[str, Array]
Session = Callable[[Feed], list[Array]]
"""Runs a loaded model, and gives its outputs in order. It raises `RunError` when it cannot."""
Loader = Callable[[ir.Model], Session]
_FEWEST_ROUNDS = 5


@contextlib.contextmanager
def for_loading(model: ir.Model) -> Iterator[Path | bytes]:
    """The path of a scratch file. If none can be written, the model's bytes, which take more memory."""
    with contextlib.ExitStack() as stack:
        source: Path | bytes
        try:
            source = stack.enter_context(_on_disk(model))
        except NoScratchSpace:
            if weight_bytes(model) > INLINE_LIMIT:
                raise
            source = serialize(model)
        yield source


@contextlib.contextmanager
def _on_disk(model: ir.Model) -> Iterator[Path]:
    with scratch_folder() as folder:
        with writing_scratch():
            write_scratch(model, path := folder / "model.onnx")
        yield path


def load_in_child(runtime: str, make: Callable[..., Session], model: ir.Model, *more: object) -> Session:
    """`make` takes the model's path or its bytes, and `more`."""

    @contextlib.contextmanager
    def arguments() -> Iterator[tuple[object, ...]]:
        with for_loading(model) as source:
            yield source, *more

    return Remote(runtime, make, arguments)


def run_all(session: Session, feeds: Sequence[Feed]) -> list[list[Array]]:
    """Outputs for each feed, by output."""
    return [list(column) for column in zip(*map(session, feeds), strict=True)]


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        from requant.support.installing import how_to_add_extra

        message = f"this needs the `{extra}` extra, and `{module}` cannot be imported ({error})"
        raise InputError(message, how_to_add_extra(extra)) from error


def time_interleaved(sessions: Sequence[Session], feeds: Sequence[Feed], seconds: float) -> list[list[float]]:
    """Each session's run times on its feed. They take turns, so that a change in the machine's speed meets all."""
    return call("the runtime", time_in_turns, list(sessions), feeds, seconds, lasting=seconds)


def time_once(session: Session, feeds: Sequence[Feed]) -> float:
    """The seconds of one run on each feed."""
    return call("the runtime", _time_once, session, feeds)


def _time_once(session: Session, feeds: Sequence[Feed]) -> float:
    start = time.perf_counter()
    for feed in feeds:
        session(feed)
    return time.perf_counter() - start


def time_in_turns(sessions: Sequence[Session], feeds: Sequence[Feed], seconds: float) -> list[list[float]]:
    """The same in this process."""
    for session, feed in zip(sessions, feeds, strict=True):
        session(feed)
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for session, feed, record in zip(sessions, feeds, times, strict=True):
            record.append(seconds_of(partial(session, feed)))
    return times
