"""Scale and round with integer ops alone, for what has no quantized op of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.backends.qoperator.codes import Coded, coded
from requant.graph.editor import Edit, producer_of
from requant.graph.nodes import name_of, node_grid
from requant.grid import Array, Grid

_TOLERANCE = 1 / 64
"""In steps of the result: how far rounding the multipliers may move it."""


def has_arithmetic(grid: Grid) -> bool:
    return grid.per_tensor and grid.stable and grid.storage.bits in (8, 16) and grid.scale.dtype == np.float32


def source_of(value: ir.Value | None) -> Coded:
    source = coded(value)
    assert source is not None
    return source


def code_span(grid: Grid) -> int:
    return grid.storage.highest - grid.storage.lowest


class IntegerOps:
    """Writes the integer nodes that replace a float `node` and the Quantize after it."""

    def __init__(self, edit: Edit, node: ir.Node, quantize: ir.Node, dtype: ir.DataType) -> None:
        self._edit, self._node, self._quantize, self.dtype = edit, node, quantize, dtype
        self._hint = name_of(node.outputs[0])

    def __call__(self, op: str, *inputs: ir.Value | ArrayLike, **attributes: Any) -> ir.Value:
        """Numbers among the inputs become constants of the working type."""
        values = [value if isinstance(value, ir.Value) else self.constant(value) for value in inputs]
        dtype, hint = attributes.get("to", values[0].dtype), f"{self._hint}_{op.lower()}"
        return self._edit.add(op, values, attributes, before=self._quantize, dtype=dtype, hint=hint)

    def constant(self, numbers: ArrayLike, dtype: ir.DataType | None = None) -> ir.Value:
        return self._edit.constant(np.asarray(numbers).astype((dtype or self.dtype).numpy()), f"{self._hint}_constant")

    def widened(self, codes: ir.Value) -> ir.Value:
        return codes if codes.dtype == self.dtype else self("Cast", codes, to=self.dtype)

    def centered(self, source: Coded) -> ir.Value:
        wide, zero = self.widened(source.codes), int(source.grid.zero_point)
        return self("Sub", wide, zero) if zero else wide

    def finish(self, codes: ir.Value) -> None:
        """`codes` are in the working type, and within the grid's range."""
        self.replace_with(self("Cast", codes, to=self._quantize.outputs[0].dtype))

    def replace_with(self, result: ir.Value) -> None:
        old = self._quantize.outputs[0]
        result.shape = old.shape
        result.meta.update(old.meta)
        producer_of(result).name = self._node.name
        self._edit.supersede(old, result)

    def finish_scaled(self, terms: Sequence[ir.Value], scaling: Scaling) -> None:
        grid, unit = node_grid(self._quantize), 1 << scaling.bits
        total = self.constant(scaling.offset)
        for term, multiplier in zip(terms, scaling.multipliers, strict=True):
            total = self("Add", self("Mul", term, multiplier), total)
        # Counted from the lowest code the sum is never negative, so Div rounds it down.
        total = self("Clip", total, 0, (grid.qmax - grid.qmin) * unit)
        # Ties go to the even number of steps from the zero point.
        parity = self("Div", total, unit)
        parity = self("Mod", self("Add", parity, 1) if (int(grid.zero_point) - grid.qmin) % 2 else parity, 2)
        codes = self("Div", self("Add", self("Add", total, unit // 2 - 1), parity), unit)
        self.finish(self("Add", codes, grid.qmin) if grid.qmin else codes)


@dataclass(frozen=True)
class Scaling:
    """The code is (sum of multiplier * term + offset) / 2^bits, counted from the grid's lowest."""

    dtype: ir.DataType
    bits: int
    multipliers: list[Array]
    offset: Array

    @staticmethod
    def onto(grid: Grid, units: Sequence[ArrayLike], largest: Sequence[float], offset: ArrayLike = 0) -> Scaling | None:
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
                return Scaling(dtype, bits, [np.rint(ratio * 2**bits) for ratio in ratios], np.rint(start * 2**bits))
        return None
