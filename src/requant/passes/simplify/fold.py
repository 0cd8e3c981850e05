"""Fold the ops around a layer into it: scale ops after it, zero padding before it, and Gemm's alpha."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, computed, is_constant, read, shape_of, tensor_of
from requant.graph.lifted import PAIR, grid_of, node_grid
from requant.graph.nodes import attribute, name_of, operand, produced_by, rank, sole_reader
from requant.grid import Array
from requant.kernels.layer import Layer, layers_of
from requant.ops import affine_of, rule_of
from requant.ops.dimensions import pad_widths
from requant.ops.geometry import Window
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias

_SMALLEST_SCALE = 1e-30


def fold_into_layers(job: Job) -> None:
    for layer in layers_of(job.model):
        if layer.weight_scales is None:
            continue
        _fold_alpha(job, layer)
        while _fold_scale_op(job, layer):
            pass
        if layer.op == "Conv":
            _fold_padding(job, layer)


def fold_into_float_layers(job: Job) -> None:
    """With one scale for all channels, a BatchNorm can only join the weights while they are floats."""
    due = "weights" in job.editor.options.allow and not job.target.per_channel_weights
    for layer in layers_of(job.model) if due else ():
        while tensor_of(layer.weight) is not None and _fold_scale_op(job, layer):
            pass


def matmuls_to_gemms(job: Job) -> None:
    """Only a Gemm has a place for an int32 bias."""
    for layer in layers_of(job.model, "MatMul") if job.target.bias == "int32" else ():
        if layer.weight_scales is None or layer.bias_value is None or layer.bias() is None or rank(layer.input) != 2:
            continue
        if edit := job.editor.bounded("matmul-to-gemm", layer.node):
            result = layer.output
            gemm = edit.at(result.producer()).Gemm(layer.input, layer.weight, layer.bias_value, like=result)
            edit.rebuild(layer.node, gemm, result)


def _scaled_weight(job: Job, layer: Layer, factor: Array) -> Stored | ir.TensorProtocol | None:
    stored, slots, axis = layer.stored, layer.slots, layer.weight_axis
    if (tensor := tensor_of(layer.weight)) is not None and axis is not None:
        shape = shape_of(tensor)
        column = factor.reshape([-1] + [1] * (len(shape) - axis - 1))
        return (
            computed(lambda: read(tensor) * column, tensor.dtype.numpy(), shape)
            if factor.size in (1, shape[axis])
            else None
        )
    assert stored is not None and slots is not None
    by_channel = np.broadcast_to(factor, slots.shape)
    # Training drives the factors of unused channels so near to zero that no scale can hold them.
    vanishes = np.abs(by_channel * layer.weight_scales) < _SMALLEST_SCALE
    by_channel = np.where(vanishes & ~vanishes.all(), 0.0, by_channel)
    by_slot = by_channel[: slots.max() + 1]
    if stored.grid.storage.bits > 16 or (by_slot[slots] != by_channel).any():
        return None
    scaled = stored.times(by_slot, layer.weight_axis)
    return scaled if scaled.grid.stable and (scaled.grid.per_tensor or job.target.per_channel_weights) else None


def _fold_alpha(job: Job, layer: Layer) -> None:
    alpha = attribute(layer.node, "alpha", 1.0)
    weight = None if alpha == 1 else _scaled_weight(job, layer, np.asarray(alpha))
    if weight is not None and (edit := job.editor.bounded("fold-scale", layer.node, "alpha")):
        edit.set_constant(layer.node, 1, weight)
        edit.set_attributes(layer.node, alpha=None)


def _fold_scale_op(job: Job, layer: Layer) -> bool:
    node = sole_reader(layer.output)
    affine, bias = None if node is None else affine_of(node), layer.bias()
    if node is None or affine is None or bias is None or affine.axis not in (None, layer.output_axis):
        return False
    weight = _scaled_weight(job, layer, affine.factor)
    edit = None if weight is None else job.editor.bounded("fold-scale", node, f"{node.op_type} into `{layer.name}`")
    if weight is None or edit is None:
        return False
    bias = bias * affine.factor + affine.offset
    if (affine.factor != 1).any():
        edit.set_constant(layer.node, 1, weight)
        product = layer.node.outputs[0]
        product.name = edit.names.value(f"{name_of(product)}_scaled")
    if bias.any() or layer.bias_value is not None:
        set_bias(edit, layer, bias)
    edit.supersede(node.outputs[0], operand(node, affine.source))
    return True


def _fold_padding(job: Job, layer: Layer) -> None:
    """Zero lies on every grid, so a pair that repeats the grid before the Pad may be skipped with it."""
    pair = produced_by(layer.input, PAIR)
    pad = produced_by(layer.input if pair is None else operand(pair), "Pad")
    if pad is None or not (window := Window.of(layer.node)).explicit:
        return
    if pair is not None and (grid_of(operand(pad)) != node_grid(pair) or not node_grid(pair).per_tensor):
        return
    widths, fill = pad_widths(pad), rule_of(pad).literal_values(pad)
    zeros = attribute(pad, "mode", "constant") == "constant" and fill is not None and not any(fill)
    if not zeros or widths is None or np.any(widths[:2]) or np.min(widths) < 0 or is_constant(operand(pad)):
        return
    if pair is not None and not (node_grid(pair).stable and node_grid(pair).holds(0.0)):
        return
    added = np.transpose(widths[2:]).ravel()
    edit = job.editor.exact("fold-padding", pad, f"into `{layer.name}`")
    edit.set_attributes(layer.node, auto_pad=None, pads=(added + window.pads).tolist())
    edit.set_input(layer.node, 0, operand(pad))
