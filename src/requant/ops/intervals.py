"""Bounds of an op's output, from bounds of its inputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute, count_along, operand, optional_operand
from requant.grid import Interval
from requant.ops.geometry import reduced_count
from requant.ops.patterns import power_of

Spans = Callable[[ir.Value], Interval]
LIKELY_COUNT = 1024
"""How many elements a sum of unknown length is taken to have."""
_LIKELY_QUOTIENT = 32
"""How many times under its largest value a divisor that may be zero is taken to stay."""
_ROUNDING = 2.0**-8
"""How far past its exact bound a value may lie, in the coarsest float type."""


@dataclass(frozen=True)
class Operands:
    """The span of any input by its index. Iterating gives those of the data inputs."""

    node: ir.Node
    data: tuple[int, ...] | None
    span_of: Spans
    likely: bool = False

    def __getitem__(self, index: int) -> Interval:
        return self.span_of(operand(self.node, index))

    def __iter__(self) -> Iterator[Interval]:
        given = (at for at, value in enumerate(self.node.inputs) if value is not None)
        return (self[at] for at in given if self.data is None or at in self.data)

    def count(self, count: float) -> float:
        return LIKELY_COUNT if self.likely and math.isinf(count) else count

    def biased(self, span: Interval, beta: float = 1.0) -> Interval:
        """Plus the third input, if there is one."""
        low, high = (0, 0) if optional_operand(self.node, 2) is None else times(self[2], Interval(beta, beta))
        return Interval(span.low + low, span.high + high)


Image = Callable[[ir.Node, Operands], Interval]


def symmetric(magnitude: float) -> Interval:
    return Interval(-magnitude, magnitude)


def times(first: Interval, second: Interval) -> Interval:
    ends = [a * b if a and b else 0.0 for a in first for b in second]
    return Interval(min(ends), max(ends))


def within(low: float, high: float) -> Image:
    return lambda node, inputs: Interval(low, high)


def gated(lowest: float) -> Image:
    """x times a gate between 0 and 1, which never falls under `lowest`."""
    return lambda node, inputs: Interval(max(lowest, min(inputs[0].low, 0.0)), max(inputs[0].high, 0.0))


def rising(function: Callable[[float], float]) -> Image:
    return lambda node, inputs: Interval(*(float(function(end)) for end in inputs[0]))


def stepping(function: Callable[[float], float]) -> Image:
    """For a function that rises in jumps, which a little float error may set off."""
    return lambda node, inputs: Interval(*(float(function(end)) for end in _with_rounding(inputs[0])))


def cast(node: ir.Node, inputs: Operands) -> Interval:
    return inputs[0] if node.outputs[0].dtype == ir.DataType.FLOAT else _with_rounding(inputs[0])


def total(node: ir.Node, inputs: Operands) -> Interval:
    return Interval(*map(sum, zip(*inputs, strict=True)))


def difference(node: ir.Node, inputs: Operands) -> Interval:
    return Interval(inputs[0].low - inputs[1].high, inputs[0].high - inputs[1].low)


def product(node: ir.Node, inputs: Operands) -> Interval:
    return times(inputs[0], inputs[1]) if power_of(node) is None else power(node, inputs)


def quotient(node: ir.Node, inputs: Operands) -> Interval:
    return times(inputs[0], _raised(inputs[1], -1, inputs.likely))


def power(node: ir.Node, inputs: Operands) -> Interval:
    exponent = power_of(node)
    return Interval() if exponent is None else _raised(inputs[0], exponent, inputs.likely)


def average(node: ir.Node, inputs: Operands) -> Interval:
    if attribute(node, "mode") == "cubic":  # it overshoots
        return Interval()
    return inputs[0].hull(Interval(0.0, 0.0))  # padding may count


def sloped(node: ir.Node, inputs: Operands) -> Interval:
    return inputs[0].hull(times(inputs[0], inputs[1]))


def accumulated(node: ir.Node, inputs: Operands) -> Interval:
    """The axes may be empty."""
    return times(inputs[0], Interval(0.0, inputs.count(reduced_count(node))))


def summed_magnitudes(exponent: int, root: int = 1) -> Image:
    def image(node: ir.Node, inputs: Operands) -> Interval:
        return Interval(
            0.0, (inputs.count(reduced_count(node)) * np.float64(inputs[0].magnitude) ** exponent) ** (1 / root)
        )

    return image


def normalized(first_axis: int | None) -> Image:
    """No element is more standard deviations from the mean than the root of their number."""

    def image(node: ir.Node, inputs: Operands) -> Interval:
        first = attribute(node, "axis", -1) if first_axis is None else first_axis
        span = symmetric(math.sqrt(inputs.count(count_along(operand(node), slice(first, None)))))
        return inputs.biased(span if optional_operand(node, 1) is None else times(span, inputs[1]))

    return image


def _with_rounding(span: Interval) -> Interval:
    return times(span, Interval(1 - _ROUNDING, 1 + _ROUNDING))


def _raised(span: Interval, exponent: float, likely: bool) -> Interval:
    if exponent != round(exponent):
        span = span.clamped(Interval(0.0, math.inf))
    points = [*span, *([0.0] if span.low < 0 < span.high else [])]
    if exponent < 0 and likely:
        least = span.magnitude / _LIKELY_QUOTIENT
        points = [math.copysign(max(abs(point), least), point) for point in points]
    elif exponent < 0 and span.low <= 0 <= span.high:
        return Interval()
    ends = np.power(np.array(points, np.float64), exponent)
    return Interval(float(ends.min()), float(ends.max()))
