"""Constants in float8 or float4, which are floats with few values."""

import onnx_ir as ir

from requant.graph.constants import array_of, tensor_of
from requant.graph.nodes import attribute, name_of
from requant.passes.decompose.expansion import Expansion, Recipe, Results
from requant.qdq_ops.arrays import dequantize, quantize


def float_codes(node: ir.Node) -> Recipe | None:
    """The result of a Q or DQ of constants that lifting has left, as it has no integer grid."""

    def spell(at: Expansion) -> Results:
        arrays, convert = map(array_of, node.inputs), quantize if node.op_type == "QuantizeLinear" else dequantize
        result = convert(*arrays, **{name: attribute(node, name) for name in node.attributes})  # type: ignore[arg-type]
        return [at.edit.constant(result, name_of(node))]

    return spell if all(value is None or tensor_of(value) is not None for value in node.inputs) else None
