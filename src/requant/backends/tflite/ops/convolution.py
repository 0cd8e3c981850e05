"""Conv and ConvTranspose, in one or two dimensions."""

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.builder import grown
from requant.backends.tflite.kernels import Padding
from requant.backends.tflite.model import Shape, Tensor
from requant.backends.tflite.translation import Translation
from requant.backends.tflite.weights import channel_bias, parameters
from requant.backends.tflite.windows import image, image_order, image_shape, padded, slides
from requant.grid import Array
from requant.kernels.layer import Layer
from requant.ops.geometry import Window

_STAND_IN = 13


def _conv(t: Translation, node: ir.Node) -> None:
    layer, shape = Layer(node), image_shape(t, t.shape_of(node.outputs[0]))
    sizes = t.fixed(t.shape_of(layer.weight))
    depthwise = layer.groups > 1 and sizes[1] == 1
    kind, perm = ("DEPTHWISE_CONV_2D", (1, 2, 3, 0)) if depthwise else ("CONV_2D", (0, 2, 3, 1))
    blocks = 1 if depthwise or t.dialect.grouped_convs else layer.groups
    given = parameters(t, layer, kind, lambda weight: _block_diagonal(_two_dimensional(weight).transpose(perm), blocks))
    window = slides(t, node)
    x, options = padded(t, image(t, t.operand(layer.input, given.grid)), window)
    options |= {"dilationHFactor": window[0].dilation, "dilationWFactor": window[1].dilation}
    options |= {"depthMultiplier": sizes[0] // layer.groups} if depthwise else given.options(t)
    _give(t, layer, t.add(kind, [x, given.weight, given.bias], shape, given.grid, **options), len(sizes))


def _conv_transpose(t: Translation, node: ir.Node) -> None:
    layer, shape = Layer(node), image_shape(t, t.shape_of(node.outputs[0]))
    rank, window = len(t.fixed(t.shape_of(layer.weight))), Window.of(node)
    strides, dilations = (1, *window.strides)[-2:], (1, *window.dilations)[-2:]
    given = parameters(t, layer, "TRANSPOSE_CONV", lambda weight: _dense(weight, layer.groups, dilations))
    x = image(t, t.operand(layer.input, given.grid))
    # The sizes that follow grow by a stride with each step of the input's, so one stands in for any symbol.
    sizes = [size if isinstance(size, int) else _STAND_IN for size in x.shape[1:3]]
    reaches = t.fixed(given.weight.shape[1:3])
    whole = [(size - 1) * stride + reach for size, stride, reach in zip(sizes, strides, reaches, strict=True)]
    counts, fronts = _crops(t, window, whole, shape[1:3])
    same = all(
        count == size * stride and front == max(full - count, 0) // 2
        for size, stride, count, front, full in zip(sizes, strides, counts, fronts, whole, strict=True)
    )
    made = counts if same else [max(full, at + count) for full, at, count in zip(whole, fronts, counts, strict=True)]
    if window.output_shape is not None:
        t.fixed(x.shape[1:3])
    if min(fronts) < 0 or any(size >= full + stride for size, full, stride in zip(made, whole, strides, strict=True)):
        raise t.unsupported("its output is larger than its strides reach")
    more = [size - count for size, count in zip(made, counts, strict=True)]
    uncropped = [shape[0], grown(shape[1], more[0]), grown(shape[2], more[1]), shape[3]]
    if all(isinstance(size, int) for size in x.shape):
        output_shape = t.indices(uncropped)
    else:
        offsets = [full - size * stride for full, size, stride in zip(made, sizes, strides, strict=True)]
        output_shape = t.stretched(x, [1, *strides, 0], [0, *offsets, *t.fixed(shape[3:])])
    options = {"padding": int(Padding.SAME if same else Padding.VALID), "strideH": strides[0], "strideW": strides[1]}
    inputs = [output_shape, given.weight, x, given.bias]
    y = t.add("TRANSPOSE_CONV", inputs, uncropped, given.grid or x.dtype, **options, **given.options(t))
    if made != counts:
        y = t.slice(y, [slice(None), *(slice(at, at - n or None) for at, n in zip(fronts, more, strict=True))], shape)
    _give(t, layer, y, rank)


def _crops(t: Translation, window: Window, whole: list[int], declared: Shape) -> tuple[list[int], list[int]]:
    """How many rows and columns of the whole result are kept, and how many are dropped in front of them."""
    fronts, backs, extras = (
        np.array([0, *part][-2:]) for part in (*np.reshape(window.pads, (2, -1)), window.output_padding)
    )
    fixed = window.same or all(isinstance(size, int) for size in declared)
    counts = t.fixed(declared) if fixed else (whole + extras - fronts - backs).tolist()
    return counts, fronts.tolist() if window.explicit else [
        window.split(max(int(n), 0))[0] for n in whole + extras - counts
    ]


def _two_dimensional(weight: Array) -> Array:
    return weight[:, :, None] if weight.ndim == 3 else weight


def _dense(weight: Array, groups: int, dilations: tuple[int, ...]) -> Array:
    """OHWI. The kernel knows neither groups nor dilation, so zeros stand for both."""
    grouped = np.concatenate([block.transpose(1, 2, 3, 0) for block in np.split(_two_dimensional(weight), groups)])
    reaches = [(size - 1) * dilation + 1 for size, dilation in zip(grouped.shape[1:3], dilations, strict=True)]
    spread = np.zeros((len(grouped), *reaches, grouped.shape[3]), weight.dtype)
    spread[:, :: dilations[0], :: dilations[1]] = grouped
    return _block_diagonal(spread, groups)


def _block_diagonal(weight: Array, groups: int) -> Array:
    """An OHWI weight in groups, as one whose every output reads all inputs."""
    if groups == 1:
        return weight
    blocks, width = np.split(weight, groups), weight.shape[3]
    gaps = [(group * width, (groups - 1 - group) * width) for group in range(groups)]
    return np.concatenate([np.pad(block, [(0, 0)] * 3 + [gap]) for block, gap in zip(blocks, gaps, strict=True)])


def _give(t: Translation, layer: Layer, y: Tensor, rank: int) -> None:
    if channel_bias(layer) is None:
        y = t.binary("ADD", y, t.place(t.operand(layer.bias_value, None)))
    t.give(layer.node, y, image_order(rank))


TABLE = {"Conv": _conv, "ConvTranspose": _conv_transpose}
