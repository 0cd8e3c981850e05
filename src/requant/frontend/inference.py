"""Type and shape inference for QuantizeLinear and DequantizeLinear nodes."""

from dataclasses import replace

import onnx_ir as ir

from requant.frontend.lift import RAW_OPS
from requant.graph.constants import tensor_of
from requant.graph.nodes import FLOATS, attribute, bodies, nodes_of, op_of, operand, optional_operand
from requant.graph.opset import DIVIDES_AS_SCALE_FROM, opset_of
from requant.qdq_ops.signature import Call, Operand
from requant.support.errors import InputError

_BLOCKS_FROM = 21
_TYPE_NUMBERS = frozenset(ir.DataType)


def infer_operators(model: ir.Model) -> None:
    """Check every Q and DQ node, and give its output a type and a shape. It follows general shape inference.

    Only a node that cannot run is refused. So shapes are not held against a node in a branch, which may never be
    taken, nor when they rest on what the file claims about an op that inference does not know.
    """
    claimed: set[ir.Value | None] = set()
    for node in nodes_of(model):
        ours = op_of(node) in RAW_OPS
        if ours:
            call = call_of(node, opset_of(model))
            call.check_types()
            if node.graph is model.graph and claimed.isdisjoint(node.inputs[1:]):
                (replace(call, x=Operand(call.x.dtype, None)) if node.inputs[0] in claimed else call).check_shapes()
            if call.block_size and not node.domain and opset_of(model) >= _BLOCKS_FROM:
                node.attributes["block_size"] = ir.AttrInt64("block_size", call.block_size)  # it may be only implied
            _describe_output(node, call)
        if (node.domain and not ours) or bodies(node) or not claimed.isdisjoint(node.inputs):
            claimed.update(node.outputs)


def call_of(node: ir.Node, opset: int) -> Call:
    place = f"{node.op_type} `{node.name}`"
    x, scale, zero = (optional_operand(node, index) for index in range(3))
    if x is None or scale is None or len(node.inputs) > 3 or len(node.outputs) != 1:
        given = f"{sum(value is not None for value in node.inputs)} inputs and {len(node.outputs)} outputs"
        raise InputError(f"{place} has {given}, but takes x, a scale and perhaps a zero point, and gives one output")
    axis, block_size, *types = (
        _integer(node, place, name, default)
        for name, default in (("axis", 1), ("block_size", 0), ("output_dtype", 0), ("precision", 0))
    )
    for number in set(types) - _TYPE_NUMBERS:
        raise InputError(f"{place} asks for the type number {number}, which is no ONNX type")
    output_dtype, precision = (ir.DataType(number) if number else None for number in types)
    operands = (_operand(x), _operand(scale), None if zero is None else _operand(zero))
    quantizes = node.op_type == "QuantizeLinear"
    if quantizes and opset >= DIVIDES_AS_SCALE_FROM and not node.domain and operands[1].dtype in FLOATS:
        precision = precision or operands[1].dtype
    block_size = block_size or _implied_block_size(operands[0], operands[1], axis)
    return Call(place, quantizes, *operands, axis, block_size, output_dtype, precision)


def _implied_block_size(x: Operand, scale: Operand, axis: int) -> int:
    """MIGraphX's models leave block_size out, where whole blocks make it plain from the shapes."""
    if x.shape is None or scale.shape is None or not 1 < len(x.shape) == len(scale.shape) > max(axis, -axis - 1):
        return 0
    length, count = x.shape[axis], scale.shape[axis]
    whole = isinstance(length, int) and isinstance(count, int) and 0 < count < length and length % count == 0
    return int(length or 0) // int(count or 1) if whole else 0


def _integer(node: ir.Node, place: str, name: str, default: int) -> int:
    value = attribute(node, name, default)
    if not isinstance(value, int):
        raise InputError(f"{place}: {name} is {value!r}, but must be an integer")
    return value


def _operand(value: ir.Value) -> Operand:
    known = tensor if (tensor := tensor_of(value)) is not None else value
    sizes = None if (shape := known.shape) is None else tuple(s if isinstance(s, int) else s.value for s in shape)
    return Operand(known.dtype or None, sizes)


def _describe_output(node: ir.Node, call: Call) -> None:
    source, output = operand(node), node.outputs[0]
    if (dtype := call.output_type()) is not None:
        output.type = ir.TensorType(dtype)
    if source.shape is not None:
        output.shape = source.shape.copy()
