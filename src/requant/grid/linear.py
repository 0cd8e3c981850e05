"""QuantizeLinear and DequantizeLinear in full: what a `Grid` computes, plus float codes and a chosen precision."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from requant.grid.grid import Grid
from requant.grid.storage import INT32, Array, storage_of


def quantize_linear(
    values: Array,
    scale: Array,
    zero_point: Array,
    axis: int | None,
    block_size: int,
    *,
    saturate: bool = True,
    precision: np.dtype[Any] | None = None,
) -> Array:
    """Codes in the zero point's type. The division is in float32, unless a `precision` is given."""
    storage = storage_of(zero_point.dtype)
    with np.errstate(all="ignore"):
        if precision not in (None, np.float32) or storage is None:
            divisors = _spread(scale.astype(precision or np.float32), axis, block_size, values.shape)
            quotients = values.astype(precision or np.float32).astype(np.float32) / divisors
            values, scale = quotients.astype(precision or np.float32).astype(np.float32), np.ones(scale.shape)
        if storage is not None:
            return Grid.of(storage, scale.astype(np.float32), zero_point, axis, block_size).quantize(values)
        if zero_point.astype(np.float32).any():  # adding 0 would lose the sign of -0
            values = values + _spread(zero_point, axis, block_size, values.shape)
        if saturate or zero_point.dtype.name.startswith(("float4", "float6")):
            largest = largest_float(zero_point.dtype)
            values = np.clip(values, -largest, largest)
        return np.asarray(values).astype(zero_point.dtype)


def dequantize_linear(codes: Array, scale: Array, zero_point: Array, axis: int | None, block_size: int) -> Array:
    """Real values in float32."""
    if (storage := storage_of(codes.dtype)) is not None:
        return np.asarray(Grid.of(storage, scale.astype(np.float32), zero_point, axis, block_size).dequantize(codes))
    with np.errstate(all="ignore"):
        centered = codes.astype(np.float32) - _spread(zero_point, axis, block_size, codes.shape)
        return np.asarray(centered * _spread(scale, axis, block_size, codes.shape))


def largest_float(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def _spread(entries: Array, axis: int | None, block_size: int, shape: Sequence[int]) -> Array:
    layout = Grid.of(INT32, entries.astype(np.float32), 0, axis, block_size)
    return layout.spread(layout.scale, shape)
