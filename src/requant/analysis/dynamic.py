"""Quantized ops that are left as the model has them: those that measure their input, or keep their weights packed."""

from collections.abc import Iterator

import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.interface import fed_inputs
from requant.graph.nodes import dims, name_of, nodes_of, op_of, operand, produced_by
from requant.record import Finding
from requant.remedy import calibration

MEASURES = "DynamicQuantizeLinear"


def unrounded(value: ir.Value) -> ir.Value | None:
    """What a value was before it was rounded on its own range."""
    node = produced_by(value, "DequantizeLinear")
    quantize = None if node is None else produced_by(operand(node), MEASURES)
    return operand(quantize) if node and quantize and tuple(node.inputs) == tuple(quantize.outputs) else None


def is_dynamic(node: ir.Node) -> bool:
    return node.op_type.startswith("DynamicQuantize") or any(
        op_of(before) == MEASURES for before in node.predecessors()
    )


def batch_dependence(model: ir.Model) -> Iterator[Finding]:
    """One finding, if the model takes a batch and measures one range over all its rows."""
    batches = [sizes[0] for value in fed_inputs(model) if len(sizes := dims(value) or []) > 1]
    if batches[:1] in ([], [1]):
        return
    measuring = (x for x in nodes_of(model) if x.op_type.startswith("DynamicQuantize"))
    if nodes := [node for node in measuring if not is_constant(operand(node))]:
        more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        message = "dynamic quantization makes each row's result depend on the other rows of its batch"
        note = (
            f"{nodes[0].op_type} `{nodes[0].name}`{more}: one range is measured over the whole batch, padding included"
        )
        remedy = "where a result must not vary with its batch, run one row at a time"
        yield Finding("batch-dependent", "note", message, name_of(nodes[0]), (note,), remedy)


def dynamic_convolutions(model: ir.Model, command: str = "") -> Iterator[Finding]:
    for node in filter(is_dynamic, nodes_of(model, "ConvInteger")):
        message = f"ConvInteger `{node.name}` is quantized dynamically, which is often slower than float"
        note = "each inference measures its input, rounds it, and scales the int32 output in separate passes"
        finding = Finding("dynamic-conv", "warning", message, name_of(node), (note,))
        yield finding.with_remedy(calibration("makes it static"), command)
