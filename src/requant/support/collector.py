"""Keep Python's cycle collector away from objects that are known to be alive."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is millions of small live objects, and scanning them for cycles takes half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def import_for_good(module: str) -> None:
    """For a process of our own: what has been made so far is never scanned again."""
    if module not in sys.modules:
        with collector_paused():
            importlib.import_module(module)
            gc.freeze()
