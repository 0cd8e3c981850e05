"""Averages and per-channel scale ops between codes, on the fastest kernel that computes them rightly."""

import math

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.averages import write_even_pool
from requant.backends.onnxruntime.integer.codes import (
    Coded,
    between_codes,
    is_windowed,
    source_of,
    ties_agree,
    write_kernel,
)
from requant.graph.editor import Editor
from requant.graph.lifted import node_grid
from requant.graph.nodes import attribute, dims, is_float, name_of, nodes_of, operand, rank, sizes_of
from requant.grid import INT8, Grid
from requant.kernels.layer import LAYER_OPS
from requant.ops import affine_of
from requant.ops.depthwise import scaling_layer
from requant.ops.geometry import Window, reduced_axes
from requant.ops.scaling import SCALE_OPS
from requant.passes.job import Job


def means_to_global_pools(job: Job) -> None:
    """A mean over all spatial axes has an integer kernel only under its other name, which takes no empty image."""
    for node in nodes_of(job.model, "ReduceMean"):
        source, result, count = operand(node), node.outputs[0], rank(operand(node)) or 0
        if count < 4 or reduced_axes(node) != list(range(2, count)):
            continue
        if not all(sizes_of(source)[2:]) and not is_windowed(source):
            continue
        if source.producer() is not None and (edit := job.editor.bounded("mean-to-pool", node)):
            pooled = edit.at(node).GlobalAveragePool(source)
            pooled.shape = ir.Shape([*(dims(source) or [])[:2], *[1] * (count - 2)])
            if not attribute(node, "keepdims", 1):
                pooled = edit.at(node).Flatten(pooled, like=result)
            edit.rebuild(node, pooled)


def slow_max_pools(job: Job) -> set[ir.Node]:
    """On codes, MaxPool is vectorized only along the channels, and only where an integer Conv has put those last.
    Anywhere else it takes up to ten times as long as on floats."""
    channels_last: set[ir.Value] = set()
    slow = set()
    for node in nodes_of(job.model) if job.support.picks_by_speed else ():
        arrives = not channels_last.isdisjoint(node.inputs)
        if node.op_type == "MaxPool" and is_float(node.outputs[0]):
            channels = (dims(operand(node)) or [None] * 2)[1] or job.support.costs.pool_lanes
            if job.choices.wants("float-pool", node, usually=not arrives or channels < job.support.costs.pool_lanes):
                slow.add(node)
        elif node.op_type in LAYER_OPS:
            arrives = node.op_type == "Conv" and job.layers.is_integer(node)
        if arrives:
            channels_last.update(node.outputs)
    return slow


def use_depthwise_kernels(job: Job) -> None:
    for node in nodes_of(job.model, "AveragePool", *SCALE_OPS):
        affine = affine_of(node)
        value = operand(node, 0 if affine is None else affine.source)
        sizes, quantize = dims(value), between_codes(node, value)
        if quantize is None or not sizes or len(sizes) < 3 or not (channels := sizes[1]):
            continue
        source, result, usually = source_of(value), node_grid(quantize), channels % 16 == 0
        if affine is not None and affine.axis == 1 and job.choices.wants("depthwise", node, usually=usually):
            layer = scaling_layer(affine, len(sizes), source.grid, result, steps=0.5)
            if layer is not None and (edit := job.editor.bounded("depthwise", node)):
                codes, scales, counts = layer
                weight = Coded(edit.constant(codes, f"{name_of(node)}_weight"), Grid.of(INT8, scales, 0, 0))
                write_kernel(
                    edit, node, quantize, "QLinearConv", [source, weight], counts.astype(np.int32), group=channels
                )
        elif node.op_type == "AveragePool" and (window := Window.of(node)).even and window.dense and window.explicit:
            # Over a whole image the pool has a fast path of its own.
            usually &= window.kernel != sizes[2:] and ties_agree(source.grid, 1 / math.prod(window.kernel), result)
            if job.choices.wants("depthwise", node, usually=usually) and (
                edit := job.editor.bounded("depthwise", node)
            ):
                write_even_pool(edit, node, quantize, channels)


def drop_idle_pool_attributes(editor: Editor) -> None:
    edit = editor.respell()
    for node in nodes_of(editor.model, "AveragePool"):
        if set(attribute(node, "dilations", ())) == {1}:
            edit.set_attributes(node, dilations=None)
        if (window := Window.of(node)).ceil_mode and window.explicit and not any(window.pads):
            edit.set_attributes(node, count_include_pad=None)


def has_integer_pool(node: ir.Node) -> bool:
    """Whether QLinearAveragePool is right for this pool. It refuses `dilations`, and where padding counts, it also
    counts what `ceil_mode` adds beyond the padding."""
    window, sizes = Window.of(node), dims(operand(node))
    if "dilations" in node.attributes or not (window.ceil_mode and window.counts_padding):
        return "dilations" not in node.attributes
    return (
        sizes is not None
        and window.explicit
        and all(
            stride == 1 or (size and not (size + sum(window.padding(axis, size)) - window.kernel[axis]) % stride)
            for axis, (size, stride) in enumerate(zip(sizes[2:], window.strides, strict=True))
        )
    )
