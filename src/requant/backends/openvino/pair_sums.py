"""Keep 16-bit pair sums from saturating on a target that has no unsigned weights to fall back on.

The kernels add the products of each two neighbouring input channels. Where that sum may saturate, the layer reads
the second channel once more, beside a weight of zero. One product always fits, and no value changes.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from requant.analysis.ranges import Ranges
from requant.analysis.saturation import PairSums, largest_code
from requant.graph.constants import Stored, computed
from requant.graph.edit import Edit
from requant.graph.lifted import Origin
from requant.graph.nodes import attribute, dims, name_of
from requant.grid import INT8, Array, Grid
from requant.ops.geometry import Window
from requant.ops.layers import Layer
from requant.passes.job import Job
from requant.passes.legalize.saturation import exposed_layers
from requant.record import Finding
from requant.runtimes.observe import observe

_CHANNEL_BLOCK = 4
"""Kernels take this many channels at a time."""


def _inner_axis(layer: Layer) -> int:
    return 0 if layer.weight_axis else 1


def _channel_axis(layer: Layer) -> int:
    return -1 if layer.op == "MatMul" else 0 if attribute(layer.node, "transA") else 1


def separate_products(job: Job) -> None:
    if not job.target.saturating_pairs or "uint8" in job.target.weight_types:
        return
    ranges, layers, watched, unsafe = Ranges(job.model), [], {}, {}
    for layer in exposed_layers(job):
        stored = layer.stored
        assert stored is not None
        if layer.groups > 1 or layer.weight_axis is None or stored.grid.zero_point.any():
            continue
        risks = PairSums(layer, largest_code(layer, ranges), stored.shape[_inner_axis(layer)])
        if not job.editor.options.exact:
            job.layers.guarded.add(layer.name)
        image = layer.op == "Conv" and stored.shape[1] < _CHANNEL_BLOCK  # its bright parts always saturate
        if risks.at_risk and image and _separate_strided(job, layer):
            continue
        layers.append(layer)
        if not risks.at_risk:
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


def _measured(job: Job, watched: dict[Layer, PairSums]) -> dict[Layer, Array]:
    if job.samples is None or not watched:
        return {}
    seen: dict[Layer, set[int]] = defaultdict(set)
    for tensors in observe(job.model, [layer.input for layer in watched], job.samples):
        for layer, risks in watched.items():
            assert layer.input_grid is not None
            codes = np.moveaxis(layer.input_grid.quantize(tensors[name_of(layer.input)]), _channel_axis(layer), 0)
            padding = np.full((len(codes), 1), layer.input_grid.zero_point, codes.dtype)
            seen[layer] |= {*risks.saturating(np.hstack([codes.reshape(len(codes), -1), padding]), seen[layer])}
    return {layer: np.array(list(pairs)) for layer, pairs in seen.items() if pairs}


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
            edit.set_constant(layer.node, 1, _with_moved_rows(layer, moved, places, count + repeated.size))


def _with_repeats(edit: Edit, layer: Layer, repeated: Array | None, count: int) -> ir.Value:
    """The layer's input, followed by these of its channels, or by all."""
    grid, node, source, axis = layer.input_grid, layer.node, layer.input, _channel_axis(layer)
    assert grid is not None and layer.stored is not None

    def rounded(op: str, inputs: list[ir.Value], channels: int) -> ir.Value:
        value = edit.at(node)[op](*inputs, like=source, **({} if op == "Conv" else {"axis": axis}))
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
    ones = _selection(edit, layer, picks.reshape(-1, count, *flat, stride))
    spread = {"strides": [*flat, stride], "pads": [0] * (2 * len(kernel) - 1) + [blocks * stride - before[-1]]}
    folded = edit.at(node).Conv(source, ones, like=source, **spread)
    assert folded.shape is not None
    folded.shape[1], folded.shape[-1] = 2 * stride * count, blocks
    pads[len(kernel) - 1], pads[-1] = -first, after[-1] - blocks + last
    edit.set_attributes(node, strides=[*strides[:-1], 1], pads=pads, auto_pad=None, kernel_shape=None)
    edit.set_input(node, 0, edit.pair(folded, grid.full, Origin("target", layer.name)))
    edit.set_constant(layer.node, 1, Stored(ir.Tensor(weights.reshape(outputs, -1, *weights.shape[4:])), stored.grid))
    return True


def _selection(edit: Edit, layer: Layer, picks: Array) -> ir.Value:
    """Weights of 0 and 1. A Conv picks channels where they lie; a Gather would have their layout changed twice."""
    assert layer.input_grid is not None
    ones = Stored(ir.Tensor(picks), Grid.of(INT8, layer.input_grid.scale.dtype.type(1)))
    return edit.stored(ones, layer.node, f"{layer.name}_channels")
