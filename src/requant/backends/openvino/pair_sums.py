"""Keep 16-bit pair sums from saturating on a target that has no unsigned weights to fall back on."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from requant.analysis.ranges import Ranges
from requant.analysis.saturation import PairSums, largest_code
from requant.graph.constants import Stored
from requant.graph.lifted import Origin
from requant.graph.nodes import dims
from requant.kernels.layer import Layer
from requant.ops.geometry import Window
from requant.passes.job import Job
from requant.passes.legalize.repeated_channels import (
    CHANNEL_BLOCK,
    channel_axis,
    inner_axis,
    repeat_channels,
    selection,
)
from requant.passes.legalize.saturation import exposed_layers
from requant.record import Finding

_HALVED_DEPTHS = range(257, 1536)
"""AVX2 halves the depths up to 511, and AVX-512 those from 385."""


def separate_products(job: Job) -> None:
    if not job.target.saturating_pairs or "uint8" in job.target.weight_types:
        return
    ranges, layers, unsafe = Ranges(job.model), [], {}
    for layer in exposed_layers(job):
        stored = layer.stored
        assert stored is not None
        if layer.groups > 1 or layer.weight_axis is None or stored.grid.zero_point.any():
            continue
        depth, largest = stored.shape[inner_axis(layer)], largest_code(layer, ranges)
        risks = PairSums(layer, largest, depth)
        if not job.editor.options.exact:
            job.layers.guarded.add(layer.name)
        image = layer.op == "Conv" and stored.shape[1] < CHANNEL_BLOCK
        if risks.at_risk and image and _separate_strided(job, layer):
            continue
        layers.append(layer)
        if risks.at_risk or (largest > 128 and _is_halved_inside_a_pair(layer, depth)):
            unsafe[layer] = risks.pairs
            if not image and not job.editor.options.exact:
                message = f"{layer.op} `{layer.name}` does up to twice the work, as its sums might saturate"
                remedy = "for CPUs with VNNI alone, set `saturating_pairs = false` in a target file"
                job.editor.find(Finding("saturation-guard", "note", message, layer.name, help=remedy))
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.input, layer.op, channel_axis(layer), layer.node.graph].append(layer)
    for group in groups.values():  # OpenVINO runs a strided 1x1 Conv in float when it is a tensor's only reader
        if pairs := [unsafe[layer] for layer in group if layer in unsafe]:
            repeat_channels(job, group, np.unique(np.concatenate(pairs)))


def _is_halved_inside_a_pair(layer: Layer, depth: int) -> bool:
    """oneDNN sums a matrix product of middling depth in two halves. After an odd half, other weights share a sum."""
    return layer.op != "Conv" and depth in _HALVED_DEPTHS and (depth + 1) // 2 % 2 == 1


def _separate_strided(job: Job, layer: Layer) -> bool:
    """Move each stride of pixels along the last axis into the channels. Three channels and their zeros take eight
    places, but six take twelve."""
    stored, grid, node, source = layer.stored, layer.input_grid, layer.node, layer.input
    assert stored is not None and grid is not None
    outputs, count, *kernel = stored.shape
    window, before, after = Window.of(node), dims(source) or [None], dims(layer.output) or [None]
    strides, pads, stride = window.strides, window.pads, window.strides[-1]
    if stride != 2 or window.dilations[-1] != 1 or not window.explicit or not before[-1] or not after[-1]:
        return False
    front, blocks = pads[len(kernel) - 1], -(-before[-1] // stride)
    first, last = -front // stride, (kernel[-1] - 1 - front) // stride
    if after[-1] - blocks + last < 0 or not (
        edit := job.editor.bounded("avoid-saturation", node, "reads pixels in twos")
    ):
        return False
    flat = [1] * (len(kernel) - 1)
    picks = np.zeros((stride, count, 2, count, stride), np.int8)
    weights = np.zeros((outputs, stride, count, 2, *kernel[:-1], last - first + 1), np.int8)
    for place in range(stride):
        picks[place, :, 0, :, place] = np.eye(count)
    for tap in range(kernel[-1]):
        block, place = divmod(tap - front, stride)
        weights[:, place, :, 0, ..., block - first] = stored.codes()[..., tap]
    ones = selection(edit, layer, picks.reshape(-1, count, *flat, stride))
    spread = {"strides": [*flat, stride], "pads": [0] * (2 * len(kernel) - 1) + [blocks * stride - before[-1]]}
    folded = edit.at(node).Conv(source, ones, like=source, **spread)
    assert folded.shape is not None
    folded.shape[1], folded.shape[-1] = 2 * stride * count, blocks
    pads[len(kernel) - 1], pads[-1] = -first, after[-1] - blocks + last
    edit.set_attributes(node, strides=[*strides[:-1], 1], pads=pads, auto_pad=None, kernel_shape=None)
    edit.set_input(node, 0, edit.pair(folded, grid.full, Origin("target", layer.name)))
    edit.set_constant(layer.node, 1, Stored(ir.Tensor(weights.reshape(outputs, -1, *weights.shape[4:])), stored.grid))
    return True
