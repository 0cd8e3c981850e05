"""The exponents at which a tensor fits float16. At the exponent e, a tensor holds its true values over 2^e."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from requant.backends.float16.analysis.extents import SMALLEST, Extents
from requant.ops.patterns import DecomposedNorm
from requant.options import Options

FARTHEST = 120
"""No factor is larger than float32 can hold."""
_UNDERFLOW_HEADROOM = 4
"""Bits that a rescaled tensor keeps above the least that it needs."""
_ROUNDING = 1 + 2.0**-9
"""Rounded operands can take a result a little past its exact bound."""
_LEAST_MEAN_SQUARE = 2.0**-17
"""It then has eight bits, and its root nine."""


class Window(NamedTuple):
    """Under `low` a tensor overflows, and over `high` it underflows."""

    low: int = -FARTHEST
    high: int = FARTHEST

    @property
    def empty(self) -> bool:
        return self.low > self.high

    def holds(self, exponent: float) -> bool:
        return self.low <= exponent <= self.high

    def meet(self, other: Window) -> Window:
        return Window(max(self.low, other.low), min(self.high, other.high))

    def narrowed(self, other: Window) -> Window:
        """The overlap, if there is one; else this window."""
        return self if self.meet(other).empty else self.meet(other)

    def nearest(self, exponent: int = 0) -> int:
        """Where both ends cannot be kept, overflow is the worse."""
        return max(min(exponent, self.high), self.low)


class Windows:
    def __init__(self, extents: Extents, options: Options) -> None:
        self.extents = extents
        self.limit, self._headroom = options.float16_limit, options.float16_headroom

    def __getitem__(self, value: ir.Value) -> Window:
        extent = self.extents[value]
        top = extent.top if extent.source == "grid" else extent.top * _ROUNDING
        low = self._lowest(top, measured=extent.source in ("samples", "estimate"))
        high = _floor_log2(extent.resolution / SMALLEST)
        if extent.source == "guess":  # a guess may show a danger, but it cannot show room
            low, high = max(low, 0), max(high, 0)
        return Window(low, high)

    def comfortable(self, value: ir.Value) -> Window:
        """The window without the exponents that come close to underflow, unless there is no other or it is 0."""
        low, high = self[value]
        return Window(low, max(high - _UNDERFLOW_HEADROOM, min(high, max(low, 0))))

    def of_norm(self, norm: DecomposedNorm) -> Window:
        """The exponents of the source at which the squares fit as well."""
        extents, source = self.extents, self.extents[norm.source]
        if source.source == "guess" or math.isinf(norm.growth):
            return Window(0, -1)
        square = (source.top * source.top * norm.growth + norm.epsilon) * _ROUNDING
        if not source.proved:  # headroom is for larger values, and their squares need it twice
            square *= self._headroom
        # A row that is smaller than a step of its grid was lost by the model itself.
        least = extents.least(norm.mean_square) if norm.mean_square in extents.seen else source.step**2 + norm.epsilon
        low = math.ceil(self._lowest(square, measured=not source.proved) / 2)
        return self[norm.source].meet(Window(low, _floor_log2(least / _LEAST_MEAN_SQUARE) // 2))

    def _lowest(self, top: float, *, measured: bool) -> int:
        """A proved bound needs no headroom to stay as it is. Other inputs can pass one that was measured."""
        low = -_floor_log2(self.limit / self._headroom / top) if top else -FARTHEST
        return min(low, 0) if top <= self.limit and not measured else low


def _floor_log2(number: float) -> int:
    return FARTHEST if number > 2.0**FARTHEST else -FARTHEST if number < 2.0**-FARTHEST else math.frexp(number)[1] - 1


class Groups:
    """Tensors that should share an exponent, because linear ops tie them together: a residual stream, for one.

    A union-find in which each group keeps the exponents that suit all of its members.

    A request that cannot be met is dropped. That costs one explicit Mul, and is never wrong.
    """

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._parents: dict[ir.Value, ir.Value] = {}
        self._shared: dict[ir.Value, Window] = {}

    def leader(self, value: ir.Value) -> ir.Value:
        leader = value
        while leader in self._parents:
            leader = self._parents[leader]
        while value in self._parents:
            self._parents[value], value = leader, self._parents[value]
        return leader

    def __getitem__(self, value: ir.Value) -> Window:
        leader = self.leader(value)
        if leader not in self._shared:
            self._shared[leader] = self._windows.comfortable(leader)
        return self._shared[leader]

    def prefer(self, value: ir.Value, window: Window) -> bool:
        narrowed = self[value].meet(window)
        if not narrowed.empty:
            self._shared[self.leader(value)] = narrowed
        return not narrowed.empty

    def join(self, first: ir.Value, second: ir.Value) -> None:
        if self.leader(first) is not self.leader(second) and self.prefer(first, self[second]):
            self._parents[self.leader(second)] = self.leader(first)
