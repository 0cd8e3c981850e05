"""Ops that compute new values: sums, products, normalizations and pointwise functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from requant.graph.nodes import attribute
from requant.grid import Interval
from requant.ops.rule import Kind, Rule, Scaling, Table, rows

Image = Callable[[ir.Node, Sequence[Interval]], Interval]


def _sum(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    return Interval(sum(span.low for span in inputs), sum(span.high for span in inputs))


def _difference(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    return Interval(inputs[0].low - inputs[1].high, inputs[0].high - inputs[1].low)


def _product(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    ends = [a * b if a and b else 0.0 for a in inputs[0] for b in inputs[1]]
    return Interval(min(ends), max(ends))


def _average(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    return inputs[0].hull(Interval(0.0, 0.0))  # padding may count


def _within(low: float, high: float) -> Image:
    return lambda node, inputs: Interval(low, high)


def _gated(lowest: float) -> Image:
    """x times a gate between 0 and 1, which never falls under `lowest`."""
    return lambda node, inputs: Interval(max(lowest, min(inputs[0].low, 0.0)), max(inputs[0].high, 0.0))


def _leak(span: Interval, slope: float) -> Interval:
    return Interval(*(end * slope if end < 0 else end for end in span))


def _slope(node: ir.Node) -> float:
    return float(attribute(node, "alpha", 0.01))


_LEAKY_RELU = Rule(
    Kind.OPAQUE,
    Scaling.LINEAR,
    when=lambda node: 0 < _slope(node) <= 1,
    condition="a slope from 0 to 1",
    gain=1,
    image=lambda node, inputs: _leak(inputs[0], _slope(node)),
    preimage=lambda node, window: _leak(window, 1 / _slope(node)),
)

WITHOUT_CONSTANTS = {
    "Add": Rule(Kind.SUM, Scaling.LINEAR, data=None, gain=1, image=_sum),
    "Sub": Rule(Kind.SUM, Scaling.LINEAR, data=None, gain=1, image=_difference),
    "Mul": Rule(Kind.CONTRACT, Scaling.PRODUCT, data=None, image=_product),
    "Div": Rule(Kind.OPAQUE, Scaling.QUOTIENT, data=None),
    "Neg": Rule(Kind.OPAQUE, Scaling.LINEAR, gain=1),
    "BatchNormalization": Rule(Kind.OPAQUE),
}
"""The rows that apply to these ops when they are not scale ops."""

TABLE: Table = {
    **rows("Conv ConvTranspose Gemm MatMul", Rule(Kind.CONTRACT, Scaling.PRODUCT, data=(0, 1))),
    **rows("Sum", WITHOUT_CONSTANTS["Add"]),
    **rows("AveragePool GlobalAveragePool ReduceMean", Rule(Kind.SUM, Scaling.LINEAR, gain=1, image=_average)),
    **rows("ReduceSum CumSum", Rule(Kind.SUM, Scaling.LINEAR)),
    **rows(
        "LayerNormalization RMSNormalization InstanceNormalization GroupNormalization",
        Rule(Kind.NORMALIZE, Scaling.INVARIANT),
    ),
    **rows("LeakyRelu", _LEAKY_RELU, Rule(Kind.OPAQUE, Scaling.LINEAR)),
    **rows("PRelu", Rule(Kind.OPAQUE, Scaling.LINEAR)),
    **rows("Sigmoid", Rule(Kind.OPAQUE, gain=0.25, image=_within(0, 1))),
    **rows("HardSigmoid", Rule(Kind.OPAQUE, image=_within(0, 1))),
    **rows("Softmax", Rule(Kind.OPAQUE, gain=0.5, image=_within(0, 1))),
    **rows("Tanh Sin Cos", Rule(Kind.OPAQUE, gain=1, image=_within(-1, 1))),
    **rows("Erf", Rule(Kind.OPAQUE, gain=2 / math.sqrt(math.pi), image=_within(-1, 1))),
    **rows("Gelu", Rule(Kind.OPAQUE, gain=1.13, image=_gated(-0.171))),
    **rows("HardSwish", Rule(Kind.OPAQUE, gain=1.5, image=_gated(-0.375))),
    **rows("Exp Sqrt Softplus", Rule(Kind.OPAQUE, image=_within(0, math.inf))),
}
