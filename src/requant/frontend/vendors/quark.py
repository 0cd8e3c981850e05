"""AMD Quark's quantizers."""

import numpy as np
import onnx_ir as ir

from requant.frontend.vendors.arithmetic import Definition, clamped, constant_at, real
from requant.graph.builder import Builder
from requant.graph.nodes import CONTRIB, attribute, operand, optional_operand, rank

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _extended(at: Builder, node: ir.Node) -> ir.Value | None:
    """Q and DQ with more types. Those of 8 and 16 bits are ONNX Runtime's own."""
    x, scale, zero = operand(node), operand(node, 1), optional_operand(node, 2)
    quantizes, axis = "Dequantize" not in node.op_type, attribute(node, "axis", 1)
    scales, zeros = constant_at(node, 1), None if zero is None else constant_at(node, 2)
    dtype = None if zeros is None else ir.DataType.from_numpy(zeros.dtype)
    if (
        dtype is None
        or (dtype not in _HALVES and dtype.bitwidth <= 16)
        or (dtype == ir.DataType.INT32 and not quantizes)
    ):
        result = dtype or ir.DataType.UINT8 if quantizes else ir.DataType.FLOAT
        return at[f"{CONTRIB}.{'Quantize' if quantizes else 'Dequantize'}Linear"](
            x, scale, zero, axis=axis, dtype=result
        )
    if dtype == ir.DataType.FLOAT16:  # its CPU kernel ignores the scale, and saturates
        return (
            at.Cast(clamped(at, x, dtype.min, dtype.max), to=dtype) if quantizes else at.Cast(x, to=ir.DataType.FLOAT)
        )
    if scales is None or zeros is None or (scales.size > 1 and rank(x) is None):
        return None
    shape = [] if scales.size == 1 else [-1] + [1] * ((rank(x) or 0) - 1 - axis % (rank(x) or 1))
    scales, zeros = (real(part).reshape(shape) for part in (scales, zeros))
    if not quantizes:
        return at.Mul(at.Sub(at.Cast(x, to=ir.DataType.FLOAT), zeros), scales)
    if dtype == ir.DataType.BFLOAT16:
        return at.Cast(at.Add(at.Div(x, scales), zeros), to=dtype)
    codes = at.Add(at.Cast(at.Round(at.Div(x, scales)), to=ir.DataType.DOUBLE), zeros.astype(np.float64))
    return at.Cast(at.Clip(codes, dtype.min, dtype.max), to=dtype)


QUARK: dict[str, Definition] = {
    f"{era}{op}Linear": _extended for era in ("Extended", "Vitis") for op in ("Quantize", "Dequantize")
}
