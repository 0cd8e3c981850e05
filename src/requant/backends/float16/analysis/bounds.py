"""Two intervals for each float tensor: one that is proved, and one that is likely.

A proof assumes that all products of a sum have one sign, so it overshoots about thirty times in each layer.
After a few layers without a grid, only the likely interval is of use.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.norms import spelled_norms
from requant.backends.float16.analysis.ops import count_along, power_of, reduced_count, stated_grid
from requant.backends.float16.analysis.weights import Weights
from requant.graph.constants import is_constant
from requant.graph.nodes import (
    DEQUANTIZE,
    PAIR,
    attribute,
    is_float,
    node_grid,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    sole_reader,
)
from requant.grid import Interval, storage_of
from requant.ops import Kind, Rule, rule_of
from requant.ops.layers import LAYER_OPS

Spans = Callable[[ir.Value], Interval]

TRUSTED_SLACK = 2.0**10
"""A proof this far above the likely size is still used. float16 has 14 bits of range more than a 16-bit grid."""
_FLOAT32 = Interval(-3.5e38, 3.5e38)
_GUESS = Interval(-4.0, 4.0)
"""Stands in for an input that nothing bounds, so that a huge constant or weight after it still shows."""
_LIKELY_COUNT = 1024
_LIKELY_QUOTIENT = 32
"""How many times under its largest value a divisor that may be zero is taken to stay."""


class Bounds:
    def __init__(self, model: ir.Model, weights: Weights) -> None:
        self.weights = weights
        self.norms = spelled_norms(model)
        self._finals = {norm.final: norm for norm in self.norms}
        self._proved: dict[ir.Value, Interval] = {}
        self._likely: dict[ir.Value, Interval] = {}
        self._grounded: set[ir.Value] = set()
        for node in nodes_of(model):
            outputs = [value for value in node.outputs if is_float(value) and not is_constant(value)]
            if outputs:
                self._visit(node, outputs)

    def proved(self, value: ir.Value) -> Interval:
        if value in self._proved:
            return self._proved[value]
        return self.weights.size(value).span if is_constant(value) else _of_type(value)

    def likely(self, value: ir.Value) -> Interval:
        """Always finite."""
        if value in self._likely:
            return self._likely[value]
        if is_constant(value):
            return self.weights.size(value).finite
        span = _of_type(value)
        return span if span.finite else _GUESS if is_float(value) else Interval(0.0, 1.0)

    def is_guess(self, value: ir.Value) -> bool:
        """Whether the likely interval rests on an input that nothing bounds."""
        if value in self._grounded or is_constant(value):
            return False
        return self.proved(value).magnitude > self.likely(value).magnitude * TRUSTED_SLACK

    def _visit(self, node: ir.Node, outputs: list[ir.Value]) -> None:
        rule = rule_of(node)
        inputs = [value for _, value in rule.data_inputs(node)]
        with np.errstate(all="ignore"):
            proved = _checked(self._image(node, rule, self.proved, likely=False))
            likely = _checked(self._image(node, rule, self.likely, likely=True))
        if likely == Interval():  # an op that is not understood is taken to keep its inputs' size
            likely = _symmetric(max((self.likely(value).magnitude for value in inputs if is_float(value)), default=1))
        normalizes = node in self._finals or rule.kind == Kind.NORMALIZE
        grounded = normalizes or (bool(inputs) and not any(map(self.is_guess, inputs)))
        for value in outputs:
            span = proved if value in rule.data_outputs(node) else Interval()
            grid = stated_grid(value)
            self._proved[value] = span = span if grid is None else span.clamped(Interval(*grid.bounds))
            self._likely[value] = (likely.clamped(span) if grid is None else span).clamped(_FLOAT32)
            if grounded:
                self._grounded.add(value)

    def _image(self, node: ir.Node, rule: Rule, spans: Spans, *, likely: bool) -> Interval:
        op = op_of(node)
        if op == DEQUANTIZE:
            return Interval(*node_grid(node).bounds)
        if op == PAIR:
            grid, span = node_grid(node), spans(operand(node))
            slack = float(np.abs(grid.scale).max()) / 2 if grid.storage.bits <= 8 else 0.0
            return Interval(span.low - slack, span.high + slack)
        if node in self._finals:
            weight = self._finals[node].weight
            return _symmetric(math.sqrt(1 / weight if weight else _count(math.inf, likely)))
        if op in LAYER_OPS:
            return self._layer(node, spans, likely)
        if rule.kind == Kind.NORMALIZE:
            return _normalized(node, spans, likely)
        if (power := power_of(node)) is not None:
            return _power(spans(operand(node)), power, likely)
        if op == "Div" and rule.kind != Kind.SCALE:
            return _product(spans(operand(node)), _power(spans(operand(node, 1)), -1, likely))
        if op in ("ReduceSum", "CumSum"):
            span, count = spans(operand(node)), _count(reduced_count(node), likely)
            return span.hull(_product(span, Interval(count, count)))
        if op in ("ReduceL1", "ReduceL2", "ReduceSumSquare"):
            size, count = spans(operand(node)).magnitude, _count(reduced_count(node), likely)
            total = count * size * (1 if op == "ReduceL1" else size)
            return Interval(0.0, math.sqrt(total) if op == "ReduceL2" else total)
        if op == "Einsum" and likely:
            return _symmetric(math.sqrt(_LIKELY_COUNT) * math.prod(spans(v).magnitude for v in node.inputs if v))
        if op in ("LpNormalization", "Softsign"):
            return _symmetric(1.0)
        if op in _RISING:
            return Interval(*(float(_RISING[op](end)) for end in spans(operand(node))))
        if op == "Pad" and likely and sole_reader(node.outputs[0], "MaxPool"):
            return spans(operand(node))  # the fill is there to lose
        if op == "PRelu":
            return spans(operand(node)).hull(_product(spans(operand(node)), spans(operand(node, 1))))
        if op == "Resize" and attribute(node, "mode") == "linear" and rule.kind == Kind.SUM:
            return spans(operand(node)).hull(Interval(0.0, 0.0))
        if rule.image is None:
            return Interval()
        return rule.image(node, [spans(value) for _, value in rule.data_inputs(node)])

    def _layer(self, node: ir.Node, spans: Spans, likely: bool) -> Interval:
        if (found := self.weights.gains(node)) is None:
            count = _count(_summed_count(node), likely)
            terms = _product(spans(operand(node)), spans(operand(node, 1)))
            total = _product(terms, Interval(0.0, math.sqrt(count) if likely else count))
        else:
            source, gains = operand(node, 1 - found[0]), found[1]
            low, high = spans(source).hull(Interval(0.0, 0.0))
            if likely:
                size = _GUESS.high if self.is_guess(source) else max(-low, high)  # guesses must not compound
                total = _symmetric(size * float(gains.length.max()))
            else:
                lowest, highest = gains.plus * low + gains.minus * high, gains.plus * high + gains.minus * low
                total = Interval(float(lowest.min()), float(highest.max()))
        alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
        return _biased(_product(total, Interval(alpha, alpha)), optional_operand(node, 2), spans, beta)


_RISING: dict[str, Callable[[float], float]] = {
    "Cast": lambda x: x,
    "CastLike": lambda x: x,
    "Ceil": np.ceil,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": lambda x: np.log(max(x, 1e-45)) if x > 0 else -math.inf,
    "Round": np.rint,
    "Sign": np.sign,
    "Softplus": lambda x: np.logaddexp(0, x),
}


def _of_type(value: ir.Value) -> Interval:
    if not isinstance(value.type, ir.TensorType):
        return Interval()
    if value.dtype == ir.DataType.BOOL:
        return Interval(0.0, 1.0)
    storage = storage_of(value.type.dtype.numpy())
    return Interval() if storage is None or storage.bits > 16 else Interval(storage.lowest, storage.highest)


def _checked(span: Interval) -> Interval:
    return span if span.low <= span.high else Interval()  # NaN, from infinities that cancel


def _symmetric(magnitude: float) -> Interval:
    return Interval(-magnitude, magnitude)


def _count(count: float, likely: bool) -> float:
    return _LIKELY_COUNT if likely and math.isinf(count) else count


def _product(first: Interval, second: Interval) -> Interval:
    ends = [a * b if a and b else 0.0 for a in first for b in second]
    return Interval(min(ends), max(ends))


def _biased(span: Interval, bias: ir.Value | None, spans: Spans, beta: float = 1.0) -> Interval:
    low, high = (0.0, 0.0) if bias is None else _product(spans(bias), Interval(beta, beta))
    return Interval(span.low + low, span.high + high)


def _power(span: Interval, power: float, likely: bool) -> Interval:
    if power != round(power):
        span = span.clamped(Interval(0.0, math.inf))
    points = [*span, *([0.0] if span.low < 0 < span.high else [])]
    if power < 0 and likely:
        least = span.magnitude / _LIKELY_QUOTIENT
        points = [math.copysign(max(abs(point), least), point) for point in points]
    elif power < 0 and span.low <= 0 <= span.high:
        return Interval()
    ends = np.power(np.array(points, np.float64), power)
    return Interval(float(ends.min()), float(ends.max()))


def _summed_count(layer: ir.Node) -> float:
    left, right = operand(layer), operand(layer, 1)
    if op_of(layer) == "MatMul":
        return count_along(left, [-1])
    if op_of(layer) == "Gemm":
        return count_along(left, [0 if attribute(layer, "transA") else 1])
    return count_along(right, slice(int(op_of(layer) == "Conv"), None))


def _normalized(node: ir.Node, spans: Spans, likely: bool) -> Interval:
    """No element is more standard deviations from the mean than the root of their number."""
    first = {"InstanceNormalization": 2, "GroupNormalization": 1}.get(op_of(node), attribute(node, "axis", -1))
    deviations = math.sqrt(_count(count_along(operand(node), slice(first, None)), likely))
    gamma = optional_operand(node, 1)
    span = _symmetric(deviations) if gamma is None else _product(_symmetric(deviations), spans(gamma))
    return _biased(span, optional_operand(node, 2), spans)
