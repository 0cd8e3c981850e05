"""Choose a grid for a range of real values."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from requant.grid.grid import Grid
from requant.grid.storage import Array, Storage


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    def hull(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def clamped(self, limits: Interval) -> Interval:
        """What is left of these values after clipping them to `limits`."""
        return Interval(*(min(max(end, limits.low), limits.high) for end in self))


def grid_for_range(span: Interval, storage: Storage, *, symmetric: bool = False, real: DTypeLike = np.float32) -> Grid:
    """The finest per-tensor grid that covers a finite `span` and zero."""
    low, high = min(span.low, 0.0), max(span.high, 0.0)
    levels = storage.highest - storage.lowest
    if high - low < 1e-30:
        low, high = 0.0, 1.0
    below = (levels + 1) // 2 if symmetric else round(-low / (high - low) * levels)
    below = min(max(below, int(low < 0)), levels - int(high > 0))
    # The zero point is an integer, so one side decides the scale and the other has room to spare.
    usable_below = below - 1 if symmetric else below
    scale = max(-low / usable_below if low < 0 else 0.0, high / (levels - below) if high > 0 else 0.0)
    return Grid.of(storage, np.asarray(scale).astype(real), storage.lowest + below)


def quantize_bias(bias: Array, units: ArrayLike) -> tuple[Array, Array]:
    """A bias in whole counts of an accumulator's unit, still as floats, and how far each entry moved."""
    with np.errstate(all="ignore"):
        counts = np.rint(bias / units)
        return counts, np.abs(counts * units - bias)
