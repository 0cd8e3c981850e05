"""Short questions about nodes and values that the float16 analyses and passes share."""

from __future__ import annotations

import math

import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import PAIR, attribute, dims, grid_of, op_of, operand, optional_operand
from requant.grid import Grid
from requant.ops import Scaling, rule_of

STRIPPED = "stripped_grid"
"""In `value.meta`: the grid of the pair that used to make the value."""


def is_float32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def stated_grid(value: ir.Value) -> Grid | None:
    """The grid that the model puts the value on, even if its pair has been stripped."""
    return value.meta.get(STRIPPED) or grid_of(value)


def scalar_of(value: ir.Value | None) -> float | None:
    if value is None or any(size != 1 for size in dims(value) or ()):
        return None
    array = values_of(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def power_of(node: ir.Node) -> float | None:
    """n, if the node computes its first input to the power n."""
    op = op_of(node)
    if op == "Pow":
        return scalar_of(node.inputs[1])
    if op == "Mul" and node.inputs[0] is node.inputs[1]:
        return 2.0
    return {"Sqrt": 0.5, "Reciprocal": -1.0}.get(op)


def scaling_of(node: ir.Node) -> Scaling:
    """A pair is linear too, since its scale can follow its input."""
    return Scaling.LINEAR if op_of(node) == PAIR else rule_of(node).scaling


def linear_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that a linear node needs multiplied alike: its data, and literals such as a pad value."""
    rule = rule_of(node)
    literals = [(index, value) for index in rule.literals if (value := optional_operand(node, index)) is not None]
    return [*rule.data_inputs(node), *literals]


def count_along(value: ir.Value, axes: slice | list[int]) -> float:
    """How many elements lie along some axes of a value; infinite if that is not known."""
    sizes = dims(value)
    if sizes is None:
        return math.inf
    chosen = sizes[axes] if isinstance(axes, slice) else [sizes[axis] for axis in axes]
    return math.prod(math.inf if size is None else size for size in chosen)


def reduced_count(node: ir.Node) -> float:
    """How many elements a Reduce op or a CumSum makes one of."""
    given = optional_operand(node, 1)
    array = values_of(given)
    if given is not None and array is None:
        return count_along(operand(node), slice(None))
    axes = attribute(node, "axes", ()) if array is None else array.ravel()
    return count_along(operand(node), [int(axis) for axis in axes] or slice(None))
