"""Pools with a window. Global ones are reductions."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.model import FLOAT, Shape, Tensor
from requant.backends.tflite.translation import Translation
from requant.backends.tflite.weights import coded, own_weight_type
from requant.backends.tflite.windows import Slide, image, image_order, image_shape, own_padding, padded, slides
from requant.graph.nodes import attribute, is_read
from requant.grid import INT16, Array, Grid
from requant.ops.depthwise import averaging_weights
from requant.ops.geometry import Window
from requant.passes.legalize.edges import widened


def _max_pool(t: Translation, node: ir.Node) -> None:
    window = slides(t, node)
    if any(slide.dilation > 1 for slide in window) or any(map(is_read, node.outputs[1:])):
        raise t.unsupported("kernels have no output of indices, and dilation needs fixed sizes")
    (view,) = t.shared("MAX_POOL_2D", node.inputs[0])
    lowest = np.iinfo(view.tensor.dtype).min if view.tensor.grid is None and not view.tensor.is_float else None
    x, options = padded(t, image(t, view), window, float(np.finfo(FLOAT).min) if lowest is None else lowest)
    shape = image_shape(t, t.shape_of(node.outputs[0]))
    t.give(node, t.add("MAX_POOL_2D", [x], shape, None, **options, **_filter(window)), image_order(view.rank))


def _average_pool(t: Translation, node: ir.Node) -> None:
    source, shape = node.inputs[0], image_shape(t, t.shape_of(node.outputs[0]))
    window = slides(t, node)
    counts_padding = bool(attribute(node, "count_include_pad"))
    unpadded = all(slide.needed == (0, 0) for slide in window)
    dilated = any(slide.dilation > 1 for slide in window)
    native = not dilated and (unpadded or (own_padding(window) is not None and not counts_padding))
    pool, mean = t.plan("AVERAGE_POOL_2D", source), t.plan("MEAN", source)
    if native and pool is not None:
        y = _pooled(t, image(t, t.operand(source, pool)), window, shape)
    elif unpadded and mean is not None and all(slide.kernel == slide.size for slide in window):
        y = t.reduce("MEAN", image(t, t.operand(source, mean)), (1, 2), mean)
    else:
        divisors = _divisors(t, Window.of(node), window)
        grid = t.plan("DEPTHWISE_CONV_2D", source) if divisors.min() == divisors.max() else None
        if grid is None and t.wanted is not None and (x := t.finer(image(t, t.view(source)))) is not None:
            fine = t.wanted if t.wanted.storage == INT16 else widened(t.wanted, INT16, t.job.target)
            y = t.weighted(_summed(t, node, x, divisors, fine), divisors.max() / divisors[None, :, :, None], fine)
        else:
            x = image(t, t.operand(source, grid))
            y = _pooled(t, x, window, shape) if native and grid is None else _summed(t, node, x, divisors, grid)
    t.give(node, y, image_order(t.view(source).rank))


def _filter(window: Sequence[Slide]) -> dict[str, int]:
    return {"filterHeight": window[0].kernel, "filterWidth": window[1].kernel}


def _pooled(t: Translation, x: Tensor, window: Sequence[Slide], shape: Shape) -> Tensor:
    x, options = padded(t, x, window, averages=True)
    return t.add("AVERAGE_POOL_2D", [x], shape, None, **options, **_filter(window))


def _divisors(t: Translation, window: Window, ways: Sequence[Slide]) -> Array:
    """How many elements each window counts."""
    counts = [
        np.array([slide.kernel])
        if slide.needed == (0, 0) or (window.counts_padding and isinstance(slide.size, str))
        else window.divisors(axis, *t.fixed([slide.size, slide.count]))
        for axis, slide in enumerate(ways, len(window.kernel) - 2)
    ]
    return np.outer(*counts)


def _summed(t: Translation, node: ir.Node, x: Tensor, divisors: Array, grid: Grid | None) -> Tensor:
    """A depthwise convolution with ones rescales, and counts its padding. The pooling kernel does neither."""
    window, shape = slides(t, node), image_shape(t, t.shape_of(node.outputs[0]))
    codes, _ = averaging_weights(t.fixed(shape[3:])[0], Window.of(node))
    ones, zeros = codes.reshape(1, window[0].kernel, window[1].kernel, -1).astype(np.int16), np.zeros(len(codes))
    if grid is None or x.grid is None:
        weight, bias = t.constant(ones.astype(FLOAT)), t.constant(zeros.astype(FLOAT))
    else:
        share = Grid.of(own_weight_type(t, grid.storage), 1 / divisors.max())
        given = coded(t, x.grid.step, grid, ones, share, zeros, "DEPTHWISE_CONV_2D")
        weight, bias = given.weight, given.bias
    x, options = padded(t, x, window)
    options |= {"dilationHFactor": window[0].dilation, "dilationWFactor": window[1].dilation, "depthMultiplier": 1}
    y = t.add("DEPTHWISE_CONV_2D", [x, weight, bias], shape, grid, **options)
    return y if grid is not None else t.binary("MUL", y, 1 / divisors[None, :, :, None])


TABLE = {"MaxPool": _max_pool, "AveragePool": _average_pool}
