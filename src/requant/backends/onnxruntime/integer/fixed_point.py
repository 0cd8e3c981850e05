"""Scale and round with integer ops alone, for what has no quantized op of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.graph.builder import Builder, Input
from requant.graph.edit import Edit
from requant.graph.lifted import node_grid
from requant.graph.nodes import name_of, producer_of
from requant.grid import Array, Grid

_TOLERANCE = 1 / 64
"""In steps of the result: how far rounding the multipliers may move it."""


def has_arithmetic(grid: Grid) -> bool:
    return grid.per_tensor and grid.stable and grid.storage.bits in (8, 16) and grid.scale.dtype == np.float32


def code_span(grid: Grid) -> int:
    return grid.storage.highest - grid.storage.lowest


def widened(at: Builder, codes: ir.Value, dtype: ir.DataType) -> ir.Value:
    return codes if codes.dtype == dtype else at.Cast(codes, to=dtype)


def put_codes(edit: Edit, node: ir.Node, quantize: ir.Node, codes: ir.Value) -> None:
    """Put integers within the grid's range in the place of a float `node` and the Quantize after it."""
    old = quantize.outputs[0]
    assert old.dtype is not None
    codes = widened(edit.at(quantize), codes, old.dtype)
    codes.shape = old.shape
    codes.meta.update(old.meta)
    producer_of(codes).name = node.name
    edit.supersede(old, codes)


@dataclass(frozen=True)
class FixedPoint:
    """The code is (sum of multiplier * term + offset) / 2^bits, counted from the grid's lowest."""

    dtype: ir.DataType
    bits: int
    multipliers: list[Array]
    offset: Array

    @staticmethod
    def onto(
        grid: Grid, units: Sequence[ArrayLike], largest: Sequence[float], offset: ArrayLike = 0
    ) -> FixedPoint | None:
        """For the real value `offset` + sum of unit * term, with integer terms no larger than `largest`."""
        ratios = [np.asarray(unit, np.float64) / grid.step for unit in units]
        start = np.asarray(offset, np.float64) / grid.step + (int(grid.zero_point) - grid.qmin)
        reach = sum(np.abs(ratio).max() * size for ratio, size in zip(ratios, largest, strict=True))
        reach += np.abs(start).max() + grid.qmax - grid.qmin + 2
        if not math.isfinite(reach):
            return None
        # ONNX Runtime computes some int64 ops in double precision.
        for dtype, width in ((ir.DataType.INT32, 30), (ir.DataType.INT64, 52)):
            bits = width - math.ceil(math.log2(reach))
            if (sum(largest) + 1) / 2 <= _TOLERANCE * 2.0**bits:
                return FixedPoint(dtype, bits, [np.rint(ratio * 2**bits) for ratio in ratios], np.rint(start * 2**bits))
        return None

    def write(self, edit: Edit, node: ir.Node, quantize: ir.Node, terms: Sequence[ir.Value]) -> None:
        """Replace `node` and the Quantize after it. The `terms` may have any integer type."""
        at, grid, unit = edit.at(quantize, hint=name_of(node)), node_grid(quantize), 1 << self.bits
        total: Input = np.asarray(self.offset).astype(self.dtype.numpy())
        for term, multiplier in zip(terms, self.multipliers, strict=True):
            total = at.Add(at.Mul(widened(at, term, self.dtype), multiplier.astype(self.dtype.numpy())), total)
        # Counted from the lowest code the sum is never negative, so Div rounds it down.
        total = at.Clip(total, 0, (grid.qmax - grid.qmin) * unit)
        # Ties go to the even number of steps from the zero point.
        parity = at.Div(total, unit)
        parity = at.Mod(at.Add(parity, 1) if (int(grid.zero_point) - grid.qmin) % 2 else parity, 2)
        codes = at.Div(at.Add(at.Add(total, unit // 2 - 1), parity), unit)
        put_codes(edit, node, quantize, at.Add(codes, grid.qmin) if grid.qmin else codes)
