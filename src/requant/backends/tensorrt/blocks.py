"""Constants with a scale for each block. TensorRT takes them only as a matrix of symmetric int4."""

import math
from collections.abc import Sequence

import numpy as np

from requant.graph.constants import Stored, stored_of
from requant.graph.lifted import DEQUANTIZE
from requant.graph.nodes import name_of, nodes_of, op_of
from requant.grid import INT8, STORAGES, Grid
from requant.kernels.layer import LAYER_OPS, Layer
from requant.passes.job import Job

_INT4 = STORAGES["int4"]


def takes_blocks(grid: Grid, shape: Sequence[int | None]) -> bool:
    """The parser infers the block size from the shapes, so the blocks must fill their axis."""
    whole = not (shape[grid.axis or 0] or 0) % grid.block_size
    return whole and grid.storage == _INT4 and grid.scale.ndim == 2 and not grid.zero_point.any() and grid.stable


def fit_blocks(job: Job) -> None:
    """Exactly where the codes fit. Else they are rounded again: 4 bits in blocks, and more for each channel."""
    for node in nodes_of(job.model, DEQUANTIZE):
        result = node.outputs[0]
        stored = stored_of(result)
        if stored is None or not stored.grid.block_size or takes_blocks(stored.grid, stored.shape):
            continue
        stored = _in_whole_blocks(stored)
        recoded = _as_int4(stored)
        for reader, index in result.uses():
            layer = Layer(reader) if op_of(reader) in LAYER_OPS and index == 1 else None
            if layer is None or recoded is not None:
                detail = f"`{name_of(result)}`" if recoded is None else f"{stored.grid.storage} to int4"
                if recoded is None and (edit := job.editor.cheapest("dequantize-ahead", reader, detail)):
                    edit.set_constant(reader, index, stored.as_floats())
                elif recoded is not None and (edit := job.editor.cheapest("weight-type", reader, detail)):
                    edit.set_constant(reader, index, recoded)
            elif job.editor.in_lossy_pass:
                grid, detail = _refitted(layer, stored), f"weights on {stored.grid}"
                if grid.stable and (edit := job.editor.lossy("regrid", reader, detail, allow="regrid")):
                    edit.set_constant(reader, index, Stored.rounding(stored.as_floats(), grid))


def _in_whole_blocks(stored: Stored) -> Stored:
    """The same values. If the last block is partial, all are split into smaller ones that share their scales."""
    grid, axis = stored.grid, stored.grid.axis or 0
    size = math.gcd(grid.block_size, stored.shape[axis])
    if size == grid.block_size:
        return stored
    blocks = np.arange(0, stored.shape[axis], size) // grid.block_size
    scale, zero_point = (np.take(each, blocks, axis) for each in (grid.scale, grid.zero_point))
    return stored.recoded(grid.but(scale=scale, zero_point=zero_point, block_size=size), lambda codes: codes)


def _as_int4(stored: Stored) -> Stored | None:
    """The same values. The sign of a scale goes to its codes."""
    grid = stored.grid.but(
        storage=_INT4, zero_point=np.zeros_like(stored.grid.zero_point), scale=np.abs(stored.grid.scale)
    )
    signs = stored.grid.spread(np.where(stored.grid.scale < 0, -1, 1).astype(np.int8), stored.shape)
    centered = stored.centered() * signs
    fits = _INT4.lowest <= centered.min() and centered.max() <= _INT4.highest
    return stored.recoded(grid, lambda codes: codes * signs) if fits and takes_blocks(grid, stored.shape) else None


def _refitted(layer: Layer, stored: Stored) -> Grid:
    own, values = stored.grid, stored.values().astype(np.float64)
    if own.storage.bits > 4 or values.ndim != 2 or own.axis is None:
        others = tuple(axis for axis in range(values.ndim) if axis != layer.weight_axis)
        scale = np.abs(values).max(others).clip(1e-30) / INT8.highest
        return Grid.of(INT8, np.asarray(scale).astype(own.scale.dtype), 0, layer.weight_axis)
    reach = np.maximum(values / _INT4.lowest, values / _INT4.highest)
    scale = np.maximum.reduceat(reach, np.arange(0, values.shape[own.axis], own.block_size), own.axis)
    return own.but(
        storage=_INT4, scale=np.where(scale > 0, scale, scale.max()), zero_point=np.zeros_like(own.zero_point)
    )
