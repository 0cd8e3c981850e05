"""Conv and ConvTranspose, in one or two dimensions."""

import numpy as np
import onnx_ir as ir

from requant.analysis.dynamic import has_run_time_scale
from requant.grid import Array
from requant.kernels.layer import Layer
from requant.ops.geometry import Window
from requant.program.ir import Tensor
from requant.program.lower.translation import Translation
from requant.program.lower.weights import Parameters, parameters
from requant.program.lower.windows import ImageLayout, layout_of, slides, window_of
from requant.program.ops import Conv, Kind, TransposedConv
from requant.program.sizes import Shape

_STAND_IN = 13


def _conv(t: Translation, node: ir.Node) -> None:
    layer, layout = Layer(node), layout_of(t)
    shape, sizes = layout.shape(t, t.shape_of(node.outputs[0])), t.fixed(t.shape_of(layer.weight))
    depthwise = layer.groups > 1 and sizes[1] == 1 and not has_run_time_scale(layer.input)
    kind, perm = (Kind.DEPTHWISE_CONV, (1, 2, 3, 0)) if depthwise else (Kind.CONV, (0, 2, 3, 1))
    blocks = 1 if depthwise or t.capabilities.grouped_convs else layer.groups
    given = parameters(t, layer, kind, lambda weight: _block_diagonal(_two_dimensional(weight).transpose(perm), blocks))
    op = Conv(kind, window_of(slides(t, node), layout), sizes[0] // layer.groups if depthwise else 1)
    x = layout.image(t, given.input(t, layer))
    _give(t, layer, given, t.add(op, [x, *given.operands], shape, given.holds), layout)


def _conv_transpose(t: Translation, node: ir.Node) -> None:
    layer, layout, window, declared = Layer(node), layout_of(t), Window.of(node), t.shape_of(node.outputs[0])
    shape, spatial = layout.shape(t, declared), layout.spatial
    t.fixed(t.shape_of(layer.weight))
    strides, dilations = (1, *window.strides)[-2:], (1, *window.dilations)[-2:]
    given = parameters(t, layer, Kind.TRANSPOSED_CONV, lambda weight: _dense(weight, layer.groups, dilations))
    x = layout.image(t, t.operand(layer.input, given.plan))
    # The sizes that follow grow by a stride with each step of the input's, so one stands in for any symbol.
    sizes = np.array([size if isinstance(size, int) else _STAND_IN for size in x.shape[spatial]])
    whole = (sizes - 1) * strides + t.fixed(given.weight.shape[1:3])
    counts, fronts = map(np.array, _crops(t, window, whole.tolist(), shape[spatial]))
    same = (counts == sizes * strides).all() and (fronts == np.maximum(whole - counts, 0) // 2).all()
    # A kernel that cannot crop so writes the whole result, and a slice follows.
    cropped = fronts if same or t.capabilities.any_padding else np.zeros_like(fronts)
    made = counts if cropped is fronts else np.maximum(whole, fronts + counts)
    if window.output_shape is not None:
        t.fixed(x.shape[spatial])
    if fronts.min() < 0 or (made >= whole + strides).any():
        raise t.unsupported("its output is larger than its strides reach")
    more = (made - counts).tolist()
    uncropped = layout.arranged(*declared[:2], *(size + n for size, n in zip(shape[spatial], more, strict=True)))
    if all(isinstance(size, int) for size in x.shape):
        output_shape = t.indices(t.fixed(uncropped))
    else:
        offsets = layout.arranged(0, *t.fixed(declared[1:2]), *(made - sizes * strides).tolist())
        output_shape = t.stretched(x, layout.arranged(1, 0, *strides), offsets)
    rows, columns = zip(cropped.tolist(), (whole - cropped - made).tolist(), strict=True)
    op = TransposedConv((strides[0], strides[1]), (rows, columns), layout.channels_first)
    y = t.add(op, [x, given.weight, given.bias, output_shape], uncropped, given.holds)
    if any(more):
        cuts = (slice(at, at - count or None) for at, count in zip(fronts.tolist(), more, strict=True))
        y = t.slice(y, layout.arranged(slice(None), slice(None), *cuts), shape)
    _give(t, layer, given, y, layout)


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


def _give(t: Translation, layer: Layer, given: Parameters, y: Tensor, layout: ImageLayout) -> None:
    if not given.holds_bias and layer.bias_value is not None:
        bias = t.place(t.operand(layer.bias_value, None))
        y = t.binary(Kind.ADD, y, t.reshape(bias, (*bias.shape, 1, 1)) if layout.channels_first else bias)
    t.give(layer.node, y, layout.order(len(t.shape_of(layer.weight))))


TABLE = {"Conv": _conv, "ConvTranspose": _conv_transpose}
