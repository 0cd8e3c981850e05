"""Write a ConvTranspose, which has no integer kernel, as a Conv with a group of channels for each output phase."""

import math

import numpy as np
import onnx_ir as ir

from requant.analysis.demands import demand_on
from requant.backends.onnxruntime.layout import stretched, to_channels_first, to_channels_last, transposed, with_tail
from requant.graph.constants import Stored
from requant.graph.edit import Edit
from requant.graph.lifted import grid_of
from requant.graph.nodes import count_along, name_of, producer_of, rank, sizes_of
from requant.kernels.layer import Layer, layers_of
from requant.ops.geometry import Window
from requant.passes.job import Job

_TO_THE_END = np.iinfo(np.int64).max


def expand_transposed_convs(job: Job) -> None:
    for layer in layers_of(job.model, "ConvTranspose"):
        stored, grid, node = layer.stored, grid_of(layer.input), layer.node
        if stored is None or stored.grid.storage.bits > 8 or layer.weight_scales is None or layer.bias() is None:
            continue
        reachable = "calibrate" in job.editor.options.allow if grid is None else job.target.takes_activation(grid)
        window = Window.of(node)
        plain = window.explicit and window.dense and layer.groups == 1
        if not (reachable and plain and rank(layer.input)):
            continue
        if (not job.support.picks_by_speed or _pays(job, layer, stored, window)) and (
            edit := job.editor.bounded("expand-conv", node)
        ):
            _expand(edit, layer, stored, window)


def _pays(job: Job, layer: Layer, stored: Stored, window: Window) -> bool:
    """A Conv that stays in float gains nothing, and neither does one that leaves most of a vector empty."""
    rounded = job.calibrates or bool(job.editor.options.scales) or demand_on(layer.output) is not None
    phases, run = math.prod(window.strides), stored.shape[1] * window.strides[-1]
    depth = stored.shape[0] * math.prod(stored.shape[2:]) / phases
    shuffles_well = phases == window.strides[-1] or job.support.costs.shuffles_well(run, depth)
    gains = shuffles_well and stored.shape[1] * phases >= job.support.costs.fewest_phase_channels
    return rounded and (gains or count_along(layer.input, slice(1, None)) < job.support.costs.negligible_values)


def _expand(edit: Edit, layer: Layer, stored: Stored, window: Window) -> None:
    node, (_, channels, *kernel) = layer.node, stored.shape
    count, at = len(kernel), edit.at(node, hint=layer.name)
    strides, extra, pads, phases = window.strides, window.output_padding, window.pads, math.prod(window.strides)
    taps = -(-np.array(kernel) // strides)
    # What the full convolution has beyond the output at each end: whole strides are never computed.
    excess = pads + np.concatenate([np.zeros(count, int), taps * strides - kernel - extra])
    exact_only = np.minimum(excess // np.tile(strides, 2), np.tile(taps - 1, 2))
    crops, conv_pads = excess - exact_only * np.tile(strides, 2), np.tile(taps - 1, 2) - exact_only
    inputs = [layer.input, edit.stored(_phase_weight(layer, stored, strides, taps), node, name_of(layer.weight))]
    if layer.bias_value is not None:
        bias = np.tile(np.asarray(layer.bias()), phases).astype(stored.grid.scale.dtype)
        inputs.append(edit.constant(bias, f"{layer.name}_bias"))
    batch, _, *spatial = sizes_of(layer.input)
    grown = (conv_pads[:count] + conv_pads[count:] - taps + 1).tolist()
    spatial = [size and size + more for size, more in zip(spatial, grown, strict=True)]
    product = at.Conv(*inputs, shape=[batch, phases * channels, *spatial], pads=conv_pads.tolist())
    producer_of(product).name = node.name
    blocks = to_channels_last(at, product)
    split = with_tail(at, blocks, count + 1, [*strides[:-1], strides[-1] * channels])
    interleaved = [0, *(axis for own in range(1, count + 1) for axis in (own, own + count))]
    pixels = stretched(at, transposed(at, split, interleaved), blocks, strides, channels)
    if crops.any():
        ends = [-int(crop) or _TO_THE_END for crop in crops[count:]]
        limits = crops[:count].tolist(), ends, range(1, count + 1)
        left = [n and n - int(a + b) for n, a, b in zip(sizes_of(pixels)[1:-1], crops, crops[count:], strict=False)]
        pixels = at.Slice(pixels, *limits, shape=[batch, *left, channels])
    edit.supersede(layer.output, to_channels_first(at, pixels))


def _phase_weight(layer: Layer, stored: Stored, strides: list[int], taps: np.ndarray) -> Stored:
    """From [in, out, k...] to [(phase..., out), in, taps...], with the taps reversed."""
    inputs, _, *kernel = stored.shape
    count, slots, grid = len(kernel), layer.slots, stored.grid
    padding = [(0, int(more)) for more in taps * strides - kernel]
    centered = np.pad(stored.centered(), [(0, 0), (0, 0), *padding])
    split = centered.reshape(*stored.shape[:2], *(size for pair in zip(taps, strides, strict=True) for size in pair))
    tap_axes, phase_axes = range(2, 2 + 2 * count, 2), range(3, 3 + 2 * count, 2)
    wide = np.flip(split, tuple(tap_axes)).transpose(*phase_axes, 1, 0, *tap_axes).reshape(-1, inputs, *taps)
    if not grid.per_tensor and slots is not None:
        slots = np.tile(slots, math.prod(strides))
        grid = grid.of_channels(slots).but(axis=0)
    codes = wide + grid.spread(grid.zero_point, wide.shape)
    return Stored(ir.Tensor(np.ascontiguousarray(codes).astype(grid.storage.dtype)), grid)
