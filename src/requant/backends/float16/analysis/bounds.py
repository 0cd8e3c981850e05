"""Two intervals for each float tensor: one that is proved, and one that is likely.

A proof assumes that all products of a sum have one sign, so it overshoots about thirty times in each layer.
After a few layers without a grid, only the likely interval is of use.
"""

import math

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.ops import is_float32, model_grid
from requant.backends.float16.analysis.weights import Weights
from requant.decoders.masks import masks_of
from requant.graph.constants import is_constant
from requant.graph.lifted import DEQUANTIZE, PAIR, node_grid
from requant.graph.nodes import attribute, count_along, is_float, nodes_of, op_of, operand, sole_reader
from requant.grid import Interval, storage_of
from requant.kernels.layer import LAYER_OPS
from requant.ops import Kind, Rule, rule_of
from requant.ops.intervals import LIKELY_COUNT, Operands, Spans, symmetric, times
from requant.ops.patterns import decomposed_norms

TRUSTED_SLACK = 2.0**10
"""A proof this far above the likely size is still used. float16 has 14 bits of range more than a 16-bit grid."""
_FAINTEST_FILL = -128.0
_FLOAT32 = Interval(-3.5e38, 3.5e38)
_GUESS = Interval(-4.0, 4.0)
"""Stands in for an input that nothing bounds, so that a huge constant or weight after it still shows."""


class Bounds:
    def __init__(self, model: ir.Model, weights: Weights) -> None:
        self.weights = weights
        self.norms = [norm for norm in decomposed_norms(model) if norm.whole and is_float32(norm.source)]
        self._finals = {norm.final: norm for norm in self.norms}
        self._proved: dict[ir.Value, Interval] = {}
        self._likely: dict[ir.Value, Interval] = {}
        self._grounded: set[ir.Value] = set()
        self._flags = set(self._mask_flags(model))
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

    def _mask_flags(self, model: ir.Model) -> list[ir.Value]:
        """The zeros and ones that an attention mask multiplies its fill by."""

        def is_fill(value: ir.Value) -> bool:
            return is_float32(value) and is_constant(value) and self.weights.size(value).span.low <= _FAINTEST_FILL

        masks = [mask for mask in masks_of(model, is_fill) if op_of(mask.reader) == "Mul" and mask.softmaxes]
        flags = [operand(mask.reader, 1 - mask.index) for mask in masks]
        for flag in flags:  # `masks_of` has checked that all floats before it are zeros and ones too
            node = flag.producer()
            flags += [value for _, value in rule_of(node).data_inputs(node) if is_float(value)] if node else []
        return flags

    def _visit(self, node: ir.Node, outputs: list[ir.Value]) -> None:
        rule = rule_of(node)
        inputs = [value for _, value in rule.data_inputs(node)]
        with np.errstate(all="ignore"):
            proved = _checked(self._image(node, rule, self.proved, likely=False))
            likely = _checked(self._image(node, rule, self.likely, likely=True))
        if likely == Interval():  # an op that is not understood is taken to keep its inputs' size
            likely = symmetric(max((self.likely(value).magnitude for value in inputs if is_float(value)), default=1))
        normalizes = node in self._finals or rule.kind == Kind.NORMALIZE
        grounded = normalizes or (bool(inputs) and not any(map(self.is_guess, inputs)))
        for value in outputs:
            span = proved if value in rule.data_outputs(node) else Interval()
            span = span.clamped(Interval(0.0, 1.0)) if value in self._flags else span
            grid = model_grid(value)
            self._proved[value] = span = span if grid is None else span.clamped(Interval(*grid.bounds))
            self._likely[value] = (likely.clamped(span) if grid is None else span).clamped(_FLOAT32)
            if grounded:
                self._grounded.add(value)

    def _image(self, node: ir.Node, rule: Rule, spans: Spans, *, likely: bool) -> Interval:
        op, inputs = op_of(node), Operands(node, rule.data, spans, likely)
        if op == DEQUANTIZE:
            return Interval(*node_grid(node).bounds)
        if op == PAIR:
            grid, span = node_grid(node), spans(operand(node))
            slack = float(np.abs(grid.scale).max()) / 2 if grid.storage.bits <= 8 else 0.0
            return Interval(span.low - slack, span.high + slack)
        if node in self._finals:
            weight = self._finals[node].weight
            return symmetric(math.sqrt(1 / weight if weight else inputs.count(math.inf)))
        if op in LAYER_OPS:
            return self._layer(node, inputs)
        if op == "Einsum" and likely:
            return symmetric(math.sqrt(LIKELY_COUNT) * math.prod(spans(v).magnitude for v in node.inputs if v))
        if op == "Pad" and likely and sole_reader(node.outputs[0], "MaxPool"):
            return spans(operand(node))  # the fill is there to lose
        return rule.bounds(node, spans, likely=likely)

    def _layer(self, node: ir.Node, inputs: Operands) -> Interval:
        if (found := self.weights.gains(node)) is None:
            count = inputs.count(_summed_count(node))
            terms = times(inputs[0], inputs[1])
            count = math.sqrt(count) if inputs.likely else count
            total = times(terms, Interval(0.0, count))
            if _weighs_by_softmax(node):  # a row of weights sums to 1, and rounding at most doubles each
                total = total.clamped(times(inputs[1], Interval(0.0, 2.0)))
        else:
            source, gains = operand(node, 1 - found[0]), found[1]
            low, high = inputs.span_of(source).hull(Interval(0.0, 0.0))
            if inputs.likely:
                size = _GUESS.high if self.is_guess(source) else max(-low, high)  # guesses must not compound
                total = symmetric(size * float(gains.length.max()))
            else:
                lowest, highest = gains.plus * low + gains.minus * high, gains.plus * high + gains.minus * low
                total = Interval(float(lowest.min()), float(highest.max()))
        alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
        return inputs.biased(times(total, Interval(alpha, alpha)), beta)


def _of_type(value: ir.Value) -> Interval:
    if not isinstance(value.type, ir.TensorType):
        return Interval()
    if value.dtype == ir.DataType.BOOL:
        return Interval(0.0, 1.0)
    storage = storage_of(value.type.dtype.numpy())
    return Interval() if storage is None or storage.bits > 16 else Interval(storage.lowest, storage.highest)


def _checked(span: Interval) -> Interval:
    return span if span.low <= span.high else Interval()  # NaN, from infinities that cancel


def _weighs_by_softmax(layer: ir.Node) -> bool:
    """Whether each row of a MatMul's first operand is a row of a Softmax."""
    value = operand(layer)
    row = value.shape[-1] if op_of(layer) == "MatMul" and value.shape else None
    while (node := value.producer()) is not None and value.shape and value.shape[-1] == row:
        if op_of(node) == "Softmax":
            return attribute(node, "axis", -1) in (-1, len(value.shape) - 1)
        if op_of(node) not in (PAIR, "Identity", "Reshape") and not (op_of(node) == "Clip" and model_grid(value)):
            return False
        value = operand(node)
    return False


def _summed_count(layer: ir.Node) -> float:
    left, right = operand(layer), operand(layer, 1)
    if op_of(layer) == "MatMul":
        return count_along(left, [-1])
    if op_of(layer) == "Gemm":
        return count_along(left, [0 if attribute(layer, "transA") else 1])
    return count_along(right, slice(int(op_of(layer) == "Conv"), None))
