"""Tell whoever is listening which step of a long run has begun."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], object] | None] = ContextVar("listener", default=None)


def step(description: str) -> None:
    if (listener := _listener.get()) is not None:
        listener(description)


@contextlib.contextmanager
def listening(listener: Callable[[str], object]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def within(subject: str) -> Iterator[None]:
    """Say of each step what it is done for."""
    outer = _listener.get()
    with listening(lambda description: outer and outer(f"{subject}: {description}")):
        yield
