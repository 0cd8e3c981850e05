"""QONNX's ops, which Brevitas, FINN and hls4ml write."""

import numpy as np
import onnx_ir as ir

from requant.frontend.vendors.arithmetic import (
    Definition,
    clamped,
    code_range,
    constant_at,
    parameter_at,
    real,
    rounded,
    signs_of,
)
from requant.graph.builder import Builder, Input
from requant.graph.nodes import attribute, operand, rank, sizes_of
from requant.graph.shapes import infer_shapes


def _quant(at: Builder, node: ir.Node) -> ir.Value | None:
    scale, zero, bits = parameter_at(node, 1), parameter_at(node, 2), constant_at(node, 3)
    if bits is None:
        return None
    codes, signed = at.Add(at.Div(operand(node), scale), zero), attribute(node, "signed", 1)
    if signed and (bits == 1).all():
        codes = signs_of(at, codes)
    else:
        limits = code_range(bits, signed, attribute(node, "narrow", 0))
        codes = clamped(at, rounded(at, codes, attribute(node, "rounding_mode", "ROUND")), *limits)
    return at.Mul(at.Sub(codes, zero), scale)


def _bipolar_quant(at: Builder, node: ir.Node) -> ir.Value:
    return at.Mul(signs_of(at, operand(node)), parameter_at(node, 1))


def _trunc(at: Builder, node: ir.Node) -> ir.Value | None:
    """QONNX's Trunc. Its first version drops bits and keeps the scale. The second has an output scale, and clamps."""
    given = [array for index in range(1, len(node.inputs)) if (array := constant_at(node, index)) is not None]
    if len(given) < len(node.inputs) - 1:
        return None
    scale, zero, bits, *rest = map(real, given)
    codes, mode = at.Round(at.Add(at.Div(operand(node), scale), zero)), attribute(node, "rounding_mode", "FLOOR")
    if len(rest) == 1:
        return at.Mul(at.Sub(rounded(at, at.Div(codes, real(2.0 ** (bits - rest[0]))), mode), zero), scale)
    new_scale, new_bits = rest
    ratio = real(2.0 ** np.rint(np.log2(new_scale / scale)))
    limits = code_range(new_bits, attribute(node, "signed", 1), attribute(node, "narrow", 0))
    return at.Mul(at.Sub(clamped(at, rounded(at, at.Div(codes, ratio), mode), *limits), zero / ratio), new_scale)


def _float_quant(at: Builder, node: ir.Node) -> ir.Value | None:
    given = [array for index in range(2, 6) if (array := constant_at(node, index)) is not None]
    if len(given) < 4 or not attribute(node, "saturation", 1) or any(array.size > 1 for array in given):
        return None
    exponent_bits, mantissa_bits, bias, largest = (float(array.item()) for array in given)
    x = at.Div(operand(node), scale := parameter_at(node, 1))
    # The step doubles at each power of two, and comparing finds that with no error of a logarithm.
    first, last = int(1 - bias), int(2**exponent_bits - 1 - bias)
    magnitude, step = at.Abs(x), real(2.0 ** (first - mantissa_bits))
    steps: Input = step
    for exponent in range(first + 1, min(last, int(np.log2(largest))) + 1):
        below = at.Less(magnitude, real(2.0**exponent), dtype=ir.DataType.BOOL)
        steps = at.Where(below, steps, real(2.0 ** (exponent - mantissa_bits)), dtype=ir.DataType.FLOAT)
    largest = min(largest, (2 - 2**-mantissa_bits) * 2.0**last)
    nearest = at.Mul(rounded(at, at.Div(x, steps), attribute(node, "rounding_mode", "ROUND")), steps)
    return at.Mul(clamped(at, nearest, -largest, largest), scale)


def _multi_threshold(at: Builder, node: ir.Node) -> ir.Value | None:
    """MultiThreshold counts the thresholds that a value reaches."""
    x, thresholds = operand(node), constant_at(node, 1)
    if rank(x) is None:
        infer_shapes(at.edit.model)
    if thresholds is None or (count := rank(x)) is None:
        return None
    layout = attribute(node, "data_layout", "") or (_layout_of_three(x, len(thresholds)) if count == 3 else "NC")
    after = max(count - 1 - max(layout.find("C"), 1), 0)
    table = real(thresholds).reshape(len(thresholds), *[1] * after, -1)
    reached = at.Cast(at.GreaterOrEqual(at.Unsqueeze(x, [-1]), table, dtype=ir.DataType.BOOL), to=ir.DataType.FLOAT)
    codes = clamped(at, at.Round(at.ReduceSum(reached, [-1], keepdims=0)), 0, thresholds.shape[1])
    scale, bias = attribute(node, "out_scale", 1.0), attribute(node, "out_bias", 0.0)
    if scale and (bias / scale).is_integer():
        return at.Mul(at.Add(codes, bias / scale), scale)
    return at.Add(at.Mul(codes, scale), bias)


def _layout_of_three(x: ir.Value, channels: int) -> str:
    """Releases of QONNX differ in their default. The thresholds tell, unless both axes are as long as they."""
    _, first, last = sizes_of(x)
    return "NCW" if first == channels != last else "NWC"


def _channels_last(at: Builder, node: ir.Node) -> ir.Value | None:
    """A standard op between transposes. A Conv's weights have their channels last too."""
    op, inputs = node.op_type.removesuffix("NHWC"), list(node.inputs)
    if "kernel_shape" not in node.attributes and rank(operand(node)) is None:
        infer_shapes(at.edit.model)
    count = len(kernel) + 2 if (kernel := attribute(node, "kernel_shape")) else rank(operand(node))
    if count is None:
        return None
    for index in range(2 if op == "Conv" else 1):
        inputs[index] = _to_channels_first(at, operand(node, index), count)
    return _to_channels_last(at, at[op](*inputs, **node.attributes), count)


def _to_channels_first(at: Builder, x: ir.Value, count: int) -> ir.Value:
    return at.Transpose(x, perm=[0, count - 1, *range(1, count - 1)])


def _to_channels_last(at: Builder, x: ir.Value, count: int) -> ir.Value:
    return at.Transpose(x, perm=[0, *range(2, count), 1])


def _average_pool(at: Builder, node: ir.Node) -> ir.Value:
    """QuantAvgPool2d sums whole numbers, and drops the low bits that its output has no room for."""
    size, stride, bits, kept = (node.attributes[name].value for name in ("kernel", "stride", "ibits", "obits"))
    last = attribute(node, "data_layout") == "NHWC"
    x = _to_channels_first(at, operand(node), 4) if last else operand(node)
    sums = at.Round(at.Mul(at.AveragePool(x, kernel_shape=[size] * 2, strides=[stride] * 2), real(size**2)))
    shift = max(((2**bits - 1) * size**2).bit_length() - kept, 0)
    result = at.Floor(at.Mul(sums, real(2.0**-shift)))
    return _to_channels_last(at, result, 4) if last else result


def _xnor_product(at: Builder, node: ir.Node) -> ir.Value:
    """XnorPopcountMatMul counts the places at which two vectors of bits agree."""
    a, b = operand(node), operand(node, 1)
    return at.Add(at.MatMul(a, b), at.MatMul(at.Sub(real(1), a), at.Sub(real(1), b)))


QONNX: dict[str, Definition] = {
    "Quant": _quant,
    "IntQuant": _quant,
    "BipolarQuant": _bipolar_quant,
    "Trunc": _trunc,
    "FloatQuant": _float_quant,
    "MultiThreshold": _multi_threshold,
    "QuantAvgPool2d": _average_pool,
    "XnorPopcountMatMul": _xnor_product,
    "DebugMarker": lambda at, node: at.Identity(operand(node)),
    **dict.fromkeys(("Conv", "MaxPool", "MaxPoolNHWC", "BatchNormalization"), _channels_last),
}
