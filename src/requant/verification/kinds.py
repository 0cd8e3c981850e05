"""What a tensor is, and so how it may differ: amounts by a little, and indices and masks seldom."""

from collections.abc import Container
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import bodies, is_float, needs, op_of, operand
from requant.ops import Trait, before_moves, has_trait
from requant.verification.replay import Measure

_SEARCH_DEPTH = 32


def holds_amounts(value: ir.Value) -> bool:
    """For integers: whether they are codes, their sums or rounded floats, and not indices, counts or masks."""
    node = before_moves(value, depth=_SEARCH_DEPTH).producer()
    if value.dtype == ir.DataType.BOOL:
        return False
    if node is None:
        return value.dtype is not None and value.dtype.bitwidth <= 16
    if node.op_type == "Cast":
        return is_float(operand(node)) or holds_amounts(operand(node))
    return "uantizeLinear" in node.op_type or node.op_type.startswith(("QLinear", "QGemm")) or "Integer" in node.op_type


def jumps(node: ir.Node) -> bool:
    """Whether the least change of a float that it reads can change its result by a whole unit."""
    if op_of(node) == "Cast":
        return is_float(operand(node)) and not is_float(node.outputs[0])
    return has_trait(node, Trait.DISCONTINUOUS | Trait.DECISION) and any(map(is_float, node.inputs))


def after_decisions(model: ir.Model, cuts: Container[ir.Value] = ()) -> set[ir.Value]:
    """What follows from an op that jumps, up to the next cuts."""
    decided: set[ir.Value] = set()
    for node in model.graph:
        inner = (each for body in bodies(node) for each in body.all_nodes())
        if any(map(jumps, [node, *inner])) or any(value in decided and value not in cuts for value in needs(node)):
            decided.update(node.outputs)
    return decided


def measure_of(value: ir.Value, dtype: np.dtype[Any], *, decided: bool) -> Measure:
    """For a tensor that has no grid to be compared on."""
    if dtype.kind not in "biu":
        return Measure.DECIDED if decided else Measure.FLOATS
    if not holds_amounts(value):
        return Measure.LABELS
    return Measure.STEPS if dtype.itemsize <= 2 or decided else Measure.FLOATS
