"""Part two products whose sum would saturate.

The kernels add the products of each two neighbouring input channels. Where that sum may leave 16 bits, the layer reads
the second channel once more, beside a weight of zero. One product always fits, and no value changes.
"""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, computed
from requant.graph.edit import Edit
from requant.graph.lifted import Origin
from requant.graph.nodes import attribute
from requant.grid import INT8, Array, Grid
from requant.kernels.layer import Layer
from requant.passes.job import Job

CHANNEL_BLOCK = 4
"""Kernels take this many channels at a time."""


def inner_axis(layer: Layer) -> int:
    return 0 if layer.weight_axis else 1


def channel_axis(layer: Layer) -> int:
    return -1 if layer.op == "MatMul" else 0 if attribute(layer.node, "transA") else 1


def repeat_channels(job: Job, layers: list[Layer], pairs: Array) -> None:
    """The layers read one tensor, and all take its longer form, which fills its last block of channels."""
    first = layers[0]
    assert first.stored is not None
    count = first.stored.shape[inner_axis(first)]
    wanted = 2 * pairs.size + -(count + 2 * pairs.size) % CHANNEL_BLOCK
    whole = wanted > count // 2
    moved = np.arange(1, count, 2) if whole else 2 * pairs + 1
    repeated = np.arange(count) if whole else np.resize(np.repeat(moved, 2), wanted)
    # After an odd count, the first new channel shares a sum with the last old one, so it gets the zero.
    places = count + (moved if whole else count % 2 + 2 * np.arange(moved.size))
    longer = None
    for layer in layers:
        # The sums are the same, but the reference adds them in float32, and in another order.
        if edit := job.editor.bounded("avoid-saturation", layer.node, f"reads {repeated.size} channels twice"):
            longer = longer or _with_repeats(edit, layer, None if whole else repeated, count)
            edit.set_input(layer.node, 0, longer)
            edit.set_constant(layer.node, 1, _with_moved_rows(layer, moved, places, count + repeated.size))


def _with_repeats(edit: Edit, layer: Layer, repeated: Array | None, count: int) -> ir.Value:
    """The layer's input, followed by these of its channels, or by all."""
    grid, node, source, axis = layer.input_grid, layer.node, layer.input, channel_axis(layer)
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
        again = rounded("Conv", [source, selection(edit, layer, picks)], repeated.size)
    else:
        again = rounded("Gather", [source, edit.constant(repeated, f"{layer.name}_channels")], repeated.size)
    return rounded("Concat", [source, again], count + repeated.size)


def _with_moved_rows(layer: Layer, moved: Array, places: Array, count: int) -> Stored:
    stored, inner = layer.stored, inner_axis(layer)
    assert stored is not None
    shape = tuple(count if axis == inner else size for axis, size in enumerate(stored.shape))

    def codes() -> Array:
        wide = np.zeros(shape, np.int8)
        rows = np.moveaxis(wide, inner, 0)
        rows[: stored.shape[inner]] = np.moveaxis(stored.codes(), inner, 0)
        rows[places], rows[moved] = rows[moved], 0
        return wide

    return Stored(computed(codes, np.int8, shape), stored.grid)


def selection(edit: Edit, layer: Layer, picks: Array) -> ir.Value:
    """Weights of 0 and 1. A Conv picks channels where they lie; a Gather would have their layout changed twice."""
    assert layer.input_grid is not None
    ones = Stored(ir.Tensor(picks), Grid.of(INT8, layer.input_grid.scale.dtype.type(1)))
    return edit.stored(ones, layer.node, f"{layer.name}_channels")
