"""Short questions about nodes and values that the float16 analyses and passes share."""

from functools import partial

import onnx_ir as ir

from requant.graph.lifted import PAIR, grid_of
from requant.graph.nodes import is_float, op_of, optional_operand
from requant.grid import Grid
from requant.ops import Scaling, rule_of

STRIPPED = "stripped_grid"
"""In `value.meta`: the grid of the pair that used to make the value."""


is_float32 = partial(is_float, types=[ir.DataType.FLOAT])


def model_grid(value: ir.Value) -> Grid | None:
    """The grid that the model puts the value on, even if its pair has been stripped."""
    return value.meta.get(STRIPPED) or grid_of(value)


def scaling_of(node: ir.Node) -> Scaling:
    """A pair is linear too, since its scale can follow its input."""
    return Scaling.LINEAR if op_of(node) == PAIR else rule_of(node).scaling


def linear_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that a linear node needs multiplied alike: its data, and literals such as a pad value."""
    rule = rule_of(node)
    literals = [(index, value) for index in rule.literals if (value := optional_operand(node, index)) is not None]
    return [*rule.data_inputs(node), *literals]
