"""How much faster one model is than another, and how sure that is."""

import statistics
from collections.abc import Sequence
from itertools import product

from requant.record import Speedup

_CONFIDENCE = 0.99
_FEW_RUNS = 10
"""With fewer, every run of one model must beat every run of the other."""
_LAYOUT_NOISE = 1.08
"""Two sessions of one file can differ by this factor in every run, as their memory is laid out differently."""


def speedup_of(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """From the times of runs that took turns. Each run of `after` is compared with the runs on both sides of it, so
    that a drift in speed cancels, such as that of caches warming up after an interruption."""
    neighbours = [*zip(before, after, strict=True), *zip(before[1:], after[:-1], strict=True)]
    ratios = sorted(old / new for old, new in (neighbours if len(after) >= _FEW_RUNS else product(before, after)))
    ratio, outside = statistics.median(ratios), 2 * _outside_interval(len(after))  # each run is in two ratios
    low, high = min(ratios[outside], ratio / _LAYOUT_NOISE), max(ratios[-1 - outside], ratio * _LAYOUT_NOISE)
    return Speedup(ratio, low, high)


def _outside_interval(count: int) -> int:
    """How many sorted values at each end lie outside the confidence interval of their median, by the sign test."""
    spread = statistics.NormalDist().inv_cdf((1 + _CONFIDENCE) / 2) * count**0.5 / 2
    return max(0, int(count / 2 - spread) - 1)
