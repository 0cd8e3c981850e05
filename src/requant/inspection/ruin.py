"""Stated grids that ruin a model: where the scales alone show it, and where samples do."""

from collections.abc import Iterator

import onnx_ir as ir

from requant.analysis.ranges import Ranges
from requant.backends.backend import Backend
from requant.graph.lifted import PAIR, grid_after, grid_of, node_grid
from requant.graph.nodes import fixed_values, name_of, nodes_of, op_of, operand
from requant.ops import Kind, before_moves
from requant.options import Options
from requant.record import Finding
from requant.recovery.repair import RUINED, Patient, decibels_of
from requant.runtimes.samples import Samples

REMEDY = "`requant optimize --repair --samples FILE` replaces the scales that do harm"
_FEWEST_STEPS = 2
"""Of the sum's grid, that the whole range of a term must span."""
_COARSEST_SCORE = 2.0
"""One such step changes a Softmax's weight sevenfold."""
_ABSURD = 1e12


def ruinous_scales(model: ir.Model, ranges: Ranges) -> Iterator[Finding]:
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
            fault = f"`{value.name}` has a scale at which all ordinary values round to one" * absurd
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
            yield Finding("ruinous-grid", "warning", fault, name_of(node), (f"it is quantized as {grid}",), REMEDY)


def measured_ruin(model: ir.Model, backend: Backend, samples: Samples) -> Iterator[Finding]:
    patient = Patient.of(model, backend, Options(), samples.at_most(4))
    if patient.damage > RUINED:
        message = f"the model's activation scales leave its outputs {decibels_of(patient.damage):.1f} dB"
        worst = ", ".join(f"`{site.name}`" for site in patient.ladders.noisiest(3))
        notes = ("that is against the same weights with activations unrounded", f"the coarsest scales are on {worst}")
        yield Finding("ruinous-grid", "warning", message, notes=notes, help=REMEDY)
