"""ONNX Runtime's ops that measure and round their input themselves."""

import numpy as np
import onnx_ir as ir

from requant.frontend.dialects.operators import biased, dequantized
from requant.frontend.dialects.reader import Reader, inputs, known, results
from requant.graph.builder import Builder
from requant.graph.constants import array_of
from requant.graph.nodes import CONTRIB, name_of, operand


def _matmul(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    x, (*_, scale, zero, bias) = operand(node), inputs(node, 5)
    codes, step, origin = at.outputs("DynamicQuantizeLinear", [x], [x] * 3, ir.DataType.UINT8, {})
    step.type, step.shape, origin.shape = x.type, ir.Shape([]), ir.Shape([])
    product = at.MatMul(dequantized(at, codes, step, origin), dequantized(at, operand(node, 1), scale, zero))
    return results(node, biased(at, product, bias))


def _lstm(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """The kernel rounds its input and each step's state, and LSTM does not."""
    given = inputs(node, 12)
    weights = [_gate_weights(at, node, index, 6 + 2 * index) for index in (1, 2)]
    outputs = at.outputs("LSTM", [given[0], *weights, *given[3:8]], node.outputs, ir.DataType.FLOAT, node.attributes)
    return results(node, *outputs)


def _gate_weights(at: Builder, node: ir.Node, index: int, scale_at: int) -> ir.Value:
    """Scales differ by direction and perhaps by row, so the directions are stored as one matrix."""
    reason = "its weights are computed at run time"
    codes, scale, zero = (known(array_of(node.inputs[each]), reason) for each in (index, scale_at, scale_at + 1))
    directions, depth, rows = codes.shape
    matrix = at.edit.constant(codes.transpose(0, 2, 1).reshape(-1, depth), f"{name_of(operand(node, index))}_rows")
    scale, zero = (np.broadcast_to(part.reshape(directions, -1), (directions, rows)).ravel() for part in (scale, zero))
    return at.Reshape(dequantized(at, matrix, scale, zero, 0), [directions, rows, depth])


DYNAMIC: dict[str, Reader] = {f"{CONTRIB}.DynamicQuantizeMatMul": _matmul, f"{CONTRIB}.DynamicQuantizeLSTM": _lstm}
