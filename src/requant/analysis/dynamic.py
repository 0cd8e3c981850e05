"""Quantized ops that are left as the model has them: those that measure their input, or keep their weights packed."""

from collections.abc import Iterator

import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.interface import fed_inputs
from requant.graph.nodes import (
    CONTRIB,
    attribute,
    dims,
    name_of,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    produced_by,
    static_shape,
)
from requant.record import Finding
from requant.remedy import calibration

MEASURES = "DynamicQuantizeLinear"
PACKED_PRODUCT = f"{CONTRIB}.MatMulNBits"
_INT8_PRODUCTS = 4
"""The `accuracy_level` at which MatMulNBits rounds its input."""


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


def multiplies_blocks(node: ir.Node) -> bool:
    """Whether a MatMulNBits has 4-bit blocks in their usual form, and rounds its input."""
    if op_of(node) != PACKED_PRODUCT:
        return False
    size, zeros = attribute(node, "block_size"), optional_operand(node, 3)
    constants = [value for value in node.inputs[1:] if value is not None]
    return (
        (attribute(node, "bits", 4), attribute(node, "accuracy_level", 0)) == (4, _INT8_PRODUCTS)
        and size % 32 == attribute(node, "K") % size == 0 < attribute(node, "K")
        and operand(node, 2).dtype == ir.DataType.FLOAT
        and (zeros is None or zeros.dtype == ir.DataType.UINT8)
        and optional_operand(node, 4) is None
        and all(value.const_value is not None and not value.is_graph_input() for value in constants)
    )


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
