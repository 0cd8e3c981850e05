"""Time a run without the time for which other programs had its core.

On a busy machine a short run often fits into one time slice and a long one never does, so even runs that take turns are
slowed unequally on the wall clock.
"""

import functools
import sys
import time
from collections.abc import Callable

_FINE_TICK = 1e-4
"""Seconds. Some sandboxes count CPU time in ticks that are longer than a whole run."""


def seconds_of(run: Callable[[], object]) -> float:
    """The CPU time of this thread, unless the run waited for another thread or a device: then the time on the wall."""
    waits, cpu_start, start = _waits(), time.thread_time(), time.perf_counter()
    run()
    wall, cpu = time.perf_counter() - start, time.thread_time() - cpu_start
    return min(wall, cpu) if waits is not None and waits == _waits() and _cpu_clock_is_fine() else wall


def _waits() -> int | None:
    """How often this thread has given up its core of its own accord. Windows does not tell."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


@functools.cache
def _cpu_clock_is_fine() -> bool:
    def tick() -> float:
        start = time.thread_time()
        while (now := time.thread_time()) == start:
            pass
        return now - start

    return min(tick() for _ in range(3)) < _FINE_TICK
