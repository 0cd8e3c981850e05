"""What the definitions of all vendors' quantizers share."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.graph.builder import Builder, Input
from requant.graph.constants import declared_constant, read
from requant.graph.nodes import operand, produced_by
from requant.grid import Array

Definition = Callable[[Builder, ir.Node], ir.Value | None]
"""Spells a node in standard ops, or gives None if it cannot."""


def constant_at(node: ir.Node, index: int) -> Array | None:
    """PyTorch's exporter keeps one of several equal constants, and reaches it through an Identity."""
    value = operand(node, index)
    while (copy := produced_by(value, "Identity")) is not None:
        value = operand(copy)
    return None if (tensor := declared_constant(value)) is None else read(tensor)


def parameter_at(node: ir.Node, index: int) -> Input:
    return operand(node, index) if (array := constant_at(node, index)) is None else real(array)


def real(array: ArrayLike) -> Array:
    return np.asarray(array, np.float32)


def rounded(at: Builder, x: ir.Value, mode: str) -> ir.Value:
    """The closing Round changes nothing, but shows that these are integers."""
    match mode.upper():
        case "ROUND" | "HALF_EVEN":
            whole = x
        case "FLOOR" | "CEIL":
            whole = at[mode.title()](x)
        case "UP" | "DOWN" | "HALF_UP" | "HALF_DOWN" as way:
            offset = {"HALF_UP": 0.5, "HALF_DOWN": -0.5}.get(way, 0.0)
            step = at.Ceil if way in ("UP", "HALF_DOWN") else at.Floor
            whole = at.Mul(at.Sign(x), step(at.Add(at.Abs(x), real(offset))))
        case _:
            raise ValueError(mode)
    return at.Round(whole)


def clamped(at: Builder, x: ir.Value, low: ArrayLike, high: ArrayLike) -> ir.Value:
    return at.Min(at.Max(x, real(low)), real(high))


def signs_of(at: Builder, x: ir.Value) -> ir.Value:
    signs = at.Where(at.Less(x, real(0), dtype=ir.DataType.BOOL), real(-1), real(1), dtype=ir.DataType.FLOAT)
    return clamped(at, at.Round(signs), -1, 1)


def code_range(bits: Array, signed: bool, narrow: bool) -> tuple[Array, Array]:
    return (narrow - 2.0 ** (bits - 1), 2.0 ** (bits - 1) - 1) if signed else (0 * bits, 2.0**bits - 1 - narrow)
