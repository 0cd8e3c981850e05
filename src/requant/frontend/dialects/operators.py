"""Operator form: each op on codes becomes a float op between DequantizeLinear and QuantizeLinear."""

import math
from collections import Counter
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.frontend.codes import written_grid
from requant.frontend.dialects.reader import Reader, Unreadable, known, results, size_at
from requant.graph.builder import Builder, Input
from requant.graph.constants import array_of
from requant.graph.nodes import (
    CONTRIB,
    attribute,
    dims,
    operand,
    optional_operand,
    produced_by,
    producer_of,
    rank,
    sole_reader,
    static_shape,
)
from requant.grid import Array
from requant.ops import Kind, before_moves
from requant.ops.geometry import Window
from requant.ops.qoperators import SIGNATURES

_FLOAT = ir.DataType.FLOAT
_Parameter = ir.Value | Array | None


def dequantized(at: Builder, codes: ir.Value, scale: _Parameter, zero: _Parameter, axis: int = -1) -> ir.Value:
    """Vectors lie along `axis`. Arrays of more dimensions broadcast against the codes."""
    parts = [array_of(part) if isinstance(part, ir.Value) else part for part in (scale, zero)]
    dtype = scale.dtype if isinstance(scale, ir.Value) else _FLOAT
    if parts[0] is None or (parts[1] is None and zero is not None):
        if any(isinstance(part, ir.Value) and static_shape(part) not in ((), (1,)) for part in (scale, zero)):
            raise Unreadable("it has several scales or zero points, computed at run time")
        return at.DequantizeLinear(codes, scale, zero, like=codes, dtype=dtype)
    arrays = np.broadcast_arrays(*(part for part in parts if part is not None))
    shape = arrays[0].shape
    varying = [position - len(shape) for position, size in enumerate(shape) if size > 1]
    if len(varying) > 1:
        raise Unreadable("its scales differ along several axes")
    if not varying:
        return at.DequantizeLinear(codes, *(array.reshape(()) for array in arrays), like=codes, dtype=dtype)
    axis = (varying[0] if len(shape) > 1 else axis) % known(rank(codes), "the rank of its input is unknown")
    return at.DequantizeLinear(codes, *map(np.ravel, arrays), like=codes, dtype=dtype, axis=axis)


def _operands(at: Builder, node: ir.Node) -> list[ir.Value]:
    places = SIGNATURES[node.op_type].places(len(node.inputs))
    axes = [-2, 0 if node.op_type == "QLinearConv" or attribute(node, "transB") else -1]
    return [
        dequantized(at, operand(node, codes), operand(node, scale), optional_operand(node, zero), axes[min(index, 1)])
        for index, (codes, scale, zero) in enumerate(places)
    ]


def _rounded(at: Builder, node: ir.Node, real: ir.Value) -> dict[ir.Value, ir.Value]:
    """With no output scale, the op writes floats. With no zero point, it writes the type that it reads."""
    signature = SIGNATURES[node.op_type]
    if signature.output is None or (scale := optional_operand(node, signature.output)) is None:
        return results(node, real)
    zero: Input = (given := optional_operand(node, signature.output + 1))
    dtype = known((given or operand(node, signature.places(len(node.inputs))[0][0])).dtype, "its types are unknown")
    if given is None:
        zero = np.zeros((), dtype.numpy())
    if static_shape(scale) not in ((), (1,)):
        raise Unreadable("its output has several scales")
    return results(node, at.QuantizeLinear(real, scale, zero, dtype=dtype))


def _integer_bias(at: Builder, node: ir.Node) -> ir.Value | None:
    """An integer bias counts products of the two steps, and a Gemm's alpha applies to it too."""
    bias = optional_operand(node, SIGNATURES[node.op_type].bias or 0)
    if bias is None:
        return None
    scales = [known(array_of(node.inputs[index]), "it has a bias, and scales computed at run time") for index in (1, 4)]
    units = np.asarray(scales[0].ravel() * scales[1].ravel() * np.float32(attribute(node, "alpha", 1.0)))
    if units.size > 1 and (dims(bias) or [0])[-1] != units.size:
        counts = known(array_of(bias), "its bias is computed at run time")
        bias = at.edit.constant(counts + np.zeros(units.size, counts.dtype), f"{bias.name}_by_channel")
    return dequantized(at, bias, units, None)


def _in_layout(at: Builder, node: ir.Node, op: str, x: ir.Value, *others: ir.Value | None, **changes: Any) -> ir.Value:
    attributes: dict[str, Any] = {**node.attributes, "channels_last": None, **changes}
    if not attribute(node, "channels_last"):
        return at[op](x, *others, **attributes)
    count = known(rank(x), "the rank of its input is unknown")
    result = at[op](at.Transpose(x, perm=[0, count - 1, *range(1, count - 1)]), *others, **attributes)
    return at.Transpose(result, perm=[0, *range(2, count), 1])


def _layer(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    x, weight = _operands(at, node)
    op = "Gemm" if node.op_type == "QGemm" else "Conv"
    return _rounded(at, node, _in_layout(at, node, op, x, weight, _integer_bias(at, node)))


def _plain(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    op, sources = node.op_type.removeprefix("QLinear"), _operands(at, node)
    if op == "Where":
        return _rounded(at, node, at.Where(operand(node), *sources, dtype=_FLOAT))
    whole = op == "AveragePool" and attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return _rounded(at, node, _in_layout(at, node, op, *sources, **(_overhang_as_padding(node) if whole else {})))


def _overhang_as_padding(node: ir.Node) -> dict[str, Any]:
    """The kernel counts the cells that a last window has beyond the padding, and AveragePool does not."""
    window, fronts, backs = Window.of(node), [], []
    for axis, (reach, stride) in enumerate(zip(window.reaches, window.strides, strict=True)):
        size = size_at(operand(node), axis + (1 if attribute(node, "channels_last") else 2))
        front, back = window.padding(axis, size)
        overhang = -(size + front + back - reach) % stride
        starts_inside = back + overhang < reach
        fronts.append(front)
        backs.append(back + overhang * starts_inside)
    return {"ceil_mode": None, "auto_pad": None, "pads": fronts + backs}


def _softmax(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    (x,), old = _operands(at, node), attribute(node, "opset", 13) < 13
    axis = attribute(node, "axis", -1)
    if not old or axis in (-1, (rank(x) or 0) - 1):
        return _rounded(at, node, at.Softmax(x, axis=axis))
    return _rounded(at, node, at.Reshape(at.Softmax(at.Flatten(x, axis=axis), axis=1), at.Shape(x)))


def _mean(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    mean = at.reduce("ReduceMean", _operands(at, node)[0], list(attribute(node, "axes", ())))
    at.edit.set_attributes(producer_of(mean), keepdims=attribute(node, "keepdims", 1))
    return _rounded(at, node, mean)


def biased(at: Builder, product: ir.Value, bias: ir.Value | None) -> ir.Value:
    return product if bias is None else at.Add(product, bias)


def _product_in_floats(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    return results(node, biased(at, at.MatMul(*_operands(at, node)), optional_operand(node, 6)))


def _integer_product(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """ConvInteger and MatMulInteger hold no scales. Those are in the Muls that follow their Cast."""
    end, addend = node.outputs[0], None
    if (add := sole_reader(end, "Add")) is not None:
        end, addend = add.outputs[0], _other_input(add, end)
    cast = sole_reader(end, "Cast")
    if cast is None or attribute(cast, "to") != _FLOAT:
        raise Unreadable("its sums stay integers")
    convolves, measured = node.op_type == "ConvInteger", [_measured_scale(operand(node, index)) for index in (0, 1)]
    trailing = known(rank(operand(node, 1)), "the rank of its weights is unknown") - 2 if convolves else 0
    channels = (dims(operand(node, 1)) or [None])[0 if convolves else -1] if rank(operand(node, 1)) != 1 else 1
    units, found, end = _scaling(cast.outputs[0], measured, [channels, *[1] * trailing])
    scales: list[_Parameter] = [scale if scale in found else None for scale in measured]
    if scales[0] is None:
        # Any split of the factor is right. With the step that the input was rounded to, it lies on a pair.
        grid = written_grid(operand(node))
        step = grid.step if grid is not None and grid.per_tensor and grid.stable else 1.0
        scales[0] = np.asarray(step, np.float32)
    rest = np.asarray(units / (1.0 if isinstance(scales[0], ir.Value) else scales[0]), np.float32)
    if scales[1] is None:
        scales[1], rest = _as_rounded(operand(node, 1), rest.ravel()), np.ones((), np.float32)
    x = dequantized(at, operand(node), scales[0], optional_operand(node, 2), -2)
    weight = dequantized(at, operand(node, 1), scales[1], optional_operand(node, 3), 0 if convolves else -1)
    bias = None
    if addend is not None:
        counts = array_of(addend)
        terms = _bias_before_rounding(addend, units, found) if counts is None else None if found else counts
        if terms is None or channels is None or not _by_channel(terms, [channels, *[1] * trailing]):
            raise Unreadable("what is added to its sums is no bias")
        terms = terms.ravel() if counts is not None else (terms.ravel() / rest.ravel()).astype(np.float32)
        bias = at.edit.constant(np.array(np.broadcast_to(terms, channels)), f"{node.name}_bias")
        bias = bias if counts is None else dequantized(at, bias, units.astype(np.float32).ravel(), None)
    real = at.Conv(x, weight, bias, **node.attributes) if convolves else biased(at, at.MatMul(x, weight), bias)
    return {end: real if (rest == 1).all() else at.Mul(real, rest)}


def _bias_before_rounding(addend: ir.Value, units: Array, measured: list[ir.Value]) -> Array | None:
    """A dynamic quantizer may divide the float bias by the sums' step at run time, and round it to whole counts."""
    value, shape = addend, static_shape(addend)
    while (node := produced_by(value, "Reshape", "Unsqueeze", "Cast", "Floor", "Round")) is not None:
        value = operand(node)
    if (quotient := produced_by(value, "Div")) is None or (bias := array_of(operand(quotient))) is None:
        return None
    arrays, scales = _factors(operand(quotient, 1))
    same_step = Counter(scales) == Counter(measured) and np.allclose(np.ravel(math.prod(arrays)), units.ravel(), atol=0)
    return bias.reshape(shape) if same_step and shape is not None and math.prod(shape) == bias.size else None


def _factors(value: ir.Value) -> tuple[list[Array], list[ir.Value]]:
    """The constant factors of a product, and the others."""
    factors = [value]
    for factor in factors:
        if (inner := produced_by(factor, "Mul")) is not None:
            factors += map(operand, [inner] * 2, (0, 1))
    leaves = {factor: array_of(factor) for factor in factors}
    plain = [factor for factor in factors if produced_by(factor, "Mul") is None]
    return [array for x in plain if (array := leaves[x]) is not None], [x for x in plain if leaves[x] is None]


def _as_rounded(codes: ir.Value, scales: Array) -> Array:
    """The step that the codes were rounded to, where the quotient differs from it only by float error."""
    grid = written_grid(codes)
    return grid.scale if grid is not None and grid.per_tensor and np.allclose(scales, grid.scale, 3e-7, 0) else scales


def _other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, int(node.inputs[0] is value))


def _measured_scale(codes: ir.Value) -> ir.Value | None:
    node = produced_by(before_moves(codes, (Kind.MOVE,)), "DynamicQuantizeLinear")
    return None if node is None else node.outputs[1]


def _by_channel(array: Array, layout: list[int | None]) -> bool:
    """Whether it is one number, or one for each output channel."""
    if array.ndim > len(layout) + 1:
        return False
    return array.size == 1 or (array.size == layout[0] and list(array.shape[-len(layout) :]) == layout)


def _scaling(
    value: ir.Value, measured: list[ir.Value | None], layout: list[int | None]
) -> tuple[Array, list[ir.Value], ir.Value]:
    """Of the Muls after a value: the constant factor, the measured scales among the others, and their result."""
    units, found = np.ones(()), list[ir.Value]()
    while (product := sole_reader(value, "Mul")) is not None and product.inputs[0] is not product.inputs[1]:
        arrays, others = _factors(_other_input(product, value))
        scales = [*found, *others]
        if any(scales.count(scale) != measured.count(scale) for scale in scales):
            break
        if not all(_by_channel(array, layout) and (array > 0).all() and np.isfinite(array).all() for array in arrays):
            break
        units, found, value = np.asarray(units * math.prod(arrays)), scales, product.outputs[0]
    return units, found, value


_PLAIN = ("Add", "Mul", "Concat", "Where", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
OPERATORS: dict[str, Reader] = {
    **dict.fromkeys(("QLinearConv", f"{CONTRIB}.QLinearConv", f"{CONTRIB}.QGemm"), _layer),
    **dict.fromkeys(("QLinearMatMul", *(f"{CONTRIB}.QLinear{op}" for op in _PLAIN)), _plain),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), _integer_product),
    f"{CONTRIB}.QLinearSoftmax": _softmax,
    f"{CONTRIB}.QLinearReduceMean": _mean,
    f"{CONTRIB}.MatMulIntegerToFloat": _product_in_floats,
}
