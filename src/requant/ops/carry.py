"""Carry a per-axis or blocked grid across an op, along the links between its axes."""

from collections.abc import Sequence

import numpy as np

from requant.grid import Grid
from requant.ops.blocks import carry_blocks
from requant.ops.dimensions import Sizes
from requant.ops.rule import Link

Source = tuple[Grid, Sequence[Link]]


def carry(sources: Sequence[Source], sizes: Sizes | None, *, gaps: bool) -> Grid | None:
    """The one grid on which a tensor of these sizes holds what the links bring from each source.

    `gaps` says whether positions that no link reaches may take any scale.
    """
    grids = [grid for grid, _ in sources]
    first = grids[0]
    if first.per_tensor and all(grid == first for grid in grids):
        return first
    alike = {(grid.storage, grid.scale.dtype, grid.qmin, grid.qmax) for grid in grids}
    if sizes is None or len(alike) > 1:
        return None
    if any(grid.block_size for grid in grids):
        known = [size for size in sizes if size]
        alone = all(grid.block_size for grid in grids) and len(known) == len(sizes)
        return carry_blocks(sources, known, gaps=gaps) if alone else None
    axes = {link.target_axis for grid, links in sources for link in links if link.source_axis == grid.axis}
    return next((grid for axis in sorted(axes) if (grid := _carry_onto(axis, sources, sizes, gaps))), None)


def _carry_onto(axis: int, sources: Sequence[Source], sizes: Sizes, gaps: bool) -> Grid | None:
    first = next(grid for grid, _ in sources if not grid.per_tensor)
    size = sizes[axis]
    places, scales, zeros = [], [], []
    for grid, links in sources:
        link = next((k for k in links if k.target_axis == axis and grid.axis in (None, k.source_axis)), None)
        if link is None or (size is None and (link.targets is not None or grid.per_tensor)):
            return None
        size = grid.scale.size if size is None else size
        if link.targets is None and not grid.per_tensor and grid.scale.size != size:
            return None
        targets = np.arange(size) if link.targets is None else link.targets
        picks = targets if link.sources is None else link.sources
        picks = np.zeros_like(picks) if grid.per_tensor else picks
        places.append(targets)
        scales.append(grid.scale.ravel()[picks])
        zeros.append(grid.zero_point.ravel()[picks])
    at, scale, zero = map(np.concatenate, (places, scales, zeros))
    if not at.size or not size or (not gaps and np.unique(at).size < size):
        return None
    new_scale, new_zero = np.full(size, scale[0]), np.full(size, zero[0])
    new_scale[at], new_zero[at] = scale, zero
    if (new_scale[at] != scale).any() or (new_zero[at] != zero).any():
        return None
    return first.but(scale=new_scale, zero_point=new_zero, axis=axis)
