"""ONNX has no integer ConvTranspose. It is a Conv with mirrored weights, over an input with zeros put between.

This takes groups, dilations and every kind of padding. Plain ones were already given a faster form, phase by phase.
"""

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import Coded, coded, has_kernels
from requant.graph.builder import Builder, Input
from requant.graph.constants import Stored, computed
from requant.graph.editor import Editor
from requant.graph.lifted import DEQUANTIZE
from requant.graph.nodes import dims, name_of, optional_operand
from requant.kernels.layer import Layer, layers_of
from requant.ops.geometry import Window


def convolve_transposed(editor: Editor) -> None:
    for layer in layers_of(editor.model, "ConvTranspose"):
        source, stored, node = coded(layer.input), layer.stored, layer.node
        if source is None or stored is None or not has_kernels(source.grid) or stored.grid.storage.bits > 8:
            continue
        if layer.weight_scales is None or np.unique(stored.grid.zero_point).size > 1:
            continue
        window = Window.of(node)
        pads = _padding(layer, window)
        if pads is None or not (edit := editor.bounded("conv-transpose-as-conv", node)):
            continue
        spaced = edit.lifted(
            DEQUANTIZE, _spaced(edit.at(node), layer, source, window.strides, pads), source.grid, before=node
        )
        weight = edit.stored(_mirrored(layer, stored), node, name_of(layer.weight))
        flags = {"dilations": window.dilations, "group": layer.groups, "pads": np.maximum(pads, 0).tolist()}
        inputs = [spaced, weight, *filter(None, [optional_operand(node, 2)])]
        edit.rebuild(node, edit.at(node).Conv(*inputs, like=node.outputs[0], **flags))


def _padding(layer: Layer, window: Window) -> list[int] | None:
    """The Conv's pads, for an input with stride - 1 zeros after each element. Negative ones crop."""
    reaches, strides, cut = np.array(window.reaches), np.array(window.strides), np.reshape(window.pads, (2, -1))
    beyond = reaches + window.output_padding - strides
    if not window.explicit:
        sizes = (dims(layer.input) or [None])[-len(strides) :]
        if window.output_shape is not None and None in sizes:
            return None
        total = beyond if window.output_shape is None else beyond + strides * np.array(sizes) - window.output_shape
        if (total < 0).any():
            return None
        cut = np.transpose([window.split(each) for each in total])
    return [int(pad) for pad in (*(reaches - 1 - cut[0]), *(beyond - cut[1]))]


def _spaced(at: Builder, layer: Layer, source: Coded, strides: list[int], pads: list[int]) -> ir.Value:
    codes, count = source.codes, len(strides)
    if max(strides) > 1:
        sizes, factors = dims(layer.input), [1, 1, *strides]
        if sizes is None or None in sizes[1:]:
            shape: Input = at.Mul(at.Shape(codes), factors)
        else:
            shape = [0, *np.multiply(np.array(sizes[1:]), factors[1:])]
        after = [0, 0, *(width for stride in strides for width in (0, stride - 1))]
        split = at.Unsqueeze(codes, range(3, 2 * count + 2, 2))
        codes = at.Reshape(at.Pad(split, [0] * len(after) + after, int(source.grid.zero_point)), shape)
    if min(pads) < 0:
        ends = [pad if pad < 0 else np.iinfo(np.int64).max for pad in pads[count:]]
        codes = at.Slice(codes, [max(-pad, 0) for pad in pads[:count]], ends, range(2, count + 2))
    return codes


def _mirrored(layer: Layer, stored: Stored) -> Stored:
    (channels, per_group, *window), groups = stored.shape, layer.groups

    def codes() -> np.ndarray:
        flipped = np.flip(stored.codes(), tuple(range(2, len(stored.shape))))
        return flipped.reshape(groups, -1, per_group, *window).swapaxes(1, 2)

    grid = stored.grid.but(scale=layer.weight_scales, zero_point=stored.grid.zero_point.flat[0], axis=0)
    return Stored(computed(codes, grid.storage.dtype, (groups * per_group, channels // groups, *window)), grid)
