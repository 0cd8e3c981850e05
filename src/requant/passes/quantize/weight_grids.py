"""Choose a grid for float weights, or find the one that they already lie on."""

import numpy as np

from requant.grid import INT8, STORAGES, Array, Grid, Interval, Storage, grid_for_range
from requant.ops.unsigned import SAFE_CODE
from requant.targets import Target
from requant.targets.target import middle_code

_STEP_COUNTS = np.arange(1, 256)
"""How many steps from zero the largest weight of an 8-bit grid can be."""
_PROBES = 16
_ROWS_AT_ONCE = 512


def weight_storage(target: Target) -> Storage:
    """The narrowest type of at least 8 bits that the target takes, signed if it has the choice."""
    storages = (STORAGES[name] for name in target.weight_types)
    return min(storages, key=lambda storage: (storage.bits < 8, storage.bits, not storage.signed))


def channel_peaks(weights: Array, axis: int | None) -> Array:
    return np.asarray(np.abs(_rows(weights, axis)).max(1), np.float64)


def symmetric_grid(peaks: Array, storage: Storage, axis: int | None, real: np.dtype[np.generic]) -> Grid:
    """A grid whose channels reach `peaks` on both sides of zero. Any scale suits a channel of zeros."""
    middle = middle_code(storage)
    scales = _with_dead_channels_filled(peaks / (storage.highest - middle))
    smallest = 2.0**-14 if real == np.float16 else 1e-30
    return Grid.of(storage, np.maximum(scales, smallest).astype(real), middle, axis)


def fitted_grid(weights: Array, axis: int | None, target: Target) -> Grid:
    storage = weight_storage(target)
    axis = axis if target.per_channel_weights else None
    if axis is None and not storage.signed and target.weight_zero_points != "zero":
        return grid_for_range(Interval(float(weights.min()), float(weights.max())), storage, real=weights.dtype)
    return symmetric_grid(channel_peaks(weights, axis), storage, axis, weights.dtype)


def hidden_grid(weights: Array, axis: int | None) -> Grid | None:
    """An 8-bit grid, per tensor or along `axis`, that holds the weights up to float rounding."""
    if not weights.size or not np.isfinite(weights).all():
        return None
    grids = (_grid_of_rows(_rows(weights, along), along) for along in dict.fromkeys((None, axis)))
    return next((grid for grid in grids if grid is not None and grid.stable), None)


def _rows(weights: Array, axis: int | None) -> Array:
    return weights.reshape(1, -1) if axis is None else np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)


def _with_dead_channels_filled(scales: Array) -> Array:
    alive = np.sort(scales[scales > 0])
    return np.where(scales > 0, scales, alive[alive.size // 2] if alive.size else 2.0**-7)


def _grid_of_rows(rows: Array, axis: int | None) -> Grid | None:
    parts = []
    # One row is enough to turn most float weights away.
    for chunk in np.split(rows, range(1, len(rows), _ROWS_AT_ONCE)):
        if (steps := _steps(chunk)) is None:
            return None
        parts.append(steps)
    scales = _with_dead_channels_filled(np.concatenate(parts).astype(np.float64))
    low, high = np.rint(rows.min(1) / scales), np.rint(rows.max(1) / scales)
    if (high.clip(min=0) - low.clip(max=0) > 255).any():
        return None
    zero_points = np.zeros_like(low).clip(INT8.lowest - low, INT8.highest - high)
    # A finer step is as exact, and gives the bias a finer unit.
    doublings = np.floor(np.log2(SAFE_CODE / np.maximum(-low, high).clip(min=1))).clip(min=0)
    return Grid.of(INT8, (scales / 2**doublings).astype(rows.dtype), zero_points, axis)


def _steps(rows: Array) -> Array | None:
    """For each row, a number of which all its entries are multiples: exactly, if there is such a number."""
    sizes = np.abs(rows).astype(np.float32, copy=False)
    peaks = sizes.max(1)
    probes = sizes[:, :: max(1, sizes.shape[1] // _PROBES)]
    probes = np.column_stack([probes, np.where(sizes > 0, sizes, peaks[:, None]).min(1)])
    tolerance = 4 * float(np.spacing(np.ones((), rows.dtype)))
    with np.errstate(invalid="ignore", divide="ignore"):
        likely = _whole((probes / peaks[:, None])[:, None, :] * _STEP_COUNTS[:, None], tolerance)
    steps, settled = np.zeros(len(rows), rows.dtype), peaks == 0
    for column in np.flatnonzero(likely.any(0)):
        at = np.flatnonzero(likely[:, column] & ~settled)
        step = (peaks[at].astype(np.float64) / _STEP_COUNTS[column]).astype(rows.dtype)
        if not at.size or not step.all():
            continue
        if rows.dtype == np.float32:
            near = _whole(sizes[at] / step[:, None], tolerance) & (steps[at] == 0)
            steps[at[near]] = step[near]
        for nearby in (step, np.nextafter(step, 2 * step), np.nextafter(step, 0 * step)):
            wide = nearby.astype(np.float32)[:, None]
            exact = ((np.rint(sizes[at] / wide) * wide).astype(rows.dtype) == sizes[at]).all(1) & ~settled[at]
            steps[at[exact]], settled[at[exact]] = nearby[exact], True
    return steps if ((steps > 0) | (peaks == 0)).all() else None


def _whole(counts: Array, tolerance: float) -> Array:
    return np.asarray((np.abs(counts - np.rint(counts)) <= tolerance * counts).all(-1))
