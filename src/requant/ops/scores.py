"""Attention that an exporter spelled out: two products, a Softmax, and what is done to the scores before it."""

from typing import NamedTuple

import onnx_ir as ir

from requant.graph.constants import is_constant, scalar_of
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import attribute, op_of, operand, produced_by, rank, readers
from requant.grid import Grid

_LONGEST_WAY = 10
Way = list[tuple[ir.Node, int]]
"""Nodes in running order, each with the input through which it reads the scores."""


class DecomposedAttention(NamedTuple):
    product: ir.Node
    """Of queries and keys."""
    steps: Way
    """Pairs, factors, an Add of a mask, and a Where that fills in a number."""
    rounding: Grid | None
    """Of the weights."""
    guards_empty_rows: bool
    """Whether a row with every score masked gets weights of 0 in the place of NaN."""


def decomposed_attention(last: ir.Node) -> DecomposedAttention | None:
    """The attention that ends in this MatMul of weights and values, if nothing else reads its scores or weights."""
    value, grids, guarded = operand(last), set[Grid](), False
    while (node := value.producer()) is not None and op_of(node) != "Softmax" and _has_readers(value, 1):
        if op_of(node) == "Where" and (source := _guarded(node)) is not None:
            value, guarded = source, True
            break
        if not _is_step(node, 0) or op_of(node) not in (PAIR, "Cast", "Identity"):
            return None
        grids.update([node_grid(node)] if op_of(node) == PAIR else [])
        value = operand(node)
    softmax, rounding = produced_by(value, "Softmax"), next(iter(grids), None)
    if softmax is None or len(grids) > 1 or not _has_readers(value, 1 + guarded) or is_constant(last.inputs[1]):
        return None
    if attribute(softmax, "axis", -1) not in (-1, (rank(value) or 0) - 1) or (rounding and not rounding.holds([0.0])):
        return None
    way = _way_to(operand(softmax), _LONGEST_WAY)
    return None if way is None else DecomposedAttention(way[0][0], way[1:], rounding, guarded)


def _has_readers(value: ir.Value, count: int) -> bool:
    return len(readers(value)) == count and not value.is_graph_output()


def _guarded(where: ir.Node) -> ir.Value | None:
    """x, where the node is Where(IsNaN(x), 0, x)."""
    test = produced_by(where.inputs[0], "IsNaN")
    return operand(test) if test and test.inputs[0] is where.inputs[2] and scalar_of(where.inputs[1]) == 0 else None


def _way_to(scores: ir.Value, most: int) -> Way | None:
    node = scores.producer()
    if node is None or not most or not _has_readers(scores, 1) or scores.dtype != ir.DataType.FLOAT:
        return None
    if op_of(node) == "MatMul":
        return None if any(map(is_constant, node.inputs)) else [(node, 0)]
    for at, value in enumerate(node.inputs):
        if value is not None and _is_step(node, at) and (way := _way_to(value, most - 1)) is not None:
            return [*way, (node, at)]
    return None


def _is_step(node: ir.Node, at: int) -> bool:
    op = op_of(node)
    if op == PAIR:
        return (grid := node_grid(node)).per_tensor and grid.stable and grid.storage.bits <= 16
    if op in ("Cast", "Identity"):
        return operand(node).dtype == node.outputs[0].dtype
    if op == "Where":
        return at > 0 and _is_number(node, 3 - at)
    if op == "Add":
        return node.inputs[0] is not node.inputs[1]
    return (op == "Mul" or (op, at) == ("Div", 0)) and _is_number(node, 1 - at)


def _is_number(node: ir.Node, index: int) -> bool:
    return scalar_of(node.inputs[index]) is not None and (rank(operand(node, index)) or 0) <= 3
