"""The interface of a runtime, and what is the same for all: importing, running, timing and failing."""

import contextlib
import importlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType

import onnx_ir as ir

from requant.errors import InputError, RequantError, RunError
from requant.grid import Array

Feed = Mapping[str, Array]
Session = Callable[[Feed], list[Array]]
"""Runs a loaded model, and gives its outputs in order. It raises `RunError` when it cannot."""
Loader = Callable[[ir.Model], Session]


@contextlib.contextmanager
def as_run_error(runtime: str, verb: str) -> Iterator[None]:
    """A runtime's own complaint, on one line and cut to a readable length."""
    try:
        yield
    except RequantError:
        raise
    except Exception as error:  # their exceptions share no base of their own
        cause = re.sub(r"(?m)^(Exception from.*|\[ONNXRuntimeError\] : )", "", str(error))
        raise RunError(f"{runtime} cannot {verb} the model: {' '.join(cause.split())[:400]}") from error


def run_all(session: Session, feeds: Sequence[Feed]) -> list[list[Array]]:
    """Outputs for each feed, by output."""
    return [list(column) for column in zip(*map(session, feeds), strict=True)]


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs the `{extra}` extra, and `{module}` cannot be imported ({error})",
            f'run `pip install ".[{extra}]"` in a clone of requant',
        ) from error


def time_interleaved(sessions: Sequence[Session], feed: Feed, seconds: float, least: int = 5) -> list[list[float]]:
    """Each session's run times. They take turns, so that a busy moment slows all of them alike."""
    for session in sessions:
        session(feed)
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < least or time.perf_counter() < deadline:
        for session, record in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session(feed)
            record.append(time.perf_counter() - start)
    return times
