"""Quantized ops that are left as the model has them: those that measure their input, or keep their weights packed."""

from collections.abc import Iterator

import onnx_ir as ir

from requant.graph.nodes import name_of, nodes_of, op_of, operand, produced_by, static_shape
from requant.record import Finding
from requant.remedy import calibration

MEASURES = "DynamicQuantizeLinear"


def unrounded(value: ir.Value) -> ir.Value | None:
    """What a value was before it was rounded on its own range."""
    node = produced_by(value, "DequantizeLinear")
    quantize = None if node is None else produced_by(operand(node), MEASURES)
    return operand(quantize) if node and quantize and tuple(node.inputs) == tuple(quantize.outputs) else None


def has_run_time_scale(value: ir.Value) -> bool:
    """Whether it is made of uint8 codes, and of one scale and zero point that the graph computes."""
    node = produced_by(value, "DequantizeLinear")
    if (
        node is None
        or len(node.inputs) != 3
        or (operand(node).dtype, value.dtype) != (ir.DataType.UINT8, ir.DataType.FLOAT)
    ):
        return False
    return all(each is not None and static_shape(each) in ((), (1,)) for each in node.inputs[1:])


def is_dynamic(node: ir.Node) -> bool:
    return node.op_type.startswith("DynamicQuantize") or any(
        op_of(before) == MEASURES for before in node.predecessors()
    )


def dynamic_convolutions(model: ir.Model, command: str = "") -> Iterator[Finding]:
    for node in filter(is_dynamic, nodes_of(model, "ConvInteger")):
        message = f"ConvInteger `{node.name}` is quantized dynamically, which is often slower than float"
        note = "each inference measures its input, rounds it, and scales the int32 output in separate passes"
        finding = Finding("dynamic-conv", "warning", message, name_of(node), (note,))
        yield finding.with_remedy(calibration("makes it static"), command)
