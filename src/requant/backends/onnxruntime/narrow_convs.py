"""Compute several neighbouring pixels or groups of a narrow Conv at once, as the channels of a wider one.

Integer kernels work on many channels at a time, and have a cost per pixel that narrow layers cannot hide. With
channels last, moving pixels of a row into the channels is free. The wider weight is padded with zeros.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.layout import to_channels_first, to_channels_last, with_tail
from requant.costs import CpuCosts
from requant.graph.constants import Stored, stored_of
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, Origin, node_grid, origin_of
from requant.graph.nodes import count_along, dims, name_of, producer_of, sizes_of, sole_reader
from requant.grid import INT8, Array, Grid
from requant.kernels.layer import Layer, layers_of
from requant.ops.geometry import Window
from requant.passes.job import Job

_WIDEST = 128
_FOLDS = (1, 2, 3, 4, 5, 6, 7, 8, 16)


@dataclass(frozen=True)
class _Fold:
    """Along the last axis, `outputs` pixels of the result are made from blocks of `inputs` pixels."""

    outputs: int
    inputs: int
    taps: int
    pads: tuple[int, int]


def widen_narrow_convs(job: Job) -> None:
    for layer in layers_of(job.model, "Conv"):
        folds = _folds(layer)
        if not folds or sole_reader(layer.output, PAIR) is None or 0 in sizes_of(layer.weight):
            continue
        ways = _ranked(layer, folds, job.support.costs)
        if len(ways) == 1 or job.why_float(layer):
            continue
        chosen = job.choices.choose("widen-conv", layer.node, list(ways))
        if (fold := ways[chosen]) and (edit := job.editor.bounded("widen-conv", layer.node, chosen)):
            _widen(edit, layer, fold)


def float_thin_volumes(job: Job) -> None:
    """In three dimensions the integer kernel takes longer to find each tap than the float one to unfold it."""
    costs = job.support.costs
    for layer in layers_of(job.model, "Conv"):
        if layer.stored is None or len(layer.stored.shape) != 5 or layer.groups > 1 or job.why_float(layer):
            continue
        outputs, inputs, *kernel = layer.stored.shape
        taps, pixels = math.prod(kernel), count_along(layer.output, slice(2, None))
        on_integers = costs.conv_ns(inputs, outputs, 1, kernel)
        folded = [_folded_nanoseconds(layer, fold, costs) for fold in _folds(layer)]
        loss = min([on_integers, *folded]) - costs.least_fold_gain * costs.float_volume_ns(inputs, outputs, kernel)
        if taps > 1 and job.choices.wants(
            "float-volume", layer.node, usually=loss * pixels > 10 * costs.least_fold_saving_ns
        ):
            job.layers.pin(layer, "no-kernel", "the integer kernel for a 3-D Conv of so few channels is slower")


def merge_groups(job: Job) -> None:
    """The kernel pays for each group as if it had 16 channels, so smaller ones might as well share a product."""
    costs = job.support.costs
    for layer in layers_of(job.model, "Conv"):
        stored, groups = layer.stored, layer.groups
        if stored is None or groups == 1 or layer.depthwise or stored.grid.zero_point.any() or job.why_float(layer):
            continue
        outputs, inputs, *kernel = stored.shape
        times = {
            count: costs.conv_ns(inputs * count, outputs, groups // count, kernel)
            for count in range(1, groups + 1)
            if groups % count == 0
        }
        best = min(times, key=times.__getitem__)
        if best == 1 or not job.choices.wants(
            "merge-groups", layer.node, usually=times[best] * costs.least_fold_gain < times[1]
        ):
            continue
        if edit := job.editor.bounded("merge-groups", layer.node, f"{best} at once"):
            edit.set_constant(layer.node, 1, Stored(ir.Tensor(_merged(stored.codes(), groups, best)), stored.grid))
            edit.set_attributes(layer.node, group=groups // best)


def _merged(codes: Array, groups: int, count: int) -> Array:
    """The weights for `count` groups in one, with zeros between channels that were apart."""
    outputs, inputs, *kernel = codes.shape
    dense = np.zeros((outputs, count, inputs, *kernel), codes.dtype)
    dense[np.arange(outputs), np.arange(outputs) // (outputs // groups) % count] = codes
    return dense.reshape(outputs, -1, *kernel)


def _folds(layer: Layer) -> list[_Fold]:
    stored, before, after = layer.stored, dims(layer.input), dims(layer.output)
    if stored is None or stored.grid.storage != INT8 or stored.grid.zero_point.any() or not before or not after:
        return []
    if not before[-1] or not after[-1] or not (window := Window.of(layer.node)).explicit:
        return []
    stride, gap, front = window.strides[-1], window.dilations[-1], window.pads[len(before) - 3]
    folds = []
    for count in _FOLDS:
        block, channels = count * stride, stored.shape[1] * layer.groups
        if block == 1 or before[-1] % block or after[-1] % count:
            continue
        if max(count * stored.shape[0], block * channels) > _WIDEST:
            continue
        first, last = -front // block, (stride * (count - 1) + gap * (stored.shape[-1] - 1) - front) // block
        back = after[-1] // count - before[-1] // block + last
        if back >= 0:
            folds.append(_Fold(count, block, last - first + 1, (-first, back)))
    return folds


def _ranked(layer: Layer, folds: list[_Fold], costs: CpuCosts) -> dict[str, _Fold | None]:
    """The Conv as it is and its most promising folds, by name, the likely fastest first."""
    assert layer.stored is not None
    outputs, inputs, *kernel = layer.stored.shape
    pixels = math.prod(size or 1 for size in sizes_of(layer.output)[2:])
    plain = costs.conv_ns(inputs, outputs, layer.groups, kernel) * pixels

    def cost(fold: _Fold) -> float:
        return _folded_nanoseconds(layer, fold, costs) * pixels

    best = [fold for fold in sorted(folds, key=cost)[:3] if cost(fold) < 1.3 * plain]
    ways: dict[str, _Fold | None] = {f"{fold.outputs} pixels at once": fold for fold in best}
    gains = (
        best and cost(best[0]) * costs.least_fold_gain < plain and plain - cost(best[0]) > costs.least_fold_saving_ns
    )
    return {**ways, "off": None} if gains else {"off": None, **ways}


def _folded_nanoseconds(layer: Layer, fold: _Fold, costs: CpuCosts) -> float:
    assert layer.stored is not None
    outputs, inputs, *kernel = layer.stored.shape
    channels = inputs * layer.groups * fold.inputs
    return costs.conv_ns(channels, outputs * fold.outputs, 1, [*kernel[:-1], fold.taps]) / fold.outputs


def _widen(edit: Edit, layer: Layer, fold: _Fold) -> None:
    node, grid, pair = layer.node, layer.input_grid, sole_reader(layer.output, PAIR)
    assert grid is not None and pair is not None
    at, before, after = edit.at(node, hint=layer.name), sizes_of(layer.input), sizes_of(layer.output)
    kept, origin = len(before) - 2, Origin("target", layer.name)
    width, channels = (after[-1] or 0) // fold.outputs, after[1] or 0
    tail = [(before[-1] or 0) // fold.inputs, -1 if before[1] is None else before[1] * fold.inputs]
    blocks = to_channels_first(at, with_tail(at, to_channels_last(at, layer.input), kept, tail))
    inputs = [edit.pair(blocks, grid.full, origin), edit.stored(_wide_weight(layer, fold), node, name_of(layer.weight))]
    if (bias := stored_of(layer.bias_value)) is not None:
        wide_bias = Stored(ir.Tensor(np.tile(bias.codes(), fold.outputs)), _repeated(bias, fold.outputs))
        inputs.append(edit.stored(wide_bias, node, f"{layer.name}_bias"))
    window = Window.of(node)
    strides, gaps, pads = window.strides, window.dilations, window.pads
    strides[-1], gaps[-1], (pads[kept - 1], pads[-1]) = 1, 1, fold.pads
    sizes = [after[0], channels * fold.outputs, *after[2:-1], width]
    wide = at.Conv(*inputs, shape=sizes, strides=strides, dilations=gaps, pads=pads)
    producer_of(wide).name = node.name
    rounded = edit.pair(wide, node_grid(pair), Origin("target", layer.name, approximate=origin_of(pair).approximate))
    pixels = with_tail(at, to_channels_last(at, rounded), kept, [width * fold.outputs, channels])
    edit.set_grid(pair, node_grid(pair).full)
    edit.supersede(layer.output, to_channels_first(at, pixels))


def _repeated(constant: Stored, count: int) -> Grid:
    grid = constant.grid
    return grid if grid.per_tensor else grid.but(scale=np.tile(grid.scale, count), zero_point=0)


def _wide_weight(layer: Layer, fold: _Fold) -> Stored:
    stored, window = layer.stored, Window.of(layer.node)
    assert stored is not None
    codes = stored.codes()
    (outputs, _, *kernel), dense = codes.shape, _merged(codes, layer.groups, layer.groups)
    stride, gap, front = window.strides[-1], window.dilations[-1], window.pads[len(kernel) - 1]
    wide = np.zeros((fold.outputs, outputs, fold.inputs, dense.shape[1], *kernel[:-1], fold.taps), codes.dtype)
    for pixel in range(fold.outputs):
        for tap in range(kernel[-1]):
            block, place = divmod(stride * pixel + gap * tap - front, fold.inputs)
            wide[pixel, :, place, ..., block + fold.pads[0]] = dense[..., tap]
    return Stored(ir.Tensor(wide.reshape(fold.outputs * outputs, -1, *wide.shape[4:])), _repeated(stored, fold.outputs))
