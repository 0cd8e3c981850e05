"""A constant as one reader needs it. The original is never changed, as others may read it too."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.extents import SMALLEST, SMALLEST_NORMAL
from requant.graph.constants import Stored, computed, read, shape_of, stored_of, tensor_of
from requant.graph.editor import Edit
from requant.graph.nodes import name_of
from requant.grid import Array, Grid
from requant.options import FLOAT16_MAX


def rescaled_constant(edit: Edit, constant: ir.Value, reader: ir.Node, half: bool, exponent: int) -> ir.Value:
    stored, hint = stored_of(constant), f"{name_of(constant)}_{'half' if half else 'scaled'}"
    if stored is None or (half and stored.grid.storage.bits > 8 and len(stored.shape) < 2):  # biases and scalars
        tensor = tensor_of(constant) if stored is None else stored.as_floats()
        assert tensor is not None
        dtype = np.float16 if half else np.float32
        return edit.constant(
            _shared(computed(lambda: _scaled(read(tensor), half, exponent), dtype, shape_of(tensor))), hint
        )
    narrow = rescaled_grid(stored.grid, half, exponent)
    scales = np.abs(narrow.scale.astype(np.float64))
    if not half or (narrow.storage.bits <= 8 and scales.min() >= SMALLEST_NORMAL and scales.max() <= FLOAT16_MAX):
        return edit.stored(Stored(stored.tensor, narrow), reader, hint)
    # Scales that span too much, and 16-bit codes and zero points, stay exact in float32. Runtimes fold the Cast.
    wide = edit.stored(Stored(stored.tensor, rescaled_grid(stored.grid, False, exponent)), reader, f"{hint}_wide")
    to = ir.DataType.FLOAT16
    return edit.add("Cast", [wide], {"to": to}, before=reader, like=wide, dtype=to, hint=hint)


def rescaled_grid(grid: Grid, half: bool, exponent: int) -> Grid:
    with np.errstate(over="ignore"):
        scale = np.ldexp(grid.scale, -exponent).astype(np.float16 if half else np.float32)
    return Grid.of(grid.storage, scale, grid.zero_point, grid.axis, grid.block_size, (grid.qmin, grid.qmax))


def _shared(tensor: ir.TensorProtocol) -> ir.TensorProtocol | Array:
    """Equal scalars share an initializer if they are given as arrays."""
    return read(tensor) if tensor.size == 1 else tensor


def _scaled(array: Array, half: bool, exponent: int) -> Array:
    with np.errstate(over="ignore"):
        scaled = np.ldexp(array, -exponent)
    if not half:
        return np.asarray(scaled)
    # Only a limit that is never reached can be too large here, and only an epsilon must not vanish.
    scaled = np.where(np.isfinite(array), scaled.clip(-FLOAT16_MAX, FLOAT16_MAX), array)
    return np.maximum(scaled, SMALLEST) if array.size == 1 and array.item() > 0 else scaled
