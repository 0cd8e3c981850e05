"""Lossy choices that are made only under a budget, which measures what they cost."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from requant.analysis.unquantized import tensors_to_quantize
from requant.graph.edit import Edit
from requant.graph.editor import GridChange
from requant.graph.lifted import PAIR, Origin, node_grid
from requant.graph.names import values_by_name
from requant.graph.nodes import fixed_values, name_of, nodes_of, operand, producer_of
from requant.grid import Interval, grid_for_range
from requant.kernels.layer import Layer
from requant.passes.job import Job
from requant.passes.quantize.fill import eight_bit_storage
from requant.passes.quantize.rounding import Rounding
from requant.record import RewriteName


def narrow_activations(job: Job) -> None:
    """Put 16-bit activations on 8 bits over the same range, where the target gains from a grid."""
    if job.plan is None or (storage := eight_bit_storage(job.target)) is None:
        return
    for pair in _wanted_wide_pairs(job):
        old = node_grid(pair)
        new = grid_for_range(
            Interval(*old.bounds), storage, symmetric=job.target.symmetric(storage), real=old.scale.dtype
        )
        if not old.bounds[0]:  # it may serve as a Relu
            new = new.but(codes=(int(new.zero_point), storage.highest))
        if new.stable and (
            edit := job.editor.lossy(RewriteName.NARROW_GRID, pair.outputs[0], GridChange(old, new), allow="regrid")
        ):
            edit.set_grid(pair, new)
            pair.meta["origin"] = Origin("target")
            job.placed[name_of(pair.outputs[0])] = new


def _wanted_wide_pairs(job: Job) -> list[ir.Node]:
    fixed = fixed_values(job.model)
    pairs = [node for node in nodes_of(job.model, PAIR) if node.graph is job.model.graph and operand(node) not in fixed]
    if not (pairs := [pair for pair in pairs if node_grid(pair).storage.bits == 16 and node_grid(pair).per_tensor]):
        return []
    edit, known = Edit(bare := job.model.clone()), values_by_name(bare)
    for value in (known[name_of(pair.outputs[0])] for pair in pairs):
        twin = producer_of(value)
        edit.rebuild(twin, edit.at(twin).Identity(operand(twin), like=value))
    wanted = set(map(name_of, tensors_to_quantize(bare, job.support)))
    return [pair for pair in pairs if not wanted.isdisjoint(map(name_of, (operand(pair), pair.outputs[0])))]


def scale_planned_rows(job: Job) -> None:
    for rounding, value in list(_planned(job)):
        if rounding.by_row and (edit := job.editor.bounded("scale-rows", value)):
            job.scaled[rounding.tensor] = rounding.scale_rows(edit, value)


def place_planned_grids(job: Job) -> None:
    for rounding, value in list(_planned(job)):
        if edit := job.editor.lossy(RewriteName.CALIBRATE, value, rounding.grid, allow="calibrate"):
            rounding.place(edit, value)


def _planned(job: Job) -> Iterator[tuple[Rounding, ir.Value]]:
    """A layer whose weights stayed in float has no use for a grid."""
    values = values_by_name(job.model) if job.plan else {}
    for rounding in job.plan or ():
        if (value := job.scaled.get(rounding.tensor, values.get(rounding.tensor))) is None:
            continue
        layers = tuple(name_of(node) for node in rounding.readers(value) if Layer(node).stored is not None)
        if layers or not rounding.layers:
            yield replace(rounding, layers=layers), value
