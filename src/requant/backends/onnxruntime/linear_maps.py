"""Map codes to codes with QLinearAdd, which is vectorized where ONNX Runtime's table lookups are not."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant.backends.qoperator.codes import Coded, between_codes, coded, ties_agree, write_kernel
from requant.graph.editor import Edit
from requant.graph.lower import parameters
from requant.graph.nodes import CONTRIB, attribute, name_of, node_grid, nodes_of, operand
from requant.grid import Grid
from requant.ops import affine_of
from requant.passes.job import Job

_LARGEST_CODE = 1e6
"""The kernel converts to int32 before it saturates."""


def map_codes_linearly(job: Job) -> None:
    for node in nodes_of(job.model, "Concat", "LeakyRelu", "Add", "Sub", "Mul", "Div", "Neg"):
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


def line_operands(edit: Edit, source: Coded, factor: float, offset: float, result: Grid) -> list[ir.Value]:
    """The inputs of a QLinearAdd that computes factor * x + offset."""
    hint, storage = name_of(source.codes), result.storage
    scaled = Coded(source.codes, source.grid.but(scale=source.grid.step * factor))
    addend = edit.constant(np.asarray(int(offset != 0), storage.dtype), f"{hint}_offset")
    constant = Coded(addend, Grid.of(storage, offset or result.step))
    return [*scaled.operands(edit), *constant.operands(edit), *parameters(edit, result, hint)]


def _mapped(edit: Edit, source: Coded, factor: float, result: Grid, before: ir.Node) -> ir.Value:
    if factor == 1 and source.grid == result.full:
        return source.codes
    inputs = line_operands(edit, source, factor, 0.0, result)
    return edit.add("QLinearAdd", inputs, before=before, like=source.codes, domain=CONTRIB)


def _scale(job: Job, node: ir.Node, value: ir.Value, factor: float, offset: float) -> None:
    source, quantize = coded(value), between_codes(node, value)
    if source is None or quantize is None or not _fits(source.grid, factor, offset, node_grid(quantize)):
        return
    if ties_agree(source.grid, factor, node_grid(quantize)) and (edit := job.editor.bounded("integer-kernel", node)):
        inputs = line_operands(edit, source, factor, offset, node_grid(quantize))
        write_kernel(edit, node, quantize, "QLinearAdd", inputs, domain=CONTRIB)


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
        inputs = [*left.operands(edit), *negated.operands(edit), *parameters(edit, grid, name_of(node.outputs[0]))]
        write_kernel(edit, node, quantize, "QLinearAdd", inputs, domain=CONTRIB)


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
    if faithful and job.choices.wants("leak-as-maximum", node) and (edit := job.editor.bounded("integer-kernel", node)):
        write_kernel(edit, node, quantize, "Max", [_mapped(edit, source, line, grid, node) for line in (1, slope)])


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
        write_kernel(edit, node, quantize, "Concat", parts, node.attributes)
