"""Keep 16-bit pair sums from saturating on a target that has no unsigned weights to fall back on.

The kernels add the products of each two neighbouring input channels. Where that sum may saturate, the layer reads
the second channel once more, beside a weight of zero. One product always fits, and no value changes.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from requant.analysis.blockers import blocker
from requant.analysis.ranges import Ranges
from requant.graph.constants import Stored, computed
from requant.graph.editor import Edit
from requant.graph.nodes import Origin, attribute, dims, name_of
from requant.grid import INT8, INT16, Array, Grid
from requant.ops.layers import Layer, layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_weight
from requant.record import Finding
from requant.runtimes.observe import observe

_CHANNEL_BLOCK = 4
"""Kernels take this many channels at a time."""
_CHUNK = 1 << 22


class _Risks:
    """The weights of a layer that could saturate, and which pairs of channels have been seen to."""

    def __init__(self, layer: Layer, largest_code: int) -> None:
        assert layer.stored is not None
        codes = np.moveaxis(layer.stored.codes(), _inner_axis(layer), 0)
        codes = codes.reshape(len(codes), -1)
        first, second = codes[0:-1:2], codes[1::2]
        risky = _saturates((first.astype(np.int32) + second) * largest_code)
        self.pairs = np.nonzero(risky)[0]
        self.weights = np.stack([first[risky], second[risky]]).astype(np.int32)
        self.seen = np.zeros(len(first), bool)

    def watch(self, codes: Array) -> None:
        """`codes` has one row for each channel. Any position may meet any tap, which errs on the safe side."""
        peaks = codes.max(1, initial=0).astype(np.int32)
        bound = peaks[2 * self.pairs] * self.weights[0] + peaks[2 * self.pairs + 1] * self.weights[1]
        live = _saturates(bound) & ~self.seen[self.pairs]
        for pair in np.unique(self.pairs[live]):
            inputs = codes[2 * pair : 2 * pair + 2].astype(np.int32)
            inputs = inputs[:, inputs.sum(0) > 255]  # under this, not even two weights of -128 do
            weights, stride = self.weights[:, live & (self.pairs == pair)].T, _CHUNK // (inputs.size + 1) + 1
            parts = (weights[start : start + stride] @ inputs for start in range(0, len(weights), stride))
            self.seen[pair] = any(_saturates(sums).any() for sums in parts)


def _saturates(sums: Array) -> Array:
    return np.asarray((sums > INT16.highest) | (sums < INT16.lowest))


def _inner_axis(layer: Layer) -> int:
    return 0 if layer.weight_axis else 1


def _channel_axis(layer: Layer) -> int:
    return -1 if layer.op == "MatMul" else 0 if attribute(layer.node, "transA") else 1


def separate_products(job: Job) -> None:
    if not job.target.saturating_pairs or "uint8" in job.target.weight_types:
        return
    ranges, layers, watched, unsafe = Ranges(job.model), [], {}, {}
    for layer in layers_of(job.model):
        stored, grid = layer.stored, layer.input_grid
        if stored is None or grid is None or stored.grid.storage != INT8 or blocker(layer, job.target):
            continue
        if layer.groups > 1 or layer.weight_axis is None or stored.grid.zero_point.any():
            continue
        risks = _Risks(layer, max(int(grid.quantize(ranges[layer.input].high)), int(grid.zero_point)))
        if not job.editor.options.exact:
            layer.node.meta["pair_sums_safe"] = True
        image = layer.op == "Conv" and stored.shape[1] < _CHANNEL_BLOCK  # its bright parts always saturate
        if risks.pairs.size and image and _separate_strided(job, layer):
            continue
        layers.append(layer)
        if not risks.pairs.size:
            continue
        if job.samples is not None and layer.node.graph is job.model.graph and not image:
            watched[layer] = risks
        else:
            unsafe[layer] = risks.pairs
            if not image and not job.editor.options.exact:
                message = f"{layer.op} `{layer.name}` does up to twice the work, as its sums might saturate"
                remedy = "`--samples FILE` spares the channels that are measured to be safe"
                job.editor.find(Finding("saturation-guard", "note", message, layer.name, help=remedy))
    groups = defaultdict(list)
    unsafe |= _measured(job, watched)
    for layer in layers:
        groups[layer.input, layer.op, _channel_axis(layer), layer.node.graph].append(layer)
    for group in groups.values():
        if pairs := [unsafe[layer] for layer in group if layer in unsafe]:
            _separate(job, group, np.unique(np.concatenate(pairs)))


def _measured(job: Job, watched: dict[Layer, _Risks]) -> dict[Layer, Array]:
    if job.samples is None or not watched:
        return {}
    for tensors in observe(job.model, [layer.input for layer in watched], job.samples):
        for layer, risks in watched.items():
            assert layer.input_grid is not None
            codes = np.moveaxis(layer.input_grid.quantize(tensors[name_of(layer.input)]), _channel_axis(layer), 0)
            padding = np.full((len(codes), 1), layer.input_grid.zero_point, codes.dtype)
            risks.watch(np.hstack([codes.reshape(len(codes), -1), padding]))
    return {layer: np.nonzero(risks.seen)[0] for layer, risks in watched.items() if risks.seen.any()}


def _separate(job: Job, layers: list[Layer], pairs: Array) -> None:
    """The layers read one tensor, and all take its longer form: OpenVINO runs a strided 1x1 Conv in float when it
    is a tensor's only reader."""
    first = layers[0]
    assert first.stored is not None
    count, wanted = first.stored.shape[_inner_axis(first)], -(-2 * pairs.size // _CHANNEL_BLOCK) * _CHANNEL_BLOCK
    whole = wanted > count // 2
    moved = np.arange(1, count, 2) if whole else 2 * pairs + 1
    repeated = np.arange(count) if whole else np.resize(np.repeat(moved, 2), wanted)
    places = count + (moved if whole else 2 * np.arange(moved.size))
    longer = None
    for layer in layers:
        # The sums are the same, but the reference adds them in float32, and in another order.
        if edit := job.editor.bounded("avoid-saturation", layer.node, f"reads {repeated.size} channels twice"):
            longer = longer or _with_repeats(edit, layer, None if whole else repeated, count)
            edit.set_input(layer.node, 0, longer)
            set_weight(edit, layer, _with_moved_rows(layer, moved, places, count + repeated.size))


def _with_repeats(edit: Edit, layer: Layer, repeated: Array | None, count: int) -> ir.Value:
    """The layer's input, followed by these of its channels, or by all."""
    grid, node, source, axis = layer.input_grid, layer.node, layer.input, _channel_axis(layer)
    assert grid is not None and layer.stored is not None

    def rounded(op: str, inputs: list[ir.Value], channels: int) -> ir.Value:
        value = edit.add(op, inputs, {} if op == "Conv" else {"axis": axis}, before=node, like=source)
        if value.shape is not None:
            value.shape[axis] = channels
        return edit.pair(value, grid.full, Origin("target", layer.name))

    if repeated is None:
        return rounded("Concat", [source, source], 2 * count)
    if layer.op == "Conv":
        picks = (repeated[:, None] == np.arange(count)).astype(np.int8)
        picks = picks.reshape(*picks.shape, *[1] * (len(layer.stored.shape) - 2))
        again = rounded("Conv", [source, _selection(edit, layer, picks)], repeated.size)
    else:
        again = rounded("Gather", [source, edit.constant(repeated, f"{layer.name}_channels")], repeated.size)
    return rounded("Concat", [source, again], count + repeated.size)


def _with_moved_rows(layer: Layer, moved: Array, places: Array, count: int) -> Stored:
    stored, inner = layer.stored, _inner_axis(layer)
    assert stored is not None
    shape = tuple(count if axis == inner else size for axis, size in enumerate(stored.shape))

    def codes() -> Array:
        wide = np.zeros(shape, np.int8)
        rows = np.moveaxis(wide, inner, 0)
        rows[: stored.shape[inner]] = np.moveaxis(stored.codes(), inner, 0)
        rows[places], rows[moved] = rows[moved], 0
        return wide

    return Stored(computed(codes, np.int8, shape), stored.grid)


def _separate_strided(job: Job, layer: Layer) -> bool:
    """Move each stride of pixels along the last axis into the channels. Three channels and their zeros take eight
    places, but six take twelve."""
    stored, grid, node, source = layer.stored, layer.input_grid, layer.node, layer.input
    assert stored is not None and grid is not None
    outputs, count, *kernel = stored.shape
    strides, gaps = (list(attribute(node, name, [1] * len(kernel))) for name in ("strides", "dilations"))
    pads, stride = list(attribute(node, "pads", [0] * 2 * len(kernel))), strides[-1]
    before, after = dims(source) or [None], dims(layer.output) or [None]
    if (
        stride != 2
        or gaps[-1] != 1
        or attribute(node, "auto_pad", "NOTSET") != "NOTSET"
        or not before[-1]
        or not after[-1]
    ):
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
    ones = _selection(edit, layer, picks.reshape(-1, count, *flat, stride))
    spread = {"strides": [*flat, stride], "pads": [0] * (2 * len(kernel) - 1) + [blocks * stride - before[-1]]}
    folded = edit.add("Conv", [source, ones], spread, before=node, like=source)
    assert folded.shape is not None
    folded.shape[1], folded.shape[-1] = 2 * stride * count, blocks
    pads[len(kernel) - 1], pads[-1] = -first, after[-1] - blocks + last
    edit.set_attributes(node, strides=[*strides[:-1], 1], pads=pads, kernel_shape=None)
    edit.set_input(node, 0, edit.pair(folded, grid.full, Origin("target", layer.name)))
    set_weight(edit, layer, Stored(ir.Tensor(weights.reshape(outputs, -1, *weights.shape[4:])), stored.grid))
    return True


def _selection(edit: Edit, layer: Layer, picks: Array) -> ir.Value:
    """Weights of 0 and 1. A Conv picks channels where they lie; a Gather would have their layout changed twice."""
    assert layer.input_grid is not None
    ones = Stored(ir.Tensor(picks), Grid.of(INT8, layer.input_grid.scale.dtype.type(1)))
    return edit.stored(ones, layer.node, f"{layer.name}_channels")
