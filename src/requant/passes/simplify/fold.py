"""Fold the ops around a layer into it: scale ops after it, zero padding before it, and Gemm's alpha."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, is_constant
from requant.graph.nodes import PAIR, attribute, grid_of, name_of, node_grid, operand, produced_by, rank, sole_reader
from requant.grid import Array
from requant.ops import affine_of, rule_of
from requant.ops.dimensions import pad_widths
from requant.ops.layers import Layer, layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias, set_weight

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
        elif layer.op == "MatMul" and job.target.kernels == "qdq" and job.target.bias == "int32":
            _make_gemm(job, layer)


def _scaled_weight(job: Job, layer: Layer, factor: Array) -> Stored | None:
    stored, slots = layer.stored, layer.slots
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
        set_weight(edit, layer, weight)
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
        set_weight(edit, layer, weight)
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
    if pad is None or attribute(layer.node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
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
    edit.set_attributes(layer.node, auto_pad=None, pads=(added + attribute(layer.node, "pads", 0)).tolist())
    edit.set_input(layer.node, 0, operand(pad))


def _make_gemm(job: Job, layer: Layer) -> None:
    bias, result = layer.bias(), layer.output
    if layer.bias_value is None or bias is None or rank(layer.input) != 2:
        return
    if edit := job.editor.bounded("matmul-to-gemm", layer.node):
        inputs: list[ir.Value | None] = [layer.input, layer.weight, layer.bias_value]
        edit.rebuild(layer.node, edit.add("Gemm", inputs, before=result.producer(), like=result), result)
