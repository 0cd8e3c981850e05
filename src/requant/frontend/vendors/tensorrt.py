"""TensorRT's own Q and DQ, from before ONNX had their types. Its parser reads them as it does the standard ones."""

import onnx_ir as ir

from requant.frontend.vendors.arithmetic import Definition
from requant.graph.builder import Builder
from requant.graph.constants import declared_constant
from requant.graph.nodes import operand

TENSORRT_OPSET = 21
"""The first with float8 and int4."""
_CODES = {"FP8": ir.DataType.FLOAT8E4M3FN, "INT4": ir.DataType.INT4}


def _standard(at: Builder, node: ir.Node) -> ir.Value | None:
    x, scale, dtype = operand(node), operand(node, 1), _CODES[node.op_type.split("_")[1].removesuffix(_op(node))]
    layout = {name: value for name, value in node.attributes.items() if name in ("axis", "block_size")}
    if _op(node) == "QuantizeLinear":
        node.outputs[0].type = ir.TensorType(dtype)  # exporters declare a type that their opset has
        return at.QuantizeLinear(x, scale, output_dtype=dtype, dtype=dtype, **layout)
    if (x.dtype if (tensor := declared_constant(x)) is None else tensor.dtype) != dtype:
        return None
    result = at.DequantizeLinear(x, scale, **layout)
    result.type = scale.type
    return result


def _op(node: ir.Node) -> str:
    return "DequantizeLinear" if node.op_type.endswith("DequantizeLinear") else "QuantizeLinear"


TENSORRT: dict[str, Definition] = {
    f"TRT_{codes}{op}Linear": _standard for codes in _CODES for op in ("Quantize", "Dequantize")
}
