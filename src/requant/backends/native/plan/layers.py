"""The step of a convolution or a matrix product: its settings, its blocks, and the memory that the tuned kernels need.

Nothing here depends on the instruction set. The sizes are bounds that hold for every one in c/tuned.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from requant.backends.native.legalize.layers import centered_rows
from requant.backends.native.plan.epilogues import Epilogue
from requant.backends.native.plan.facts import Facts
from requant.backends.native.plan.memory import aligned
from requant.backends.native.plan.stages import type_suffix
from requant.backends.native.plan.steps import Base, Operand, Step, Struct, Style
from requant.grid import Array
from requant.program.ir import FLOAT, Operator, Tensor
from requant.program.ops import Conv, Kind, Pool
from requant.program.sizes import Size, ceil_div, chosen, flag, is_fixed, larger, product, smaller, typical

_VECTOR = 16
"""The channels in the widest vector of sums."""
PANEL = 64
_CACHED_BYTES = 24 << 10
"""Of a block's input and output, so that they stay in the first cache."""
_WINOGRAD_BYTES = 5 << 20
"""Transformed weights are eight times as large. Beyond this they come from memory, and gain nothing."""


class Slide(NamedTuple):
    """See `rq_slide`."""

    size: Size
    outputs: Size
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: Size = 0
    overhangs: bool = False
    """Whether the last window may pass the end."""

    def reach(self, outputs: Size) -> Size:
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.pad, self.size) == (1, 1, 0, self.outputs)


def slides_of(operator: Operator, op: Conv | Pool) -> list[Slide]:
    x, result, window = operator.inputs[0], operator.outputs[0], op.window
    kernel = op.size if isinstance(op, Pool) else operator.inputs[1].sizes[1:3]
    slides = list(map(Slide, x.shape[1:3], result.shape[1:3], kernel, window.strides, window.dilations))
    for at, slide in enumerate(slides):
        spare = slide.reach(slide.outputs) - slide.size
        front, back = window.pads[at] if window.pads else (larger(spare, 0) // 2, slide.taps - 1)
        slides[at] = slide._replace(pad=front, overhangs=spare > front if is_fixed([spare]) else back > 0)
    return slides


def window_fields(y: Slide, x: Slide) -> dict[str, Any]:
    names = "size count taps stride dilation pad".split()
    return {"y": dict(zip(names, y, strict=False)), "x": dict(zip(names, x, strict=False))}


class PackedWeights:
    """Hands out the memory that a library packs its weights into as it loads."""

    def __init__(self) -> None:
        self._layers: dict[object, tuple[Struct, int]] = {}
        self._scratch = 0

    def reserve(self, step: Step, settings: Struct, size: int) -> Struct:
        """Steps with the same layer and layout, as those of a recurrent one are, share their settings."""
        assert step.output is not None
        values = [*(x.constant for x in step.inputs[1:]), *settings.fields.values()]
        contents = (hashlib.sha256(x.tobytes()).digest() if isinstance(x, np.ndarray) else str(x) for x in values)
        key = step.kernel, step.inputs[0].pitch, step.output.pitch, step.output.dtype, step.share, *contents
        self._scratch = max(self._scratch, 384 * settings.fields.get("most_steps", 0))
        return self._layers.setdefault(key, (settings, aligned(size)))[0]

    def finish(self) -> int:
        """Set each layer's place, and give the total size."""
        end = aligned(self._scratch)
        for settings, size in self._layers.values():
            settings.fields["packed"], end = end, end + size
        return end


@dataclass
class _Layer:
    images: Size
    y: Slide
    x: Slide
    inputs: int
    outputs: int
    groups: int
    weights: Array | None
    """int8 or float. None if they are computed at run time."""
    channels: dict[str, Array | None]
    """The fields of `rq_layer` that have a value for each output channel."""
    fold: int = 1

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps


def layer_step(
    operator: Operator,
    epilogue: Epilogue,
    operands: list[Operand],
    facts: Facts,
    packed: PackedWeights,
    style: Style,
    *,
    folds: bool,
) -> Step:
    """`operands` are the input, the weights if they are not a layer's constant, and the output."""
    source, weight = operator.inputs[:2]
    layer, depthwise = _read(operator, epilogue), operator.kind == Kind.DEPTHWISE_CONV
    step = Step(operator.node, operator.node_type, images=layer.images, output=operands[-1])
    step.kernel = ("depthwise" if depthwise else "conv") + (type_suffix(source) or "_f32" + type_suffix(weight))
    step.rows, step.channels = layer.y.outputs * layer.x.outputs, layer.outputs
    step.band, step.share = step.rows, step.channels
    if style.tuned and folds and not depthwise and not operator.inputs[3:]:
        step.unfit = _fold_pixels(layer, source, operands[-1])
    if layer.weights is None:
        step.inputs = [operands[0], replace(operands[1], pitch=layer.outputs * operands[1].pitch * (layer.images != 1))]
    else:
        step.inputs = [operands[0], Operand(Base.CONSTANT, layer.weights.dtype, 0, 0, constant=layer.weights)]
    fields: dict[str, Any] = {
        "window": window_fields(layer.y, layer.x),
        "inputs": layer.inputs,
        "outputs": layer.outputs,
    }
    fields |= {"groups": layer.groups, "fold": layer.fold, "output_zero": epilogue.zero, **layer.channels}
    fields["input_zero"] = zero = int(source.grid.zero_point) if source.grid else 0
    step.settings = Struct("rq_layer", fields)
    if not style.tuned:
        return step
    fields["highest_input"] = max(facts.highest.get(source, 255), zero)
    fields["padded"] = any(slide.pad or slide.overhangs for slide in (layer.y, layer.x))
    fields["free_width"] = not is_fixed([layer.x.size])
    if depthwise:
        size = _tune_depthwise(step, layer)
    else:
        fields["winograd"] = _suits_winograd(operator, layer)
        size = _tune_conv(step, layer, fields)
    if step.inputs[1].base is Base.CONSTANT and not step.inputs[1].pitch:
        step.settings = packed.reserve(step, step.settings, size)
    else:
        fields["packed"], step.scratch_bytes = aligned(step.scratch_bytes), aligned(step.scratch_bytes) + size
    return step


def _read(operator: Operator, epilogue: Epilogue) -> _Layer:
    (source, weight), result, op = operator.inputs[:2], operator.outputs[0], operator.op
    inputs, outputs = int(source.shape[-1]), int(result.shape[-1])
    images = product(weight.shape[:-2]) if operator.kind == Kind.MATMUL else 1
    rows = product(result.shape[:-1]) if images == 1 else result.shape[-2]
    y, x = Slide(rows, rows), Slide(1, 1)
    groups = inputs if operator.kind == Kind.DEPTHWISE_CONV else inputs // int(weight.shape[-1])
    if isinstance(op, Conv):
        slides = slides_of(operator, op)
        if operator.kind == Kind.DEPTHWISE_CONV or not all(slide.is_pointwise for slide in slides):
            images, (y, x) = source.shape[0], slides
        # Blocks are whole rows, so a sequence stands upright. The depthwise kernel wants long rows instead.
        along, across = (x, y) if operator.kind == Kind.CONV else (y, x)
        if across.is_pointwise and across.size == 1:
            y, x = (along, across) if operator.kind == Kind.CONV else (across, along)
    weights, zeros = None, np.zeros(outputs, np.int8)
    if weight.grid is not None:
        shift = weight.grid.storage.lowest + 128
        zeros = np.broadcast_to(weight.grid.zero_point - shift, outputs).astype(np.int8)
    if operator.kind != Kind.MATMUL:
        weights = (weight.data ^ 128).view(np.int8) if weight.dtype == np.uint8 else weight.data
    return _Layer(images, y, x, inputs, outputs, groups, weights, _channel_fields(operator, epilogue, zeros))


def _channel_fields(operator: Operator, epilogue: Epilogue, zeros: Array) -> dict[str, Array | None]:
    """Only the sums of bytes start from their bias, if it is integers. The others add it in float."""
    source, count = operator.inputs[0], len(zeros)
    bias = np.zeros(count) if operator.kind == Kind.MATMUL else operator.inputs[2].data
    fields: dict[str, Array | None] = {"weight_zeros": zeros if zeros.any() else None}
    fields["scales"] = epilogue.scales.astype(FLOAT)
    is_real = any(x.is_float for x in operator.inputs[2:3])
    if source.dtype == np.uint8 and not is_real:
        fields["bias"], bias = bias.astype(np.int32) if bias.any() else None, np.zeros(count)
    if epilogue.output.is_float:
        return fields | {"offsets": (bias if is_real else bias * epilogue.scales).astype(FLOAT)}
    fields["negative_scales"] = None if epilogue.slopes is None else (epilogue.scales * epilogue.slopes).astype(FLOAT)
    for name, limits, idle in (("lows", epilogue.lows, 0), ("highs", epilogue.highs, 255)):
        fields[name] = np.broadcast_to(limits, count).astype(np.uint8) if (limits != idle).any() else None
    return fields


def _fold_pixels(layer: _Layer, source: Tensor, after: Operand) -> Size:
    """With few output channels, neighbouring pixels become one, so that their channels fill a vector. It gives how
    many pixels that leaves over, which only a free size can make other than 0."""
    upright = layer.x.outputs == 1 and layer.x.is_pointwise
    along, dense = layer.y if upright else layer.x, after.pitch == layer.outputs * after.step
    if layer.weights is None or source.dtype != np.uint8 or layer.groups > 1 or along.dilation > 1 or not dense:
        return 0
    # In a first layer the windows overlap so much that a second vector costs less than the loads that it saves.
    lanes = _VECTOR * (2 if layer.inputs <= 4 and along.taps > along.stride else 1)
    fold = next(n for n in range(max(lanes // layer.outputs, 1), 0, -1) if typical(along.outputs) % n == 0)
    if fold == 1:
        return 0
    left_over, reach = along.outputs % fold, int(along.reach(fold))
    weights = layer.weights.reshape(layer.outputs, -1, along.taps, layer.inputs)
    zeros = layer.channels["weight_zeros"]
    folded = np.zeros((fold, *weights.shape[:2], reach, layer.inputs), np.int8)
    folded += 0 if zeros is None else zeros[:, None, None, None]
    for place in range(fold):
        folded[place, :, :, place * along.stride :][:, :, : along.taps] = weights
    along = along._replace(outputs=along.outputs // fold, taps=reach, stride=along.stride * fold)
    layer.y, layer.x = (along, layer.x) if upright else (layer.y, along)
    layer.weights, layer.outputs, layer.fold = folded, layer.outputs * fold, fold
    layer.channels = {
        name: None if values is None else np.tile(values, fold) for name, values in layer.channels.items()
    }
    return left_over


def _suits_winograd(operator: Operator, layer: _Layer) -> bool:
    """See c/tuned/winograd.c. The largest gain of the weights' transform is 144."""
    shaped = all(
        (slide.taps, slide.stride, slide.dilation) == (3, 1, 1) and typical(slide.outputs) >= 8
        for slide in (layer.y, layer.x)
    )
    sized = min(layer.inputs, layer.outputs) >= 16 and 72 * layer.inputs * layer.outputs <= _WINOGRAD_BYTES
    if not (shaped and sized and layer.groups == 1 and operator.inputs[0].dtype == np.uint8) or operator.inputs[3:]:
        return False
    rows = centered_rows(operator)
    largest = max(rows.clip(min=0).sum(1, dtype=np.int64).max(), -rows.clip(max=0).sum(1, dtype=np.int64).min())
    return bool(255 * largest < 2**25 and 144 * int(np.abs(rows).max()) < 2**15)


def _rows_in_band(count: Size, width: Size, pixels: Size, multiple: int = 1) -> Size:
    """For about so many pixels. There is one band or an even number, so that two threads get the same."""
    pairs = larger((count * width + pixels - 1) // (2 * larger(pixels, 1)), 1)
    return smaller(aligned(ceil_div(count, chosen(count * width - pixels, 2 * pairs, 1)), multiple), count)


def _tune_conv(step: Step, layer: _Layer, fields: dict[str, Any]) -> int:
    """Set the blocks and the scratch memory, and give the size of the packed weights."""
    y, x, size = layer.y, layer.x, step.inputs[0].step
    depth, outputs = layer.inputs // layer.groups, aligned(layer.outputs, _VECTOR)
    pixel_bytes = layer.inputs * size * y.stride * x.stride + layer.outputs
    weight_bytes, area = layer.taps * depth * layer.outputs, y.outputs * x.outputs
    pixels: Size = max(_CACHED_BYTES // pixel_bytes, 96 if weight_bytes < 1 << 18 and layer.taps == 1 else 200)
    if layer.outputs < 4 * PANEL:
        pixels = chosen(area - 47, smaller(pixels, area // 2), pixels)
    rows = _rows_in_band(y.outputs, x.outputs, pixels, 24 if x.outputs == 1 else 1)
    if fields["winograd"]:
        rows = _rows_in_band(y.outputs, x.outputs, larger(4 * x.outputs, 448), 4)
    rows = y.outputs if layer.weights is None else larger(rows, 0)
    step.band = rows * x.outputs * layer.fold
    if layer.fold == 1 and layer.weights is not None:
        step.share = chosen(8 * rows - y.outputs * layer.images, min(PANEL, layer.outputs), layer.outputs)
    band_bytes = y.reach(rows) * x.reach(x.outputs) * layer.inputs * max(size, 2)
    step.scratch_bytes = (48 << 10) * (size == 2) + 4 * aligned(step.band, 16) + 256 + band_bytes
    spanned = min(layer.groups, -(-PANEL * layer.groups // layer.outputs) + 1) * depth
    steps = fields["most_steps"] = layer.taps * (spanned if size == 4 else -(-spanned // 2))
    step.scratch_bytes += aligned(8 * steps + 4) * fields["free_width"]
    packed = 128 + outputs // _VECTOR * (1536 + 8 * steps) + 4 * outputs * steps
    if fields["winograd"]:
        tiles = 36 * (36 * aligned(2 * layer.inputs) + 64 + 44 * 256 + 64)
        step.scratch_bytes = larger(
            step.scratch_bytes, 256 + tiles + (aligned(rows, 4) + 2) * (x.outputs + 6) * layer.inputs
        )
        packed += 72 * outputs * aligned(layer.inputs, 2)
    return packed


def _tune_depthwise(step: Step, layer: _Layer) -> int:
    y, x = layer.y, layer.x
    pixel_bytes = layer.inputs * (1 + y.stride * x.stride)
    cached = larger(2 * _CACHED_BYTES // pixel_bytes // larger(x.outputs, 1), 8)
    rows = _rows_in_band(y.outputs, 1, smaller(cached, y.outputs // 2 + 8 * flag(8 - y.outputs)), 4)
    step.band = rows * x.outputs
    if layer.inputs > 4 * PANEL:
        step.share = PANEL
    bundles, widest = -(-y.taps // 2), PANEL if layer.inputs > 4 * PANEL else max(layer.inputs, PANEL)
    # A stretch of a row passes 20 KiB by at most four units of 1,024 values, and by the window.
    step.scratch_bytes = (20 << 10) + bundles * 4 * (4096 * x.stride + widest * (x.reach(1) + 8 * x.stride) + 256)
    values = max(aligned(layer.inputs), 1024)
    return 256 + values * (24 + 4 * 4 * bundles * x.taps)
