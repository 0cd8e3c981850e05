"""Grids for what follows from positions and lengths. They cover every value that can occur, and need no samples."""

import math

import onnx_ir as ir

from requant.analysis.unquantized import tensors_to_quantize
from requant.decoders.mask_ranges import masked_values
from requant.decoders.positions import Extent, positional_values
from requant.graph.lifted import Origin
from requant.graph.nodes import readers
from requant.grid import Grid, Storage, grid_for_range
from requant.passes.job import Job
from requant.passes.quantize.fill import usual_storage


def grid_positional_values(job: Job) -> None:
    """Only where they meet activations. Rounding an angle on the way there would turn it by whole radians."""
    known = positional_values(job.model)
    ends = [
        value
        for value in known
        if value.is_graph_output() or any(node.outputs[0] not in known for node in readers(value))
    ]
    masked = masked_values(job.model) if ends else {}
    if not (wanted := wanted_among(job, [value for value in ends if value not in masked])):
        return
    storage = usual_storage(job)
    for value in wanted:
        grid = proved_grid(job, value, known[value], storage)
        if grid and (edit := job.editor.lossy("proved-grid", value, grid, allow="calibrate")):
            edit.pair_for_all(value, grid, Origin("proved"))


def wanted_among(job: Job, values: list[ir.Value]) -> list[ir.Value]:
    wanted = set(tensors_to_quantize(job.model, job.support, ports=job.editor.options.integer_io)) if values else set()
    return [value for value in values if value in wanted]


def proved_grid(job: Job, value: ir.Value, extent: Extent, storage: Storage) -> Grid | None:
    """Whole numbers get a step of 1 or a fraction of it, or no grid."""
    if not extent.span.finite or value.dtype is None:
        return None
    grid = grid_for_range(extent.span, storage, symmetric=job.target.symmetric(storage), real=value.dtype.numpy())
    if extent.whole:
        if grid.step > 1:
            return None
        grid = grid.but(scale=2.0 ** math.ceil(math.log2(grid.step)))
    return grid if grid.stable else None
