"""Carry a blocked grid across an op. Its scales have an index on every axis, so every axis must be followed."""

from collections.abc import Sequence

import numpy as np

from requant.grid import Array, Grid
from requant.ops.rule import Link

_UNREACHED = -1


def carry_blocks(sources: Sequence[tuple[Grid, Sequence[Link]]], sizes: Sequence[int], *, gaps: bool) -> Grid | None:
    first, first_links = sources[0]
    found = [[_lookup(grid, axis, links, sizes) for axis in range(grid.scale.ndim)] for grid, links in sources]
    lookups = [[index for index in indices if index is not None] for indices in found]
    axis = max((link.target_axis for link in first_links if link.source_axis == first.axis), default=None)
    if axis is None or any(len(indices) < first.scale.ndim for indices in lookups):
        return None
    edges = np.concatenate([_edges(index, axis) for indices in lookups for index in indices])
    block = first.block_size if not (edges % first.block_size).any() else int(np.gcd.reduce(edges))
    if block == 1:
        return None
    shape = [-(-size // block) if at == axis else size for at, size in enumerate(sizes)]
    scale, zero = np.full(shape, first.scale.flat[0]), np.full(shape, first.zero_point.flat[0])
    filled = np.zeros(shape, bool)
    for (grid, _), indices in zip(sources, lookups, strict=True):
        picks = [np.broadcast_to(index.take(range(0, index.shape[axis], block), axis), shape) for index in indices]
        reached = np.logical_and.reduce([pick != _UNREACHED for pick in picks])
        scales, zeros = grid.scale[tuple(picks)], grid.zero_point[tuple(picks)]
        if (reached & filled & ((scales != scale) | (zeros != zero))).any():
            return None
        scale, zero, filled = np.where(reached, scales, scale), np.where(reached, zeros, zero), filled | reached
    return first.but(scale=scale, zero_point=zero, axis=axis, block_size=block) if gaps or filled.all() else None


def _lookup(grid: Grid, axis: int, links: Sequence[Link], sizes: Sequence[int]) -> Array | None:
    """For each position of the target, its index on this axis of the scales. It broadcasts against the target."""
    own = [link for link in links if link.source_axis == axis]
    landing = {link.target_axis for link in own}
    index = np.full([size if at in landing else 1 for at, size in enumerate(sizes)], _UNREACHED)
    if not own:
        return np.zeros_like(index) if grid.scale.shape[axis] == 1 else None
    whole = np.arange(sizes[own[0].target_axis])
    entries = (whole if own[0].sources is None else own[0].sources) // (grid.block_size if axis == grid.axis else 1)
    places = [np.zeros_like(entries)] * len(sizes)
    for link in own:
        places[link.target_axis] = whole if link.targets is None else link.targets
    if entries.max(initial=0) >= grid.scale.shape[axis] or any(place.shape != entries.shape for place in places):
        return None
    index[tuple(places)] = entries
    return index if (index[tuple(places)] == entries).all() else None


def _edges(index: Array, axis: int) -> Array:
    """The positions along an axis at which the index changes."""
    others = tuple(at for at in range(index.ndim) if at != axis)
    return np.flatnonzero(np.diff(index, axis=axis).any(others)) + 1
