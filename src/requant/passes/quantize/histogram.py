"""The values that a tensor takes over any number of samples, in constant memory."""

import math

import numpy as np

from requant.grid import Array, Interval

_BINS = 4096
"""On each side of zero."""
_HUGE = 1e30
"""Masks hold the lowest float, or infinity. This does as well, and a grid can reach it."""


class Histogram:
    """Bins are a power of two wide, so they merge exactly as the range grows, in any order of samples."""

    def __init__(self) -> None:
        self._has_nan = False
        self._counts = np.zeros(2 * _BINS)
        self._width = 0.0
        self._zeros = 0.0
        self._lows: list[float] = []
        self._highs: list[float] = []
        self.needed = Interval(0.0, 0.0)
        """What a grid must hold besides the values that are counted."""

    def add(self, sample: Array, stride: int = 1) -> None:
        """Only one value in `stride` is counted, but the extremes are those of all."""
        values = np.asarray(sample, np.float32).ravel()
        if not values.size:
            return
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if math.isnan(low):
            self._has_nan = True
            return
        values = values[::stride]
        if max(-low, high) > _HUGE:
            values, low, high = values.clip(-_HUGE, _HUGE), max(low, -_HUGE), min(high, _HUGE)
        self._lows, self._highs = sorted([*self._lows, low])[:2], sorted([*self._highs, high])[-2:]
        self._cover(max(-low, high))
        zeros = values.size - np.count_nonzero(values)
        bins = np.floor(values / np.float32(self._width)).astype(np.intp) + _BINS
        self._counts += stride * np.bincount(bins, minlength=2 * _BINS)
        self._counts[_BINS] -= stride * zeros
        self._zeros += stride * zeros

    @property
    def usable(self) -> bool:
        """Whether any values came, and no NaN."""
        return bool(self._highs) and not self._has_nan

    @property
    def extent(self) -> Interval:
        """From the lowest value to the highest, and zero."""
        return Interval(min(self._lows, default=0.0), max(self._highs, default=0.0))

    @property
    def runners_up(self) -> Interval:
        """The extent if the sample that set each end had been left out."""
        return Interval(max(self._lows, default=0.0), min(self._highs, default=0.0))

    @property
    def power(self) -> float:
        """The mean square."""
        values, shares = self.points()
        return float(shares @ np.square(values))

    def points(self) -> tuple[Array, Array]:
        """Values in rising order, and the share of the tensor at each."""
        centres = np.insert((np.arange(-_BINS, _BINS) + 0.5) * self._width, _BINS, 0.0)
        counts = np.insert(self._counts, _BINS, self._zeros)
        return centres[counts > 0].clip(*self.extent), counts[counts > 0] / max(counts.sum(), 1)

    def without_tails(self, share: float) -> Interval:
        """The range that leaves out this share of the values at each end."""
        values, shares = self.points()
        if not values.size:
            return self.extent
        low, high = values[np.cumsum(shares) > share][0], values[::-1][np.cumsum(shares[::-1]) > share][0]
        return Interval(float(low) - self._width / 2, float(high) + self._width / 2).clamped(self.extent)

    def _cover(self, magnitude: float) -> None:
        width = math.ldexp(1 / _BINS, math.frexp(max(magnitude, 1 / _HUGE))[1])
        if width > self._width:
            merged = np.floor(np.arange(-_BINS, _BINS) * max(self._width / width, 0.5 / _BINS)).astype(np.intp)
            self._counts = np.bincount(merged + _BINS, self._counts, 2 * _BINS).astype(self._counts.dtype)
            self._width = width
