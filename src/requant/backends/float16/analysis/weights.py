"""The sizes of constants, read once however many analyses ask."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant, values_of
from requant.graph.nodes import attribute, op_of, operand, rank
from requant.grid import Array, Interval
from requant.kernels.layer import Layer


@dataclass(frozen=True)
class Size:
    span: Interval
    finite: Interval
    """The span of the finite elements."""

    @staticmethod
    def of(array: Array) -> Size:
        if not array.size:
            return Size(Interval(0.0, 0.0), Interval(0.0, 0.0))
        span = Interval(float(array.min()), float(array.max()))
        if span.finite:
            return Size(span, span)
        return Size(Interval() if math.isnan(span.low) else span, Size.of(array[np.isfinite(array)]).span)


@dataclass(frozen=True)
class Gains:
    """For each output channel: the sum of its positive weights, the sum of its negative ones, and their norm."""

    plus: Array
    minus: Array
    length: Array


class Weights:
    def __init__(self) -> None:
        self._sizes: dict[ir.Value, Size] = {}
        self._gains: dict[ir.Node, Gains] = {}

    def size(self, constant: ir.Value) -> Size:
        if constant not in self._sizes:
            self._sizes[constant] = Size.of(np.asarray(values_of(constant)))
        return self._sizes[constant]

    def gains(self, layer: ir.Node) -> tuple[int, Gains] | None:
        """Which of a layer's two operands is its weight, and the gains; None if neither is a constant."""
        index = 1 if is_constant(layer.inputs[1]) else 0
        weight = operand(layer, index)
        if not is_constant(weight) or (index == 0 and op_of(layer) not in ("MatMul", "Gemm")):
            return None
        if layer not in self._gains:
            array = np.asarray(values_of(weight), np.float32)
            self._sizes.setdefault(weight, Size.of(array))
            rows = _rows(layer, index, array) if array.size else np.zeros((1, 1), np.float32)
            with np.errstate(all="ignore"):
                total, absolute = rows.sum(-1, dtype=np.float64), np.abs(rows).sum(-1, dtype=np.float64)
                length = np.sqrt(np.einsum("...i,...i->...", rows, rows, dtype=np.float64))
                self._gains[layer] = Gains((total + absolute) / 2, (total - absolute) / 2, length)
        return index, self._gains[layer]


def _rows(layer: ir.Node, index: int, array: Array) -> Array:
    """The weights, with the axis that is summed over last."""
    if index == 0:
        return array.T if attribute(layer, "transA") else array
    if op_of(layer) == "MatMul":
        return array if rank(operand(layer, 1)) == 1 else array.swapaxes(-1, -2)
    return Layer(layer).by_channel(array)
