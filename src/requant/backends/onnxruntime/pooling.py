"""Averages and per-channel scale ops between codes, on the fastest kernel that computes them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from requant.backends.qoperator.codes import between_codes, coded, ties_agree, write_kernel
from requant.graph.constants import array_of
from requant.graph.editor import Edit
from requant.graph.lower import parameters
from requant.graph.nodes import attribute, dims, name_of, node_grid, nodes_of, operand, optional_operand, rank
from requant.grid import INT8, Array, Grid
from requant.ops import affine_of
from requant.passes.job import Job


def means_to_global_pools(job: Job) -> None:
    """A mean over all spatial axes has an integer kernel only under its other name."""
    for node in nodes_of(job.model, "ReduceMean"):
        source, result, count = operand(node), node.outputs[0], rank(operand(node)) or 0
        axes = attribute(node, "axes", array_of(optional_operand(node, 1)))
        if count < 4 or axes is None or sorted(int(axis) % count for axis in axes) != list(range(2, count)):
            continue
        if source.producer() is not None and (edit := job.editor.bounded("mean-to-pool", node)):
            pooled = edit.add("GlobalAveragePool", [source], before=node, dtype=source.dtype)
            pooled.shape = ir.Shape([*(dims(source) or [])[:2], *[1] * (count - 2)])
            if not attribute(node, "keepdims", 1):
                pooled = edit.add("Flatten", [pooled], before=node, like=result)
            edit.rebuild(node, pooled)


def use_depthwise_kernels(job: Job) -> None:
    for node in nodes_of(job.model, "AveragePool", "BatchNormalization", "Mul", "Div", "Add", "Sub"):
        affine = affine_of(node)
        source = operand(node, 0 if affine is None else affine.source)
        sizes, quantize = dims(source), between_codes(node, source)
        if quantize is None or not sizes or len(sizes) < 3 or not (channels := sizes[1]):
            continue
        if affine is not None and affine.axis == 1 and job.choices.wants("depthwise", node, usually=channels % 16 == 0):
            _scale_channels(job, node, quantize, source, affine.factor, affine.offset)
        elif node.op_type == "AveragePool" and _is_plain_average(node):
            window = attribute(node, "kernel_shape")
            # Over a whole image the pool has a fast path of its own.
            usually = channels % 16 == 0 and list(window) != sizes[2:] and _ties_agree(node, quantize, window)
            if job.choices.wants("depthwise", node, usually=usually) and (
                edit := job.editor.bounded("depthwise", node)
            ):
                grid = Grid.of(INT8, 1 / math.prod(window))
                flags = {name: node.attributes[name] for name in ("strides", "pads") if name in node.attributes}
                _write(edit, node, quantize, source, np.ones((channels, 1, *window), np.int8), grid, None, flags)


def _ties_agree(node: ir.Node, quantize: ir.Node, window: list[int]) -> bool:
    before = coded(node.inputs[0])
    return before is not None and ties_agree(before.grid, 1 / math.prod(window), node_grid(quantize))


def _is_plain_average(node: ir.Node) -> bool:
    """Whether every window is divided by the same count."""
    unpadded = not any(attribute(node, "pads", ())) or attribute(node, "count_include_pad")
    dense = set(attribute(node, "dilations", [1])) == {1} and not attribute(node, "ceil_mode")
    return bool(unpadded) and dense and attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")


def _scale_channels(job: Job, node: ir.Node, quantize: ir.Node, source: ir.Value, factor: Array, offset: Array) -> None:
    before, step = coded(source), node_grid(quantize).step
    assert before is not None
    scales = np.where(factor == 0, step / before.grid.step, np.abs(factor)) / INT8.highest
    grid = Grid.of(INT8, scales, 0, 0)
    bias = np.rint(offset / (before.grid.step * scales))
    fits = grid.stable and np.abs(bias).max() < 2**30 and before.grid.step * scales.max() <= step / 2
    if fits and (edit := job.editor.bounded("depthwise", node)):
        codes = (np.sign(factor) * INT8.highest).astype(np.int8).reshape([-1] + [1] * ((rank(source) or 0) - 1))
        _write(edit, node, quantize, source, codes, grid, bias.astype(np.int32), {})


def _write(
    edit: Edit,
    node: ir.Node,
    quantize: ir.Node,
    source: ir.Value,
    weight: Array,
    grid: Grid,
    bias: Array | None,
    attributes: dict[str, ir.Attr],
) -> None:
    before, hint = coded(source), name_of(node)
    assert before is not None
    inputs = [*before.operands(edit), edit.constant(weight, f"{hint}_weight"), *parameters(edit, grid, hint)]
    inputs += parameters(edit, node_grid(quantize), name_of(node.outputs[0]))
    inputs += [] if bias is None else [edit.constant(bias, f"{hint}_bias")]
    write_kernel(edit, node, quantize, "QLinearConv", inputs, {**attributes, "group": len(weight)})
