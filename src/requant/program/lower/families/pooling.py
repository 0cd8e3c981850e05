"""Pools with a window. Global ones are reductions."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute, is_read
from requant.grid import INT16, Array, Grid
from requant.ops.depthwise import averaging_weights
from requant.ops.geometry import Window
from requant.passes.legalize.edges import widened
from requant.program.ir import FLOAT, Tensor
from requant.program.lower.translation import Translation
from requant.program.lower.weights import coded, own_weight_type
from requant.program.lower.windows import Slide, is_same_or_none, layout_of, slides, window_of
from requant.program.ops import Conv, Kind, Pool
from requant.program.sizes import Formula


def _max_pool(t: Translation, node: ir.Node) -> None:
    window = slides(t, node)
    if any(slide.dilation > 1 for slide in window) or any(map(is_read, node.outputs[1:])):
        raise t.unsupported("kernels have no output of indices, and dilation needs fixed sizes")
    (view,) = t.shared(Kind.MAX_POOL, node.inputs[0])
    layout = layout_of(t)
    t.give(node, _pooled(t, node, Kind.MAX_POOL, layout.image(t, view)), layout.order(view.rank))


def _average_pool(t: Translation, node: ir.Node) -> None:
    source, layout, window = node.inputs[0], layout_of(t), slides(t, node)
    layout.shape(t, t.shape_of(node.outputs[0]))
    counts_padding = bool(attribute(node, "count_include_pad")) and any(slide.pads != (0, 0) for slide in window)
    unpadded = all(slide.needed == (0, 0) for slide in window)
    dilated = any(slide.dilation > 1 for slide in window)
    pads_itself = t.capabilities.any_padding or is_same_or_none(window)
    native = not dilated and (unpadded or (pads_itself and not counts_padding))
    pool, mean = t.plan(Kind.AVERAGE_POOL, source), t.plan(Kind.MEAN, source)
    if native and (pool is not None or t.capabilities.float_sums):
        y = _pooled(t, node, Kind.AVERAGE_POOL, layout.image(t, t.operand(source, pool)))
    elif unpadded and mean is not None and all(slide.kernel == slide.size for slide in window):
        y = t.reduce(Kind.MEAN, layout.image(t, t.operand(source, mean)), range(4)[layout.spatial], mean)
    else:
        divisors = _divisors(t, Window.of(node), window)
        divisors = divisors.reshape(layout.arranged(1, 1, *divisors.shape))
        grid = t.plan(Kind.DEPTHWISE_CONV, source) if divisors.min() == divisors.max() else None
        if grid is None and t.wanted is not None and (x := t.finer(layout.image(t, t.view(source)))) is not None:
            fine = t.wanted if t.wanted.storage == INT16 else widened(t.wanted, INT16, t.job.target)
            y = t.weighted(_summed(t, node, x, divisors, fine), divisors.max() / divisors, fine)
        else:
            x = layout.image(t, t.operand(source, grid))
            in_float = native and grid is None
            y = _pooled(t, node, Kind.AVERAGE_POOL, x) if in_float else _summed(t, node, x, divisors, grid)
    t.give(node, y, layout.order(t.view(source).rank))


def _pooled(t: Translation, node: ir.Node, kind: Kind, x: Tensor) -> Tensor:
    window, layout = slides(t, node), layout_of(t)
    op = Pool(kind, window_of(window, layout), (window[0].kernel, window[1].kernel))
    return t.add(op, [x], layout.shape(t, t.shape_of(node.outputs[0])))


def _divisors(t: Translation, window: Window, ways: Sequence[Slide]) -> Array:
    """How many elements each window counts."""
    counts = [
        np.array([slide.kernel])
        if slide.needed == (0, 0) or (window.counts_padding and isinstance(slide.size, Formula))
        else window.divisors(axis, *t.fixed([slide.size, slide.count]))
        for axis, slide in enumerate(ways, len(window.kernel) - 2)
    ]
    return np.outer(*counts)


def _summed(t: Translation, node: ir.Node, x: Tensor, divisors: Array, grid: Grid | None) -> Tensor:
    """A depthwise convolution with ones rescales, and counts its padding. The pooling kernel does neither."""
    window, layout, shape = slides(t, node), layout_of(t), t.shape_of(node.outputs[0])
    codes, _ = averaging_weights(t.fixed(shape[1:2])[0], Window.of(node))
    ones, zeros = codes.reshape(1, window[0].kernel, window[1].kernel, -1).astype(np.int16), np.zeros(len(codes))
    if grid is None or x.grid is None:
        weight, bias = t.constant(ones.astype(FLOAT)), t.constant(zeros.astype(FLOAT))
    else:
        share = Grid.of(own_weight_type(t, grid.storage), 1 / divisors.max())
        given = coded(t, x.grid.step, grid, lambda: ones, share, zeros, Kind.DEPTHWISE_CONV)
        weight, bias = given.weight, given.bias
    y = t.add(Conv(Kind.DEPTHWISE_CONV, window_of(window, layout)), [x, weight, bias], layout.shape(t, shape), grid)
    return y if grid is not None else t.binary(Kind.MUL, y, 1 / divisors)


TABLE = {"MaxPool": _max_pool, "AveragePool": _average_pool}
