"""Tensors that follow from positions, lengths and masks alone. Samples say nothing of what they will hold."""

import math
import re
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant, values_of
from requant.graph.interface import fed_inputs
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import SIZE_OPS, bodies, fixed_values, is_float, name_of, nodes_of, op_of, operand
from requant.grid import Interval
from requant.ops import Trait, affine_of, has_trait, rule_of

WAVES = ("Sin", "Cos")
WIDE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_COUNTS = re.compile("position|pos_id|length|seq_?len|_len|offset", re.IGNORECASE)
_KEEP_WHOLE = frozenset({"Add", "Sub", "Mul", "Neg", "Sum", "ReduceSum", "CumSum", "Cast"})


class Extent(NamedTuple):
    span: Interval
    """For every position and every mask."""
    whole: bool = False
    """Whether it holds whole numbers alone."""


_FLAG, _COUNT = Extent(Interval(0.0, 1.0), True), Extent(Interval(), True)


def positional_values(model: ir.Model) -> dict[ir.Value, Extent]:
    """In running order. They start at sizes, at tests of integers, and at integer inputs that are named as positions,
    lengths or masks or that become angles."""
    known, fixed = dict(_roots(model)), fixed_values(model)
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


def _roots(model: ir.Model) -> list[tuple[ir.Value, Extent]]:
    angles = {root for node in nodes_of(model, *WAVES) for root in _integer_sources(operand(node))}
    roots = []
    for value in fed_inputs(model):
        if value.dtype == ir.DataType.BOOL or (value.dtype in WIDE_INTEGERS and "mask" in name_of(value).lower()):
            roots.append((value, _FLAG))
        elif value.dtype in WIDE_INTEGERS and (value in angles or _COUNTS.search(name_of(value))):
            roots.append((value, _COUNT))
    return roots


def _integer_sources(angle: ir.Value) -> list[ir.Value]:
    """The inputs that an angle is computed from, if all are integers and none picks from a table."""
    inputs, pending, seen = [], [angle], {angle}
    for value in pending:
        node = value.producer()
        if node is None:
            inputs += [value] * value.is_graph_input()
        elif bodies(node) or (op_of(node) == "Gather" and is_float(value) and not is_constant(node.inputs[1])):
            return []
        elif op_of(node) not in SIZE_OPS:
            pending += (new := [each for each in node.inputs if each is not None and each not in seen])
            seen.update(new)
    return inputs if all(value.dtype in WIDE_INTEGERS for value in inputs) else []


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
