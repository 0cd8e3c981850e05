"""Run HardSwish on integers, as a gate that saturates at 0 and 1 and a product."""

from __future__ import annotations

import onnx_ir as ir

from requant.backends.onnxruntime.linear_maps import line_operands
from requant.backends.qoperator.codes import Coded, between_codes, coded, write_kernel
from requant.graph.lower import parameters
from requant.graph.nodes import CONTRIB, attribute, name_of, node_grid, nodes_of, operand, sole_reader
from requant.grid import Interval, grid_for_range
from requant.passes.job import Job


def gate_on_integers(job: Job) -> None:
    for node in nodes_of(job.model, "HardSwish", "HardSigmoid"):
        if node.op_type == "HardSwish":
            _multiply(job, node, node, operand(node), 1 / 6, 0.5)
            continue
        slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
        product = sole_reader(node.outputs[0], "Mul")
        if product is not None and slope > 0 and product.inputs[0] is not product.inputs[1]:
            other = next(value for value in product.inputs if value is not node.outputs[0])
            assert other is not None
            _multiply(job, node, product, other, slope, offset)


def _multiply(job: Job, gate: ir.Node, product: ir.Node, gated: ir.Value, slope: float, offset: float) -> None:
    source, other, quantize = coded(operand(gate)), coded(gated), between_codes(product, operand(gate), gated)
    if source is None or other is None or quantize is None or source.grid.step > 100:
        return
    result = node_grid(quantize)
    levels = grid_for_range(Interval(0.0, 1.0), result.storage)
    # The gate is exact where it is shut or open, which bounds a tensor that gates itself.
    largest = max(map(abs, other.grid.bounds))
    if other.codes is source.codes:
        largest = min(largest, max(abs(offset), abs(1 - offset)) / slope)
    # A rounded gate flips about a tenth of the codes, so it takes a measured gain to be worth it.
    if largest * levels.step > result.step or not job.choices.wants("integer-gate", product, usually=False):
        return
    if edit := job.editor.bounded("integer-gate", product):
        inputs = line_operands(edit, source, slope, offset, levels)
        opening = Coded(edit.add("QLinearAdd", inputs, before=product, like=source.codes, domain=CONTRIB), levels)
        inputs = [*other.operands(edit), *opening.operands(edit), *parameters(edit, result, name_of(product))]
        write_kernel(edit, product, quantize, "QLinearMul", inputs, domain=CONTRIB)
