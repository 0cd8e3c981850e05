"""Reductions and pools of codes, in standard ops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.analysis.integer_paths import reduced_axes
from requant.backends.qoperator.codes import Coded, has_kernels, write_kernel
from requant.backends.qoperator.fixed_point import IntegerOps, Scaling, code_span, source_of
from requant.graph.editor import Editor
from requant.graph.lower import parameters
from requant.graph.nodes import attribute, dims, name_of, node_grid, op_of, operand
from requant.grid import INT8, Array, Grid


def write_reduction(editor: Editor, node: ir.Node, quantize: ir.Node) -> None:
    axes, sizes = reduced_axes(node), dims(operand(node))
    if not axes or sizes is None or not (count := math.prod(sizes[axis] or 0 for axis in axes)):
        return
    source = source_of(node.inputs[0])
    unit = source.grid.step / (1 if op_of(node) == "ReduceSum" else count)
    offset = -unit * count * int(source.grid.zero_point)
    scaling = Scaling.onto(node_grid(quantize), [unit], [count * code_span(source.grid)], offset)
    if scaling is not None and (edit := editor.bounded("fixed-point", node)):
        ops = IntegerOps(edit, node, quantize, scaling.dtype)
        listed, keeps = ops.constant(axes, ir.DataType.INT64), attribute(node, "keepdims", 1)
        ops.finish_scaled([ops("ReduceSum", ops.widened(source.codes), listed, keepdims=keeps)], scaling)


def write_pool(editor: Editor, node: ir.Node, quantize: ir.Node) -> None:
    """A depthwise convolution with ones sums each window. The padding decides what each sum is divided by."""
    source, grid, sizes = source_of(node.inputs[0]), node_grid(quantize), dims(operand(node))
    if not sizes or not sizes[1] or not has_kernels(source.grid):
        return
    window, hint = list(attribute(node, "kernel_shape")), name_of(node.outputs[0])
    flags: dict[str, Any] = {n: a for n, a in node.attributes.items() if n not in ("ceil_mode", "count_include_pad")}
    flags["group"], ones = sizes[1], np.ones([sizes[1], 1, *window], np.int8)
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET":  # a pool ignores pads then, and a Conv refuses them
        flags.pop("pads", None)
    padded = any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "").startswith("SAME")
    even = (not padded or attribute(node, "count_include_pad")) and not attribute(node, "ceil_mode")
    if even and source.grid.storage == grid.storage:
        if edit := editor.bounded("integer-kernel", node, "QLinearConv"):
            weight = Coded(edit.constant(ones, f"{hint}_ones"), Grid.of(INT8, 1 / math.prod(window)))
            inputs = [*source.operands(edit), *weight.operands(edit), *parameters(edit, grid, hint)]
            write_kernel(edit, node, quantize, "QLinearConv", inputs, flags)
        return
    if (windows := _windows(node)) is None:
        return
    flags["pads"], counts = windows
    flags.pop("auto_pad", None)
    scaling = Scaling.onto(grid, [source.grid.step / counts], [math.prod(window) * code_span(source.grid)])
    if scaling is not None and (edit := editor.bounded("fixed-point", node)):
        ops = IntegerOps(edit, node, quantize, scaling.dtype)
        sums = ops("ConvInteger", source.codes, edit.constant(ones, f"{hint}_ones"), source.operands(edit)[2], **flags)
        sums.dtype = ir.DataType.INT32
        ops.finish_scaled([ops.widened(sums)], scaling)


def _windows(node: ir.Node) -> tuple[list[int], Array] | None:
    """The pads that give a Conv the windows of an AveragePool, and how many elements count in each."""
    before, after, window = dims(operand(node)), dims(node.outputs[0]), attribute(node, "kernel_shape")
    count, mode = len(window), attribute(node, "auto_pad", "NOTSET")
    strides, gaps = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    pads, counts = list(attribute(node, "pads", [0] * 2 * count)) if mode == "NOTSET" else [0] * 2 * count, np.ones(())
    for axis in range(count):
        if not before or not after or not (size := before[axis + 2]) or not (outputs := after[axis + 2]):
            return None
        places = np.add.outer(np.arange(outputs) * strides[axis], np.arange(window[axis]) * gaps[axis])
        excess = max(int(places.max()) + 1 - size, 0)
        front, back = pads[axis], pads[axis + count]
        if mode.startswith("SAME"):
            front = excess // 2 if mode == "SAME_UPPER" else excess - excess // 2
            back = excess - front
        low, high = (0, front + size + back) if attribute(node, "count_include_pad") else (front, front + size)
        counts = np.multiply.outer(counts, ((places >= low) & (places < high)).sum(1))
        pads[axis], pads[axis + count] = front, max(excess - front, 0)
    return (pads, counts) if counts.all() else None
