"""Give integer ops uint8 weights. With int8 ones, the kernels of older x86 and Arm cores overflow 16 bits."""

import functools
from collections.abc import Iterator

import numpy as np
import onnx.parser
import onnx_ir as ir

from requant.graph.constants import computed, declared_constant, read, shape_of
from requant.graph.edit import Edit
from requant.graph.nodes import name_of, operand, optional_operand
from requant.grid import Array
from requant.installed import import_onnxruntime
from requant.ops.qoperators import SIGNATURES, WEIGHT_AT

_WEIGHTS: dict[str, tuple[tuple[int, ...], ...]] = {
    **{op: (SIGNATURES[op].operands[1][::2],) for op in WEIGHT_AT},
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "DynamicQuantizeMatMul"), ((1, 3),)),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}
"""The input indices of each weight and its zero point."""
_SAFE = 64
"""Two products of such a weight and a uint8 fit 16 bits."""


@functools.cache
def kernels_overflow() -> bool:
    """On this machine. The kernel is asked: CPU flags are not readable everywhere, and do not say what it uses."""
    onnxruntime = import_onnxruntime()
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 13]>
        probe (uint8[8, 8] x, int8[8, 8] w) => (int32[8, 8] y) { y = MatMulInteger(x, w) }""")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    x, w = np.tile(np.array([[255], [0]], np.uint8), (4, 8)), np.full((8, 8), -128, np.int8)
    return bool((session.run(None, {"x": x, "w": w})[0] != x.astype(int) @ w).any())


def may_saturate(node: ir.Node) -> bool:
    signed = node.op_type in _WEIGHTS and operand(node).dtype == ir.DataType.INT8
    return not signed and any(codes.max(initial=0) > _SAFE or codes.min(initial=0) < -_SAFE for codes in _signed(node))


def may_wrap_on_arm(node: ir.Node) -> bool:
    signed = node.op_type in _WEIGHTS and operand(node).dtype == ir.DataType.INT8
    return not signed and any(np.count_nonzero(codes == -128) > 1 for codes in _signed(node))


def _signed(node: ir.Node) -> Iterator[Array]:
    """Its weights and their zero points, if all are int8 constants."""
    places = _WEIGHTS.get(node.op_type, ())
    given = [value for pair in places for index in pair if (value := optional_operand(node, index)) is not None]
    tensors = [tensor for value in given if (tensor := declared_constant(value)) and tensor.dtype == ir.DataType.INT8]
    return map(read, tensors if len(tensors) == len(given) else ())


def unsign_weights(edit: Edit, node: ir.Node) -> None:
    """Every product stays what it was."""
    for index in (index for pair in _WEIGHTS[node.op_type] for index in pair):
        value = optional_operand(node, index)
        tensor = (value and declared_constant(value)) or ir.Tensor(np.zeros((), np.int8))
        shifted = computed(lambda t=tensor: read(t).view(np.uint8) ^ 128, np.uint8, shape_of(tensor))  # type: ignore[misc]
        edit.set_input(node, index, edit.constant(shifted, f"{name_of(value or node)}_uint8"))
