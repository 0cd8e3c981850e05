"""Tensors that follow from positions, lengths and masks alone. Samples say nothing of what they will hold."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.decoders.roles import Roles
from requant.graph.constants import is_constant, values_of
from requant.graph.interface import fed_inputs
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import SIZE_OPS, bodies, fixed_values, is_float, nodes_of, op_of, operand
from requant.grid import Interval
from requant.ops import Trait, affine_of, has_trait, rule_of

_KEEP_WHOLE = frozenset({"Add", "Sub", "Mul", "Neg", "Sum", "ReduceSum", "CumSum", "Cast"})


class Extent(NamedTuple):
    span: Interval
    """For every position and every mask."""
    whole: bool = False
    """Whether it holds whole numbers alone."""


_FLAG, _COUNT = Extent(Interval(0.0, 1.0), True), Extent(Interval(), True)


def positional_values(model: ir.Model) -> dict[ir.Value, Extent]:
    """In running order. They start at sizes, at tests of integers, and at inputs that are masks or counts."""
    known, fixed = _roots(model), fixed_values(model)
    for node in nodes_of(model):
        inputs = [value for value in node.inputs if value is not None]
        if op_of(node) in SIZE_OPS:
            known[node.outputs[0]] = _COUNT
        elif has_trait(node, Trait.COMPARES) and node.outputs[0].dtype == ir.DataType.BOOL and not is_float(inputs[0]):
            known[node.outputs[0]] = _FLAG
        elif bodies(node) or has_trait(node, Trait.RANDOM) or not any(value in known for value in inputs):
            continue
        elif all(value in known or value in fixed for value in inputs):
            known.update(dict.fromkeys(node.outputs, _extent(node, known)))
    return {value: extent for value, extent in known.items() if is_float(value)}


def _roots(model: ir.Model) -> dict[ir.Value, Extent]:
    roles = Roles(model)
    flags = [value for value in fed_inputs(model) if value.dtype == ir.DataType.BOOL]
    flags += [value for value in roles.binary_masks if not is_float(value)]
    return dict.fromkeys(roles.counts, _COUNT) | dict.fromkeys(flags, _FLAG)


def _extent(node: ir.Node, known: dict[ir.Value, Extent]) -> Extent:
    def of(value: ir.Value) -> Extent:
        if value in known or not is_constant(value):
            return known.get(value, Extent(Interval()))
        array = np.asarray(values_of(value), np.float64)
        span = Interval(float(array.min(initial=math.inf)), float(array.max(initial=-math.inf)))
        return Extent(span if span.low <= span.high else Interval(), bool((array == np.rint(array)).all()))

    op, rule = op_of(node), rule_of(node)
    if node.outputs[0].dtype == ir.DataType.BOOL:
        return _FLAG
    if op == PAIR:
        return Extent(Interval(*node_grid(node).bounds))
    if op == "Cast" and not is_float(operand(node)):
        return of(operand(node))
    whole = (op in _KEEP_WHOLE or rule.commutes) and all(of(value).whole for _, value in rule.data_inputs(node))
    if (affine := affine_of(node)) is not None:
        whole = whole and all(of(value).whole for value in node.inputs if value is not None)
    span = (
        rule.bounds(node, lambda value: of(value).span)
        if affine is None
        else affine.apply(of(operand(node, affine.source)).span)
    )
    return Extent(span, whole or not is_float(node.outputs[0]))
