"""Move zero points off the middle of their type, for a compiler that would change the scales of such tensors.

Rockchip's takes them for symmetric, fits the range of -128 steps into 127, and rounds the weights again.
"""

import numpy as np

from requant.graph.constants import Stored, stored_of
from requant.graph.editor import GridChange
from requant.graph.lifted import DEQUANTIZE, PAIR, node_grid
from requant.graph.nodes import name_of, nodes_of
from requant.grid import Grid
from requant.kernels.layer import layers_of
from requant.passes.job import Job
from requant.targets.target import middle_code


def offset_activations(job: Job) -> None:
    """The step stays, so a value changes only if it saturates: -128 to 127 steps become -127 to 128."""
    for pair in nodes_of(job.model, PAIR) if job.target.rescales_symmetric else ():
        old = node_grid(pair)
        if not _is_symmetric(old) or not old.stable:
            continue
        lowest, highest = old.storage.lowest, old.storage.highest
        codes = max(old.qmin - 1, lowest), highest if old.qmax == highest else old.qmax - 1
        new = old.but(zero_point=old.zero_point - 1, codes=codes)
        if edit := job.editor.lossy("regrid", pair, GridChange(old, new), allow="regrid"):
            edit.set_grid(pair, new)


def offset_constants(job: Job) -> None:
    if not job.target.rescales_symmetric:
        return
    axes = {layer.weight: layer.weight_axis for layer in layers_of(job.model)}
    for node in nodes_of(job.model, DEQUANTIZE):
        value = node.outputs[0]
        stored = stored_of(value)
        if stored is not None and _is_symmetric(stored.grid) and (grid := _offset(stored, axes.get(value))):
            edit = job.editor.exact("offset-zero-point", node)
            edit.supersede(value, edit.stored(stored.recoded(grid), node, name_of(value)))


def _is_symmetric(grid: Grid) -> bool:
    return grid.storage.bits == 8 and bool((grid.zero_point == middle_code(grid.storage)).all())


def _offset(stored: Stored, channel_axis: int | None) -> Grid | None:
    """A grid that holds the same values. One channel off the middle is enough, if not all have a code to spare."""
    grid, codes = stored.grid.full, stored.codes()
    ends = {-1: codes == grid.qmin, 1: codes == grid.qmax}
    for shift, at_end in ends.items():
        if not at_end.any():
            return grid.but(zero_point=grid.zero_point + shift)
    axis = channel_axis if grid.per_tensor else grid.axis
    if axis is None or grid.block_size:
        return None
    for shift, at_end in ends.items():
        spare = ~np.moveaxis(at_end, axis, 0).reshape(codes.shape[axis], -1).any(1)
        if spare.any():
            return grid.but(zero_point=grid.zero_point + shift * spare, axis=axis)
    return None
