"""ONNX has no integer ConvTranspose. It is a Conv with mirrored weights, over an input with zeros put between.

This takes groups, dilations and every kind of padding. Plain ones were already given a faster form, phase by phase.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from requant.backends.qoperator.codes import Coded, coded, has_kernels
from requant.graph.constants import Stored, computed
from requant.graph.editor import Edit, Editor
from requant.graph.nodes import DEQUANTIZE, attribute, dims, name_of, optional_operand
from requant.ops.layers import Layer, layers_of


def convolve_transposed(editor: Editor) -> None:
    for layer in layers_of(editor.model, "ConvTranspose"):
        source, stored, node = coded(layer.input), layer.stored, layer.node
        if source is None or stored is None or not has_kernels(source.grid) or stored.grid.storage.bits > 8:
            continue
        if layer.weight_scales is None or np.unique(stored.grid.zero_point).size > 1:
            continue
        count = len(stored.shape) - 2
        strides, dilations = (list(attribute(node, name, [1] * count)) for name in ("strides", "dilations"))
        reaches = [(size - 1) * gap for size, gap in zip(stored.shape[2:], dilations, strict=True)]
        pads = _padding(layer, strides, reaches)
        if pads is None or not (edit := editor.bounded("conv-transpose-as-conv", node)):
            continue
        spaced = edit.lifted(DEQUANTIZE, _spaced(edit, layer, source, strides, pads), source.grid, before=node)
        weight = edit.stored(_mirrored(layer, stored), node, name_of(layer.weight))
        flags = {"dilations": dilations, "group": layer.groups, "pads": np.maximum(pads, 0).tolist()}
        inputs = [spaced, weight, *filter(None, [optional_operand(node, 2)])]
        edit.rebuild(node, edit.add("Conv", inputs, flags, before=node, like=node.outputs[0]))


def _padding(layer: Layer, strides: list[int], reaches: list[int]) -> list[int] | None:
    """The Conv's pads, for an input with stride - 1 zeros after each element. Negative ones crop."""
    node, count = layer.node, len(strides)
    extra = np.array(attribute(node, "output_padding", [0] * count))
    cut = np.array(attribute(node, "pads", [0] * 2 * count)).reshape(2, count)
    mode = attribute(node, "auto_pad", "NOTSET")
    if (wanted := attribute(node, "output_shape")) is not None or mode.startswith("SAME"):
        total = extra + reaches + 1 - np.array(strides)
        if wanted is not None:
            sizes = (dims(layer.input) or [None])[-count:]
            if None in sizes:
                return None
            total += np.multiply(np.array(sizes), strides) - list(wanted)[-count:]
        if (total < 0).any():
            return None
        cut = np.array([total // 2, total - total // 2])[:: 1 if mode == "SAME_UPPER" else -1]
    return [int(pad) for pad in (*(reaches - cut[0]), *(reaches - cut[1] + extra + 1 - strides))]


def _spaced(edit: Edit, layer: Layer, source: Coded, strides: list[int], pads: list[int]) -> ir.Value:
    def add(op: str, *inputs: Any, dtype: ir.DataType | None = source.codes.dtype) -> ir.Value:
        hint = f"{layer.name}_{op.lower()}"
        values = [v if isinstance(v, ir.Value) else edit.constant(np.array(v, np.int64), f"{hint}_by") for v in inputs]
        return edit.add(op, values, before=layer.node, dtype=dtype, hint=hint)

    codes, count = source.codes, len(strides)
    if max(strides) > 1:
        sizes, factors = dims(layer.input), [1, 1, *strides]
        shape: Any
        if sizes is None or None in sizes[1:]:
            shape = add("Mul", add("Shape", codes, dtype=ir.DataType.INT64), factors, dtype=ir.DataType.INT64)
        else:
            shape = [0, *np.multiply(np.array(sizes[1:]), factors[1:])]
        after = [0, 0, *(width for stride in strides for width in (0, stride - 1))]
        zero = source.operands(edit)[2]
        split = add("Unsqueeze", codes, list(range(3, 2 * count + 2, 2)))
        codes = add("Reshape", add("Pad", split, [0] * len(after) + after, zero), shape)
    if min(pads) < 0:
        ends = [pad if pad < 0 else np.iinfo(np.int64).max for pad in pads[count:]]
        codes = add("Slice", codes, [max(-pad, 0) for pad in pads[:count]], ends, list(range(2, count + 2)))
    return codes


def _mirrored(layer: Layer, stored: Stored) -> Stored:
    (channels, per_group, *window), groups = stored.shape, layer.groups

    def codes() -> np.ndarray:
        flipped = np.flip(stored.codes(), tuple(range(2, len(stored.shape))))
        return flipped.reshape(groups, -1, per_group, *window).swapaxes(1, 2)

    grid = stored.grid.but(scale=layer.weight_scales, zero_point=stored.grid.zero_point.flat[0], axis=0)
    return Stored(computed(codes, grid.storage.dtype, (groups * per_group, channels // groups, *window)), grid)
