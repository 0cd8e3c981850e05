"""Bounds on the values of each tensor that follow from the grids and ops before it."""

import math

import numpy as np
import onnx_ir as ir

from requant.graph.constants import LAZY_FROM, array_of, stored_of, tensor_of
from requant.graph.lifted import DEQUANTIZE, PAIR, node_grid
from requant.graph.nodes import is_float, nodes_of, op_of, operand
from requant.grid import Grid, Interval
from requant.ops import rule_of


class Ranges:
    def __init__(self, model: ir.Model) -> None:
        self._known: dict[ir.Value, Interval] = {}
        for node in nodes_of(model):
            if node.outputs and is_float(node.outputs[0]):
                self._visit(node)

    def __getitem__(self, value: ir.Value) -> Interval:
        if value not in self._known:
            tensor, producer = tensor_of(value), value.producer()
            if tensor is not None and 0 < tensor.size < LAZY_FROM:
                return _extent(np.asarray(array_of(value)))
            if producer is not None and op_of(producer) in (PAIR, DEQUANTIZE):  # made since the sweep
                self._visit(producer)
        return self._known.get(value, Interval())

    def _visit(self, node: ir.Node) -> None:
        output = node.outputs[0]
        if op_of(node) == DEQUANTIZE:
            stored = stored_of(output)
            small = stored is not None and 0 < stored.tensor.size < LAZY_FROM
            self._known[output] = _extent(stored.values()) if stored and small else Interval(*node_grid(node).bounds)
        elif op_of(node) == PAIR:
            self._known[output] = _rounded(self[operand(node)], node_grid(node))
        else:
            rule = rule_of(node)
            self._known.update(dict.fromkeys(rule.data_outputs(node), rule.bounds(node, self.__getitem__)))


def steps_reached(span: Interval, step: float) -> Interval:
    """The multiples of `step` that values within `span` may round to, with room for float error at ties."""
    low, high = span.low / step - 0.51, span.high / step + 0.51
    return Interval(math.ceil(low) if math.isfinite(low) else low, math.floor(high) if math.isfinite(high) else high)


def _rounded(span: Interval, grid: Grid) -> Interval:
    if not grid.per_tensor or not grid.stable:
        return Interval(*grid.bounds)
    low, high = steps_reached(span, grid.step)
    return Interval(low * grid.step, high * grid.step).clamped(Interval(*grid.bounds))


def _extent(values: np.ndarray) -> Interval:
    wide = values.astype(np.float64)
    return Interval() if np.isnan(wide).any() else Interval(float(wide.min()), float(wide.max()))
