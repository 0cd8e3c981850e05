"""Map codes to codes with QLinearAdd, which is vectorized where ONNX Runtime's table lookups are not."""

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import (
    Coded,
    between_codes,
    coded,
    may_end_empty,
    put_kernel,
    qoperator,
    ties_agree,
    write_kernel,
)
from requant.backends.onnxruntime.versions import first_with, serves
from requant.graph.edit import Edit
from requant.graph.lifted import node_grid
from requant.graph.nodes import attribute, count_along, name_of, nodes_of, operand, sole_reader
from requant.grid import Grid, Interval, grid_for_range
from requant.ops import affine_of
from requant.passes.job import Job

_LARGEST_CODE = 1e6
"""The kernel converts to int32 before it saturates."""


def map_codes_linearly(job: Job) -> None:
    for node in nodes_of(job.model, "Concat", "LeakyRelu", "Add", "Sub", "Mul", "Div", "Neg"):
        if any(value is not None and may_end_empty(value) for value in node.inputs):
            continue
        if node.op_type == "Concat":
            _join(job, node)
        elif node.op_type == "LeakyRelu":
            _leak(job, node)
        elif (affine := affine_of(node)) is not None and affine.axis is None:
            _scale(job, node, operand(node, affine.source), float(affine.factor), float(affine.offset))
        elif node.op_type == "Sub":
            _subtract(job, node)


def _fits(source: Grid, factor: float, offset: float, result: Grid) -> bool:
    slope = abs(factor) * source.step / result.step
    return (
        abs(factor) * source.step > 1e-20
        and slope * 256 < _LARGEST_CODE / 256
        and abs(offset) < _LARGEST_CODE * result.step
    )


def line_operands(edit: Edit, source: Coded, factor: float, offset: float, result: Grid) -> list[Coded]:
    """The operands of a QLinearAdd that computes factor * x + offset."""
    addend = edit.constant(np.asarray(int(offset != 0), result.storage.dtype), f"{name_of(source.codes)}_offset")
    scaled = Coded(source.codes, source.grid.but(scale=source.grid.step * factor))
    return [scaled, Coded(addend, Grid.of(result.storage, offset or result.step))]


def _mapped(edit: Edit, source: Coded, factor: float, result: Grid, before: ir.Node) -> ir.Value:
    if factor == 1 and source.grid == result.full:
        return source.codes
    inputs = line_operands(edit, source, factor, 0.0, result)
    return qoperator(edit.at(before), "QLinearAdd", inputs, result, like=source.codes)


def _scale(job: Job, node: ir.Node, value: ir.Value, factor: float, offset: float) -> None:
    source, quantize = coded(value), between_codes(node, value)
    if source is None or quantize is None or not _fits(source.grid, factor, offset, node_grid(quantize)):
        return
    if ties_agree(source.grid, factor, node_grid(quantize)) and (edit := job.editor.bounded("integer-kernel", node)):
        inputs = line_operands(edit, source, factor, offset, node_grid(quantize))
        write_kernel(edit, node, quantize, "QLinearAdd", inputs)


def _subtract(job: Job, node: ir.Node) -> None:
    left, right = map(coded, node.inputs)
    quantize = between_codes(node, operand(node, 0), operand(node, 1))
    if left is None or right is None or quantize is None:
        return
    grid = node_grid(quantize)
    if all(_fits(side.grid, 1, 0, grid) for side in (left, right)) and (
        edit := job.editor.bounded("integer-kernel", node)
    ):
        negated = Coded(right.codes, right.grid.but(scale=-right.grid.scale))
        write_kernel(edit, node, quantize, "QLinearAdd", [left, negated])


def _leak(job: Job, node: ir.Node) -> None:
    """With a slope under 1, LeakyRelu is the larger of two straight lines."""
    source, quantize, slope = coded(node.inputs[0]), between_codes(node, operand(node)), attribute(node, "alpha", 0.01)
    if (
        source is None
        or quantize is None
        or not 0 < slope < 1
        or not _fits(source.grid, 1, 0, grid := node_grid(quantize))
    ):
        return
    faithful = all(ties_agree(source.grid, line, grid) for line in (1, slope))
    faithful = faithful and serves(job.target, first_with("Max", grid.storage.name))
    large = count_along(operand(node), slice(None)) >= job.support.costs.values_for_three_kernels
    if (
        faithful
        and job.choices.wants("leak-as-maximum", node, usually=large)
        and (edit := job.editor.bounded("integer-kernel", node))
    ):
        lines = [_mapped(edit, source, line, grid, node) for line in (1, slope)]
        put_kernel(edit, node, quantize, edit.at(quantize).Max(*lines))


def _join(job: Job, node: ir.Node) -> None:
    quantize = between_codes(node, *(operand(node, index) for index in range(len(node.inputs))))
    sources = [source for source in map(coded, node.inputs) if source is not None]
    if quantize is None or not all(_fits(source.grid, 1, 0, node_grid(quantize)) for source in sources):
        return
    faithful = all(ties_agree(source.grid, 1, node_grid(quantize)) for source in sources)
    if (
        faithful
        and job.choices.wants("requantize-then-join", node)
        and (edit := job.editor.bounded("integer-kernel", node))
    ):
        parts = [_mapped(edit, source, 1, node_grid(quantize), node) for source in sources]
        put_kernel(edit, node, quantize, edit.at(quantize).Concat(*parts, **node.attributes))


def gate_on_integers(job: Job) -> None:
    """Run HardSwish as a gate that saturates at 0 and 1, and a product."""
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
    if source is None or other is None or quantize is None or source.grid.step > 100 or may_end_empty(gated):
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
        opening = qoperator(edit.at(product), "QLinearAdd", inputs, levels, like=source.codes)
        write_kernel(edit, product, quantize, "QLinearMul", [other, Coded(opening, levels)])
