"""An op that only moves or picks values, and so gives the same result on their codes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import LAZY_FROM, is_constant, stored_of, values_of
from requant.graph.lifted import PAIR, QUANTIZE, grid_of, node_grid
from requant.graph.nodes import is_float, op_of, readers
from requant.grid import Grid
from requant.ops import clamp_limits, rule_of


@dataclass(frozen=True)
class Move:
    node: ir.Node
    grid: Grid
    """Of all its activations. Its constants lie on it too, or may be rounded to it."""

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]


def match_move(node: ir.Node) -> Move | None:
    if not node.outputs or not is_float(node.outputs[0]) or not (rule := rule_of(node)).commutes:
        return None
    data = [value for _, value in rule.data_inputs(node)]
    leading = [value for value in data if not is_constant(value)] or data[:1]
    grid = grid_of(leading[0]) if leading else None
    if grid is None or not grid.per_tensor or not grid.stable or any(grid_of(value) != grid for value in leading):
        return None
    if (literals := rule.literal_values(node)) is None:
        return None
    if clamp_limits(node) is not None:
        literals = np.clip(literals, *grid.bounds).tolist()
    rounded = all(_is_rounded_to(grid, output) for output in rule.data_outputs(node))
    for value in data:
        stored = stored_of(value)
        if value not in leading and (stored is None or stored.grid != grid):
            array = np.asarray(values_of(value))
            if array.size >= LAZY_FROM or not (rounded or grid.holds(array)):
                return None
    return Move(node, grid) if rounded or grid.holds(literals) else None


def _is_rounded_to(grid: Grid, value: ir.Value) -> bool:
    """Whether the result is rounded to this grid, so that the op's constants may as well be rounded before it."""
    pairs = (op_of(reader) in (PAIR, QUANTIZE) and node_grid(reader).full == grid for reader in readers(value))
    return not value.is_graph_output() and all(pairs)
