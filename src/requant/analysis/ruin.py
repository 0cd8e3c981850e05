"""Stated grids that ruin a model, where the scales alone show it."""

from collections.abc import Iterator

import onnx_ir as ir

from requant.analysis.ranges import Ranges
from requant.graph.constants import is_constant
from requant.graph.lifted import PAIR, grid_after, grid_of, node_grid
from requant.graph.nodes import fixed_values, name_of, nodes_of, op_of, operand, produced_by, sole_reader
from requant.grid import Grid
from requant.ops import Kind, before_moves, rule_of
from requant.record import Finding

REMEDY = "`requant optimize --repair --samples FILE` replaces the scales that do harm"
_FEWEST_STEPS = 2
"""Of the sum's grid, that the whole range of a term must span."""
_COARSEST_SCORE = 2.0
"""One such step changes a Softmax's weight sevenfold."""
_ABSURD = 1e12
_FEWEST_BRANCH_STEPS = 16
"""A branch of a Concat that spans fewer steps than this has under four bits left."""


def evident_ruin(model: ir.Model) -> Iterator[Finding]:
    """For a lifted model."""
    return (finding for _, finding in _ruin(model))


def ruinous_grids(model: ir.Model) -> dict[Grid, Finding]:
    """The grids that those findings are about."""
    return dict(reversed(list(_ruin(model))))


def _ruin(model: ir.Model) -> Iterator[tuple[Grid, Finding]]:
    ranges = Ranges(model)
    yield from _flattened_branches(model, ranges)
    yield from _ruinous_scales(model, ranges)


def _flattened_branches(model: ir.Model, ranges: Ranges) -> Iterator[tuple[Grid, Finding]]:
    for node in nodes_of(model, "Concat"):
        grid = _grid_after_moves(node.outputs[0])
        if grid is None or not grid.per_tensor or not grid.stable or grid.qmax - grid.qmin < 4 * _FEWEST_BRANCH_STEPS:
            continue
        for value in dict.fromkeys(value for value in node.inputs if value is not None and not is_constant(value)):
            # Where the branch is already rounded to the shared grid, its own range is the one before that.
            pair = produced_by(value, PAIR)
            span = ranges[operand(pair) if pair is not None and node_grid(pair) == grid else value]
            if span.finite and 0 < (steps := (span.high - span.low) / grid.step) < _FEWEST_BRANCH_STEPS:
                message = f"Concat `{node.name}` flattens `{name_of(value)}`"
                note = f"it spans {span.low:.3g} to {span.high:.3g}, which is {steps:.2g} quantization steps ({grid})"
                remedy = "`requant optimize --repair --samples FILE` removes the Q/DQ pair; or export separate outputs"
                yield grid, Finding("flattened-branch", "warning", message, name_of(node), (note,), remedy)


def _grid_after_moves(value: ir.Value) -> Grid | None:
    while (node := sole_reader(value)) is not None and op_of(node) != PAIR and rule_of(node).kind == Kind.MOVE:
        value = node.outputs[0]
    return grid_after(value)


def _ruinous_scales(model: ir.Model, ranges: Ranges) -> Iterator[tuple[Grid, Finding]]:
    """One finding for each grid, at the first place that shows it."""
    fixed, named = fixed_values(model), set[object]()
    for node in nodes_of(model, "Add", "Sub", "Sum", "Where", "Softmax", "LogSoftmax", PAIR):
        if node.outputs[0] in fixed:
            continue
        if op_of(node) == PAIR:
            grid, value = node_grid(node), operand(node)
            # A mask holds two values, which any step can tell apart.
            feeds_sum = any(op_of(after) in ("Add", "Sum") for after in node.successors())
            absurd = (
                grid.step > _ABSURD and not feeds_sum and op_of(value.producer()) in ("Add", "Sum", "Where", "MatMul")
            )
            fault = f"`{value.name}` has a scale at which all ordinary values round to one" if absurd else ""
        elif op_of(node).endswith("Softmax"):
            if (found := grid_of(before_moves(operand(node), (Kind.MOVE,)))) is None:
                continue
            grid, fault = found, f"{node.op_type} `{node.name}` reads scores in steps of {found.step:.3g}"
            fault *= grid.step > _COARSEST_SCORE
        elif (found := grid_after(node.outputs[0])) is not None and found.qmax - found.qmin >= 127:
            terms = [
                value for value in node.inputs[op_of(node) == "Where" :] if value is not None and value not in fixed
            ]
            lost = [value for value in terms if 0 < ranges[value].high - ranges[value].low < _FEWEST_STEPS * found.step]
            grid, fault = found, f"{node.op_type} `{node.name}` rounds `{lost[0].name}` away" if lost else ""
        else:
            continue
        if fault and grid not in named:
            named.add(grid)
            yield (
                grid,
                Finding("ruinous-grid", "warning", fault, name_of(node), (f"it is quantized as {grid}",), REMEDY),
            )
