"""Reductions and pools of codes, in standard ops."""

import math

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import Coded, has_kernels, source_of, write_kernel
from requant.backends.onnxruntime.integer.fixed_point import FixedPoint, code_span, widened
from requant.graph.edit import Edit
from requant.graph.editor import Editor
from requant.graph.lifted import node_grid
from requant.graph.nodes import attribute, dims, name_of, op_of, operand
from requant.grid import INT8, Grid
from requant.ops.depthwise import averaging_weights
from requant.ops.geometry import Window, as_conv_attributes, reduced_axes


def write_reduction(editor: Editor, node: ir.Node, quantize: ir.Node) -> None:
    axes, sizes = reduced_axes(node), dims(operand(node))
    if not axes or sizes is None or not (count := math.prod(sizes[axis] or 0 for axis in axes)):
        return
    source = source_of(node.inputs[0])
    unit = source.grid.step / (1 if op_of(node) == "ReduceSum" else count)
    offset = -unit * count * int(source.grid.zero_point)
    scaling = FixedPoint.onto(node_grid(quantize), [unit], [count * code_span(source.grid)], offset)
    if scaling is not None and (edit := editor.bounded("fixed-point", node)):
        at, keeps = edit.at(quantize), attribute(node, "keepdims", 1)
        scaling.write(
            edit, node, quantize, [at.ReduceSum(widened(at, source.codes, scaling.dtype), axes, keepdims=keeps)]
        )


def write_pool(editor: Editor, node: ir.Node, quantize: ir.Node) -> None:
    """A depthwise convolution with ones sums each window. The padding decides what each sum is divided by."""
    source, grid, window = source_of(node.inputs[0]), node_grid(quantize), Window.of(node)
    before, after = dims(operand(node)), dims(node.outputs[0]) or [None] * 3
    if not before or not before[1] or not has_kernels(source.grid):
        return
    if window.even and source.grid.storage == grid.storage:
        if edit := editor.bounded("integer-kernel", node, "QLinearConv"):
            write_even_pool(edit, node, quantize, before[1])
        return
    counts, fronts, backs = np.ones(()), [], []
    for axis, (size, outputs) in enumerate(zip(before[2:], after[2:], strict=False)):
        if not size or not outputs:
            return
        counts = np.multiply.outer(counts, window.divisors(axis, size, outputs))
        fronts.append(window.padding(axis, size)[0])
        backs.append(max((outputs - 1) * window.strides[axis] + window.reaches[axis] - size - fronts[-1], 0))
    largest = math.prod(window.kernel) * code_span(source.grid)
    scaling = FixedPoint.onto(grid, [source.grid.step / counts], [largest]) if counts.all() else None
    if scaling is not None and (edit := editor.bounded("fixed-point", node)):
        flags = as_conv_attributes(node) | {"auto_pad": None, "pads": fronts + backs, "group": before[1]}
        ones, _ = averaging_weights(before[1], window)
        sums = edit.at(quantize).ConvInteger(source.codes, ones, source.zero_point, dtype=ir.DataType.INT32, **flags)
        scaling.write(edit, node, quantize, [sums])


def write_even_pool(edit: Edit, node: ir.Node, quantize: ir.Node, channels: int) -> None:
    ones, scale = averaging_weights(channels, Window.of(node))
    sources = [source_of(node.inputs[0]), Coded(edit.constant(ones, f"{name_of(node)}_ones"), Grid.of(INT8, scale))]
    write_kernel(edit, node, quantize, "QLinearConv", sources, group=channels, **as_conv_attributes(node))
