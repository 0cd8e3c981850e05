"""Choose a tensor's grid from its histogram."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from requant.grid import Array, Grid, Interval, Storage, grid_for_range
from requant.passes.legalize.edges import overhang
from requant.passes.quantize.activation_curve import ActivationCurve
from requant.passes.quantize.histogram import Histogram

_MOST_HEADROOM = 0.1
_TAIL = 1e-4
_SHRINKS = 0.9 ** np.arange(32)
_SHARING_PENALTY = 4.0
"""How much more squared error a grid may bring if it saves a requantization."""


@dataclass(frozen=True)
class GridChoice:
    histogram: Histogram
    curve: ActivationCurve
    window: Interval
    """Values beyond this make no difference, or cannot occur."""
    storage: Storage
    symmetric: bool
    real: np.dtype[np.generic]
    room: float = 1.0
    """How many times wider than the samples' range the grid is made."""

    def best(self, method: str, neighbours: Iterable[Grid] = ()) -> Grid:
        """`neighbours` are the grids through which some readers already see the tensor."""
        needed = self.curve.trimmed(self.histogram.needed.clamped(self.window))
        span = self._span(method)
        if any(self.histogram.needed):
            span = span.hull(Interval(*(end * (1 + _MOST_HEADROOM) for end in needed)).clamped(self.window))

        def holds_needed(grid: Grid) -> bool:
            return not any(self.histogram.needed) or overhang(needed, grid) <= grid.step

        grid = min([self._covering(span), *filter(holds_needed, self._aligned(span))], key=self.error)
        shared = min(filter(holds_needed, neighbours), key=self.error, default=None)
        return shared if shared is not None and self.error(shared) <= _SHARING_PENALTY * self.error(grid) else grid

    def error(self, grid: Grid) -> float:
        """The mean squared error that the model sees."""
        values, shares, seen = self._points
        return float(shares @ np.square(self.curve(grid.round(values).astype(np.float64)) - seen))

    def clarity(self, grid: Grid) -> float:
        """Signal over noise, as a ratio."""
        _, shares, seen = self._points
        return float(shares @ np.square(seen)) / error if (error := self.error(grid)) else math.inf

    @cached_property
    def _points(self) -> tuple[Array, Array, Array]:
        values, shares = self.histogram.points()
        values = values.clip(*self.window)
        return values, shares, self.curve(values)

    def _span(self, method: str) -> Interval:
        span = self.histogram.without_tails(_TAIL) if method == "percentile" else self._with_headroom()
        if method == "minmax":
            span = Interval(span.low * self.room, span.high * self.room)
        span = self.curve.trimmed(span.clamped(self.window))
        if method != "mse":
            return span
        for _ in range(2):
            both = [Interval(span.low * shrink, span.high * shrink) for shrink in _SHRINKS]
            ends = [(Interval(span.low, high), Interval(low, span.high)) for low, high in both]
            spans = [*both, *(one for pair in ends for one in pair)]
            span = min(spans, key=lambda one: self.error(self._covering(one)))
        return span

    def _with_headroom(self) -> Interval:
        """Widen a range, since one more sample may move an end about as far as the last record did."""
        ends = zip(self.histogram.extent, self.histogram.runners_up, strict=True)
        return Interval(*(end + math.copysign(min(abs(end - up), _MOST_HEADROOM * abs(end)), end) for end, up in ends))

    def _covering(self, span: Interval) -> Grid:
        return grid_for_range(span, self.storage, symmetric=self.symmetric, real=self.real)

    def _aligned(self, span: Interval) -> Iterator[Grid]:
        """A step that goes an odd number of times into the next one makes rounding twice the same as once."""
        parts = math.floor(self.curve.step / max(self._covering(span).step, 1e-36) + 1e-6)
        if parts < 1:
            yield from self._clipping(span) if self.curve.step and not self.symmetric else ()
            return
        step = self.curve.step / (parts - 1 + parts % 2)
        low, high = min(span.low, 0.0), max(span.high, 0.0)
        stretch = step / self._covering(span).step
        yield self._covering(Interval(low * stretch, high * stretch)).but(scale=step)

    def _clipping(self, span: Interval) -> Iterator[Grid]:
        """The next step itself, from either end of the span. Before a LeakyRelu, a long tail matters little."""
        width = self.curve.step * (self.storage.highest - self.storage.lowest)
        for low in (min(span.low, 0.0), max(span.high, 0.0) - width):
            if low <= 0 <= low + width:
                yield self._covering(Interval(low, low + width)).but(scale=self.curve.step)
