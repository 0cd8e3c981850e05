"""Replace zero and negative scales, which kernels and optimizers silently mishandle."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, stored_of
from requant.graph.lifted import DEQUANTIZE, PAIR, node_grid
from requant.graph.nodes import name_of, nodes_of, op_of, operand, rank
from requant.grid import INT32, Grid
from requant.passes.job import Job
from requant.record import Finding


def repair_scales(job: Job) -> None:
    for node in nodes_of(job.model, PAIR, DEQUANTIZE):
        grid = node_grid(node)
        scale = grid.scale.astype(np.float64)
        if (scale > 0).all() and np.isfinite(scale).all():
            continue
        if not np.isfinite(scale).all():
            message = f"`{name_of(node.outputs[0])}` has a scale that is not finite"
            job.editor.find(Finding("bad-scale", "error", message, name_of(node), help="quantize the model again"))
        elif (stored := stored_of(node.outputs[0])) is not None:
            _repair_constant(job, node, stored)
        elif op_of(node) == PAIR and not grid.block_size and (grid.per_tensor or rank(operand(node))):
            _repair_pair(job, node, grid)


def _positive(grid: Grid) -> Grid:
    """Mirrored where the scale was negative. A zero scale, whose values are all zero, borrows a neighbour's."""
    scale = grid.scale.astype(np.float64)
    spare = np.abs(scale[scale != 0]).min(initial=1.0)
    mirrored = np.where(scale < 0, grid.qmin + grid.qmax - grid.zero_point, grid.zero_point)
    zero_point = grid.zero_point if grid.storage == INT32 else mirrored
    return grid.but(scale=np.where(scale == 0, spare, np.abs(scale)), zero_point=zero_point)


def _repair_constant(job: Job, node: ir.Node, stored: Stored) -> None:
    signs = stored.grid.spread(np.sign(stored.grid.scale.astype(np.float32)).astype(np.int8), stored.shape)
    edit = job.editor.exact("positive-scale", node)
    repaired = stored.recoded(_positive(stored.grid), lambda centered: centered * signs)
    edit.rebuild(node, edit.stored(repaired, node, name_of(node.outputs[0])))


def _repair_pair(job: Job, node: ir.Node, grid: Grid) -> None:
    edit, source = job.editor.exact("positive-scale", node), operand(node)
    if not grid.scale.all():
        mask = grid.spread((grid.scale != 0).astype(grid.scale.dtype), [1] * (rank(source) or 0))
        masked = edit.at(node).Mul(source, np.asarray(mask), like=source)
        edit.set_input(node, 0, masked)
    edit.set_grid(node, _positive(grid))
