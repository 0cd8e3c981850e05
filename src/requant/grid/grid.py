"""A grid: the set of real values that a quantized tensor can take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from requant.grid.storage import Array, Storage

_STRETCH = 1 << 16


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """Storage type, scale, zero point and code range. Build one with `Grid.of`.

    `scale` has the type of the real values. It and `zero_point` are scalars (`axis` is None), vectors along
    `axis`, or, with a `block_size`, arrays of the tensor's rank. `axis` is never negative.
    """

    storage: Storage
    scale: Array
    zero_point: Array
    axis: int | None
    block_size: int
    qmin: int
    qmax: int

    @staticmethod
    def of(
        storage: Storage,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: int | None = None,
        block_size: int = 0,
        codes: tuple[int, int] | None = None,
    ) -> Grid:
        """A grid in canonical form: one whose entries all agree is per tensor. Python floats become float32."""
        scales = np.asarray(scale)
        if scales.dtype.itemsize > 4 or scales.dtype.kind in "iu":
            scales = scales.astype(np.float32)
        zeros = np.asarray(zero_point).astype(np.int32)
        if scales.ndim or zeros.ndim:
            scales, zeros = (np.array(part) for part in np.broadcast_arrays(scales, zeros))
            if (scales == scales.flat[0]).all() and (zeros == zeros.flat[0]).all():
                scales, zeros = np.asarray(scales.flat[0]), np.asarray(zeros.flat[0])
        if scales.ndim == 0:
            axis, block_size = None, 0
        return Grid(storage, scales, zeros, axis, block_size, *(codes or (storage.lowest, storage.highest)))

    def but(self, **changes: Any) -> Grid:
        """A copy with some arguments of `Grid.of` changed. A new storage brings its own code range."""
        fields = {"storage": self.storage, "scale": self.scale, "zero_point": self.zero_point, "axis": self.axis}
        codes = None if "storage" in changes else (self.qmin, self.qmax)
        if "scale" in changes:
            with np.errstate(over="ignore"):
                changes["scale"] = np.asarray(changes["scale"]).astype(self.scale.dtype)
        arguments: dict[str, Any] = {**fields, "block_size": self.block_size, "codes": codes, **changes}
        return Grid.of(**arguments)

    @cached_property
    def _key(self) -> tuple[object, ...]:
        layout = (self.axis, self.block_size, self.scale.shape, self.scale.dtype)
        return (self.storage.name, self.scale.tobytes(), self.zero_point.tobytes(), layout, self.qmin, self.qmax)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        codes = f", within {self.qmin}..{self.qmax}" if self.narrowed else ""
        if self.per_tensor:
            return f"{self.storage}, scale {self.step:.6g}, zero point {int(self.zero_point)}{codes}"
        blocks = f" in blocks of {self.block_size}" if self.block_size else ""
        return f"{self.storage}, {self.scale.size} scales on axis {self.axis}{blocks}{codes}"

    @property
    def per_tensor(self) -> bool:
        return self.axis is None

    @property
    def narrowed(self) -> bool:
        return (self.qmin, self.qmax) != (self.storage.lowest, self.storage.highest)

    @cached_property
    def full(self) -> Grid:
        """The same grid over every code of its storage."""
        return self.but(codes=None) if self.narrowed else self

    @cached_property
    def step(self) -> float:
        """The finest step."""
        return float(np.abs(self.scale.astype(np.float64)).min())

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest real value, over all channels."""
        scale, zero = self.scale.astype(np.float64), self.zero_point.astype(np.int64)
        ends = np.array([(self.qmin - zero) * scale, (self.qmax - zero) * scale])
        return float(ends.min()), float(ends.max())

    @cached_property
    def stable(self) -> bool:
        """Whether scales are positive and rounding twice is rounding once: what it takes to copy a pair."""
        scale = self.scale.astype(np.float64)
        if self.storage.bits > 16 or not (np.isfinite(scale).all() and (scale > 1e-36).all()):
            return False
        if not (self.storage.lowest <= self.zero_point.min() and self.zero_point.max() <= self.storage.highest):
            return False
        if self.scale.dtype == np.float32:
            return max(map(abs, self.bounds)) < 3e38
        # Half precision may not tell neighbouring codes apart.
        codes = np.arange(self.qmin, self.qmax + 1)
        entries = set(zip(self.scale.ravel(), self.zero_point.ravel(), strict=True))
        grids = (Grid.of(self.storage, scale, zero) for scale, zero in entries)
        return all(np.array_equal(grid.quantize(grid.dequantize(codes)).astype(np.int32), codes) for grid in grids)

    def spread(self, entries: Array, shape: Sequence[int]) -> Array:
        """Scales or zero points, laid out to broadcast against a tensor of this shape."""
        if self.axis is None:
            return entries
        if self.block_size:
            return np.take(entries, np.arange(shape[self.axis]) // self.block_size, axis=self.axis)
        return entries.reshape([-1] + [1] * (len(shape) - self.axis - 1))

    def quantize(self, values: ArrayLike) -> Array:
        """Divide in float32, round ties to even, saturate. NaN becomes the lowest code."""
        real = np.asarray(values)
        wide = np.float64 if self.storage.bits > 16 else np.float32
        scale = self.spread(self.scale.astype(np.float32), real.shape)
        zero = self.spread(self.zero_point.astype(wide), real.shape)
        codes = np.empty(np.broadcast_shapes(real.shape, scale.shape), self.storage.dtype)
        with np.errstate(all="ignore"):
            for rows in _stretches(codes.shape):
                part, scales, zeros = (
                    a[rows] if a.ndim == codes.ndim and a.shape[:1] != (1,) else a for a in (real, scale, zero)
                )
                rounded = np.asarray(np.rint(part.astype(np.float32, copy=False) / scales) + zeros, wide)
                np.clip(rounded, self.qmin, self.qmax, out=rounded)
                np.copyto(rounded, self.qmin, where=np.isnan(rounded))
                codes[rows] = rounded.astype(self.storage.dtype)
        return codes

    def centered(self, codes: ArrayLike) -> Array:
        """Codes minus their zero points, in an integer type wide enough for the difference."""
        wide = np.int16 if self.storage.bits <= 8 else np.int32 if self.storage.bits <= 16 else np.int64
        integers: Array = np.asarray(codes).astype(wide)
        integers -= self.spread(self.zero_point.astype(wide), integers.shape)
        return integers

    def dequantize(self, codes: ArrayLike) -> Array:
        real = self.centered(codes).astype(np.float32)
        with np.errstate(all="ignore"):
            real *= self.spread(self.scale.astype(np.float32), real.shape)
            return real.astype(self.scale.dtype, copy=False)

    def round(self, values: ArrayLike) -> Array:
        """What a pair on this grid computes."""
        return self.dequantize(self.quantize(values))

    def holds(self, values: ArrayLike) -> bool:
        return bool(np.array_equal(self.round(values), np.asarray(values).astype(self.scale.dtype)))

    def of_channels(self, channels: Array | slice) -> Grid:
        """The grid of these channels, in this order. One scale for the whole tensor serves any."""
        return self if self.per_tensor else self.but(scale=self.scale[channels], zero_point=self.zero_point[channels])

    def shifted(self, storage: Storage, shift: int) -> Grid:
        """The same real values, with `shift` added to every code."""
        codes = (self.qmin + shift, self.qmax + shift)
        return self.but(storage=storage, zero_point=self.zero_point + shift, codes=codes)

    def times(self, factor: ArrayLike, axis: int | None = None) -> Grid:
        """The grid of `factor` times these values. A vector factor lies along `axis`.

        Scales keep their sign. Where the factor is negative, code q becomes qmin + qmax - q.
        """
        factors = np.asarray(factor, np.float64)
        zero = np.where(factors < 0, self.qmin + self.qmax - self.zero_point, self.zero_point)
        scale = self.scale.astype(np.float64) * np.abs(factors)
        return self.but(scale=scale, zero_point=zero, axis=self.axis if axis is None else axis)


def _stretches(shape: tuple[int, ...]) -> list[slice | EllipsisType]:
    """Runs of rows that fit the cache, so that temporary arrays stay small."""
    count = max(1, _STRETCH // max(1, math.prod(shape[1:])))
    return [slice(start, start + count) for start in range(0, shape[0], count)] if shape else [...]
