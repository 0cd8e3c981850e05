"""Write vendors' quantizers as their makers define them, in plain arithmetic.

ONNX Runtime cannot run these ops, so the definition is the reference. Its rounding is then read like any other.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.frontend.normalize import OLDEST_OPSET
from requant.graph.builder import Builder, Input
from requant.graph.constants import declared_constant, read
from requant.graph.edit import Edit
from requant.graph.nodes import CONTRIB, attribute, name_of, nodes_of, operand, optional_operand, rank
from requant.graph.opset import opset_of, upgrade
from requant.graph.shapes import infer_shapes
from requant.grid import Array
from requant.support.errors import InputError

VENDORS = {
    **dict.fromkeys(("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"), "QONNX"),
    "mct_quantizers": "Sony MCT",
    **dict.fromkeys(("com.amd.quark", "com.vai.quantize"), "AMD Quark"),
}
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def define_vendor_ops(model: ir.Model) -> None:
    """An op with no definition here stays, as any custom op does."""
    if VENDORS.keys().isdisjoint(model.opset_imports) or not any(map(_definition, nodes_of(model))):
        return
    model.opset_imports.setdefault("", OLDEST_OPSET)
    if opset_of(model) < OLDEST_OPSET:
        upgrade(model, OLDEST_OPSET)
    model.ir_version = max(model.ir_version, 4)
    edit, vendors = Edit(model), set()
    for node in nodes_of(model):
        if (define := _definition(node)) is None:
            continue
        try:
            result = define(edit.at(node, hint=name_of(node.outputs[0])), node)
        except (AssertionError, IndexError, KeyError, TypeError, ValueError) as error:
            message = f"the {node.op_type} `{node.name}` lacks an input or attribute, or has one that it cannot take"
            raise InputError(message, "export the model again") from error
        if result is not None:
            vendors.add(VENDORS[node.domain])
            result.type, result.shape = node.outputs[0].type or result.type, node.outputs[0].shape
            edit.rebuild(node, result)
    model.meta["vendors"] = frozenset(vendors)
    for domain in VENDORS.keys() - {node.domain for node in nodes_of(model)}:
        model.opset_imports.pop(domain, None)


def vendors_of(model: ir.Model) -> list[str]:
    """Whose quantizers a loaded model has, or had in its file."""
    left = (VENDORS[node.domain] for node in nodes_of(model) if node.domain in VENDORS)
    return sorted({*model.meta.get("vendors", ()), *left})


def _definition(node: ir.Node) -> Callable[[Builder, ir.Node], ir.Value | None] | None:
    return _DEFINITIONS[VENDORS[node.domain]].get(node.op_type) if node.domain in VENDORS else None


def _constant(node: ir.Node, index: int) -> Array | None:
    return None if (tensor := declared_constant(operand(node, index))) is None else read(tensor)


def _parameter(node: ir.Node, index: int) -> Input:
    return operand(node, index) if (array := _constant(node, index)) is None else _real(array)


def _real(array: ArrayLike) -> Array:
    return np.asarray(array, np.float32)


def _rounded(at: Builder, x: ir.Value, mode: str) -> ir.Value:
    """The closing Round changes nothing, but shows that these are integers."""
    match mode.upper():
        case "ROUND" | "HALF_EVEN":
            whole = x
        case "FLOOR" | "CEIL":
            whole = at[mode.title()](x)
        case "UP" | "DOWN" | "HALF_UP" | "HALF_DOWN" as way:
            offset = {"HALF_UP": 0.5, "HALF_DOWN": -0.5}.get(way, 0.0)
            step = at.Ceil if way in ("UP", "HALF_DOWN") else at.Floor
            whole = at.Mul(at.Sign(x), step(at.Add(at.Abs(x), _real(offset))))
        case _:
            raise ValueError(mode)
    return at.Round(whole)


def _clamped(at: Builder, x: ir.Value, low: ArrayLike, high: ArrayLike) -> ir.Value:
    return at.Min(at.Max(x, _real(low)), _real(high))


def _signs(at: Builder, x: ir.Value) -> ir.Value:
    signs = at.Where(at.Less(x, _real(0), dtype=ir.DataType.BOOL), _real(-1), _real(1), dtype=ir.DataType.FLOAT)
    return _clamped(at, at.Round(signs), -1, 1)


def _code_range(bits: Array, signed: bool, narrow: bool) -> tuple[Array, Array]:
    return (narrow - 2.0 ** (bits - 1), 2.0 ** (bits - 1) - 1) if signed else (0 * bits, 2.0**bits - 1 - narrow)


def _quant(at: Builder, node: ir.Node) -> ir.Value | None:
    scale, zero, bits = _parameter(node, 1), _parameter(node, 2), _constant(node, 3)
    if bits is None:
        return None
    codes, signed = at.Add(at.Div(operand(node), scale), zero), attribute(node, "signed", 1)
    if signed and (bits == 1).all():
        codes = _signs(at, codes)
    else:
        limits = _code_range(bits, signed, attribute(node, "narrow", 1))
        codes = _clamped(at, _rounded(at, codes, attribute(node, "rounding_mode", "ROUND")), *limits)
    return at.Mul(at.Sub(codes, zero), scale)


def _bipolar_quant(at: Builder, node: ir.Node) -> ir.Value:
    return at.Mul(_signs(at, operand(node)), _parameter(node, 1))


def _trunc(at: Builder, node: ir.Node) -> ir.Value | None:
    """QONNX's Trunc. Its first version drops bits and keeps the scale. The second has an output scale, and clamps."""
    given = [array for index in range(1, len(node.inputs)) if (array := _constant(node, index)) is not None]
    if len(given) < len(node.inputs) - 1:
        return None
    scale, zero, bits, *rest = map(_real, given)
    codes, mode = at.Round(at.Add(at.Div(operand(node), scale), zero)), attribute(node, "rounding_mode", "FLOOR")
    if len(rest) == 1:
        return at.Mul(at.Sub(_rounded(at, at.Div(codes, _real(2.0 ** (bits - rest[0]))), mode), zero), scale)
    new_scale, new_bits = rest
    ratio = _real(2.0 ** np.rint(np.log2(new_scale / scale)))
    limits = _code_range(new_bits, attribute(node, "signed", 1), attribute(node, "narrow", 0))
    return at.Mul(at.Sub(_clamped(at, _rounded(at, at.Div(codes, ratio), mode), *limits), zero / ratio), new_scale)


def _float_quant(at: Builder, node: ir.Node) -> ir.Value | None:
    given = [array for index in range(2, 6) if (array := _constant(node, index)) is not None]
    if len(given) < 4 or not attribute(node, "saturation", 1) or any(array.size > 1 for array in given):
        return None
    exponent_bits, mantissa_bits, bias, largest = (float(array.item()) for array in given)
    x = at.Div(operand(node), scale := _parameter(node, 1))
    # The step doubles at each power of two, and comparing finds that with no error of a logarithm.
    first, last = int(1 - bias), int(2**exponent_bits - 1 - bias)
    magnitude, step = at.Abs(x), _real(2.0 ** (first - mantissa_bits))
    steps: Input = step
    for exponent in range(first + 1, min(last, int(np.log2(largest))) + 1):
        below = at.Less(magnitude, _real(2.0**exponent), dtype=ir.DataType.BOOL)
        steps = at.Where(below, steps, _real(2.0 ** (exponent - mantissa_bits)), dtype=ir.DataType.FLOAT)
    largest = min(largest, (2 - 2**-mantissa_bits) * 2.0**last)
    rounded = at.Mul(_rounded(at, at.Div(x, steps), attribute(node, "rounding_mode", "ROUND")), steps)
    return at.Mul(_clamped(at, rounded, -largest, largest), scale)


def _multi_threshold(at: Builder, node: ir.Node) -> ir.Value | None:
    """MultiThreshold counts the thresholds that a value reaches."""
    x, thresholds = operand(node), _constant(node, 1)
    if rank(x) is None:
        infer_shapes(at.edit.model)
    if thresholds is None or (count := rank(x)) is None:
        return None
    layout = attribute(node, "data_layout", "") or ("NWC" if count == 3 else "NC")
    after = max(count - 1 - max(layout.find("C"), 1), 0)
    table = _real(thresholds).reshape(len(thresholds), *[1] * after, -1)
    reached = at.Cast(at.GreaterOrEqual(at.Unsqueeze(x, [-1]), table, dtype=ir.DataType.BOOL), to=ir.DataType.FLOAT)
    codes = _clamped(at, at.Round(at.ReduceSum(reached, [-1], keepdims=0)), 0, thresholds.shape[1])
    scale, bias = attribute(node, "out_scale", 1.0), attribute(node, "out_bias", 0.0)
    if scale and (bias / scale).is_integer():
        return at.Mul(at.Add(codes, bias / scale), scale)
    return at.Add(at.Mul(codes, scale), bias)


def _mct_parameter(node: ir.Node, name: str, index: int) -> Array | None:
    """An attribute for activations, and for weights an input, laid out along their channels."""
    if node.op_type.startswith("Activation"):
        return _real(node.attributes[name].value)
    entries, weights = _constant(node, index), _constant(node, 0)
    if entries is None or not attribute(node, "per_channel"):
        return None if entries is None else _real(entries).reshape(())
    count = rank(operand(node)) if weights is None else weights.ndim
    return (
        None
        if count is None
        else _real(entries).reshape([-1] + [1] * (count - 1 - attribute(node, "channel_axis") % count))
    )


def _mct_symmetric(at: Builder, node: ir.Node) -> ir.Value | None:
    if (threshold := _mct_parameter(node, "threshold", 1)) is None:
        return None
    bits, signed = np.asarray(node.attributes["num_bits"].value), attribute(node, "signed", 1)
    scale = _real(threshold / 2.0 ** (bits - signed))
    return at.Mul(_clamped(at, at.Round(at.Div(operand(node), scale)), *_code_range(bits, signed, False)), scale)


def _mct_uniform(at: Builder, node: ir.Node) -> ir.Value | None:
    """The range is moved so that zero is one of its points."""
    low, high = _mct_parameter(node, "min_range", 1), _mct_parameter(node, "max_range", 2)
    if low is None or high is None:
        return None
    levels = 2 ** node.attributes["num_bits"].value - 1
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    scale = _real((high - low) / levels)
    zero = np.rint(-low / scale)
    codes = _clamped(at, at.Add(at.Round(at.Div(operand(node), scale)), _real(zero)), 0, levels)
    return at.Mul(at.Sub(codes, _real(zero)), scale)


def _mct_lookup(at: Builder, node: ir.Node) -> ir.Value | None:
    """Each weight takes the nearest entry of a table of integers."""
    weights, table, threshold = _constant(node, 0), _constant(node, 1), _mct_parameter(node, "threshold", 2)
    if weights is None or table is None or threshold is None:
        return None
    half, table = 2.0 ** (node.attributes["lut_values_bitwidth"].value - 1), table.ravel()
    counts = np.clip(weights / (threshold + attribute(node, "eps", 1e-8)) * half, -half, half - 1)
    codes = _real(table[np.abs(counts[..., None] - table).argmin(-1)])
    return at.Mul(_clamped(at, at.Round(codes), -half, half - 1), _real(threshold / half))


def _quark(at: Builder, node: ir.Node) -> ir.Value | None:
    """Q and DQ with more types. Those of 8 and 16 bits are ONNX Runtime's own."""
    x, scale, zero = operand(node), operand(node, 1), optional_operand(node, 2)
    quantizes, axis = "Dequantize" not in node.op_type, attribute(node, "axis", 1)
    scales, zeros = _constant(node, 1), None if zero is None else _constant(node, 2)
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
    if scales is None or zeros is None or (scales.size > 1 and rank(x) is None):
        return None
    shape = [] if scales.size == 1 else [-1] + [1] * ((rank(x) or 0) - 1 - axis % (rank(x) or 1))
    scales, zeros = (_real(part).reshape(shape) for part in (scales, zeros))
    if not quantizes:
        return at.Mul(at.Sub(at.Cast(x, to=ir.DataType.FLOAT), zeros), scales)
    if dtype in _HALVES:
        return at.Cast(at.Add(at.Div(x, scales), zeros), to=dtype)
    codes = at.Add(at.Cast(at.Round(at.Div(x, scales)), to=ir.DataType.DOUBLE), zeros.astype(np.float64))
    return at.Cast(at.Clip(codes, dtype.min, dtype.max), to=dtype)


_DEFINITIONS: dict[str, dict[str, Callable[[Builder, ir.Node], ir.Value | None]]] = {
    "QONNX": {
        "Quant": _quant,
        "IntQuant": _quant,
        "BipolarQuant": _bipolar_quant,
        "Trunc": _trunc,
        "FloatQuant": _float_quant,
        "MultiThreshold": _multi_threshold,
    },
    "Sony MCT": {
        **{
            f"{side}{kind}Quantizer": _mct_symmetric
            for side in ("Activation", "Weights")
            for kind in ("POT", "Symmetric")
        },
        **{f"{side}UniformQuantizer": _mct_uniform for side in ("Activation", "Weights")},
        **{f"WeightsLUT{kind}Quantizer": _mct_lookup for kind in ("POT", "Symmetric")},
    },
    "AMD Quark": {f"{era}{op}Linear": _quark for era in ("Extended", "Vitis") for op in ("Quantize", "Dequantize")},
}
