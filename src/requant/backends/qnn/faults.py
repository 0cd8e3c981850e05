"""Steer around what QNN's compiler gets wrong without a word."""

import math

import numpy as np

from requant.analysis.accumulator import largest_input
from requant.analysis.downstream_tolerance import downstream_tolerance, finest_step_after
from requant.graph.constants import is_constant, values_of
from requant.graph.lifted import Origin, grid_after, grid_of
from requant.graph.nodes import dims, is_float, name_of, nodes_of, op_of, operand, rank
from requant.grid import quantize_bias
from requant.kernels.layer import layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias
from requant.passes.legalize.bias import by_slot, rescaled

_LEAST_MULTIPLIER = 2.0**-22
"""From a count of the accumulator to a step of the output."""
_FAULTY_SIZES = range(9, 13)
"""Of the height. The compiler chooses the layout, so any axis may become that."""


def avoid_faulty_extrema(job: Job) -> None:
    """At some sizes, the Max or Min of two tensors corrupts others.

    With d = max(a - b, 0), which a grid that starts at zero holds exactly, they are b + d and a - d."""
    for node in nodes_of(job.model, "Max", "Min"):
        result, grids = node.outputs[0], {grid and grid.full for grid in map(grid_of, node.inputs)}
        if len(node.inputs) != 2 or any(map(is_constant, node.inputs)) or len(grids) != 1:
            continue
        grid, faulty = grids.pop(), any(size in _FAULTY_SIZES for size in dims(result) or ())
        if grid is None or not (faulty and grid.per_tensor and grid.stable and grid.storage.bits == 8):
            continue
        if (edit := job.editor.bounded("replace-op", node, node.op_type)) is None:
            continue
        first, second = operand(node), operand(node, 1)
        difference = edit.at(node).Sub(first, second, like=result)
        excess = edit.pair(difference, grid.but(zero_point=grid.storage.lowest), Origin("target", name_of(node)))
        op, base = ("Add", second) if op_of(node) == "Max" else ("Sub", first)
        edit.rebuild(node, edit.at(node)[op](base, excess, like=result))


def respell_float_ops(job: Job) -> None:
    """In float, a Sub, Min or Max can stop the compiler. Add and Clip do not."""
    for node in nodes_of(job.model, "Sub", "Min", "Max"):
        source, result = operand(node), node.outputs[0]
        on_grids = grid_after(result) and all(grid_of(value) or is_constant(value) for value in node.inputs)
        if on_grids or len(node.inputs) != 2 or not is_float(result):
            continue
        if op_of(node) == "Sub":
            edit, other = job.editor.exact("replace-op", node, "Sub"), operand(node, 1)
            negated = edit.at(node).Neg(other, like=other)
            edit.rebuild(node, edit.at(node).Add(source, negated, like=result))
        elif (limit := values_of(node.inputs[1])) is not None and limit.size == 1 and limit.ndim <= (rank(source) or 0):
            ends = (None, float(limit.item())) if op_of(node) == "Min" else (float(limit.item()), None)
            edit = job.editor.exact("replace-op", node, node.op_type)
            edit.rebuild(node, edit.at(node).Clip(source, *ends, like=result))


def widen_vanishing_scales(job: Job) -> None:
    """A channel that weight decay has all but removed has a scale so small that QNN's multiplier for it underflows,
    and the channel comes out at an end of the grid. It gets a larger scale, at which few of its codes are left."""
    for layer in layers_of(job.model):
        units, stored, source = layer.product_scales, layer.stored, layer.input_grid
        step = finest_step_after(layer.output)
        if units is None or stored is None or source is None or not 0 < step < math.inf:
            continue
        least = step * _LEAST_MULTIPLIER
        factors = -by_slot(job, layer, -np.where(np.abs(units) < least, 2 * least / np.abs(units), 1.0))
        if (factors == 1).all():
            continue
        weight = rescaled(layer, stored, factors)
        moved = np.abs(layer.by_channel(weight.values().astype(np.float64) - stored.values())).sum(1)
        error, detail = (
            moved.max() * largest_input(layer) * source.step,
            f"{np.count_nonzero(factors > 1)} faint channels",
        )
        if edit := job.editor.cheapest("widen-weight-scale", layer.node, detail, error=error, slack=step):
            edit.set_constant(layer.node, 1, weight)


def tell_biases_apart(job: Job) -> None:
    """Of two Convs on an image whose bias codes are equal, QNN gives the second the first's scale. One count more
    in one channel prevents it."""
    first: dict[bytes, bytes] = {}
    for layer in layers_of(job.model, "Conv"):
        units, bias, stored = layer.product_scales, layer.bias(), layer.stored
        if units is None or bias is None or stored is None or stored.shape[1] * layer.groups > 4 or not bias.any():
            continue
        codes, added = quantize_bias(bias, units)[0], 0
        while first.setdefault(codes.tobytes(), units.tobytes()) != units.tobytes():
            codes[0], added = codes[0] + 1, added + 1
        error, slack = added * abs(units[0]), downstream_tolerance(layer.output).slack / 2
        if error and (edit := job.editor.bounded("distinct-bias", layer.node, error=error, slack=slack)):
            set_bias(edit, layer, codes * units)
