"""Pools with a window. Global ones are reductions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.model import FLOAT, Shape, Tensor
from requant.backends.tflite.translation import Translation
from requant.backends.tflite.weights import coded, weight_types
from requant.backends.tflite.windows import Slide, image, image_order, image_shape, own_padding, padded, slides
from requant.graph.nodes import attribute
from requant.grid import Array, Grid


def _max_pool(t: Translation, node: ir.Node) -> None:
    window = slides(t, node, attribute(node, "kernel_shape"))
    if any(slide.dilation > 1 for slide in window) or any(value.uses() for value in node.outputs[1:]):
        raise t.unsupported("kernels have neither dilation nor an output of indices")
    (view,) = t.shared("MAX_POOL_2D", node.inputs[0])
    lowest = np.iinfo(view.tensor.dtype).min if view.tensor.grid is None and not view.tensor.is_float else None
    x, options = padded(t, image(t, view), window, float(np.finfo(FLOAT).min) if lowest is None else lowest)
    shape = image_shape(t, t.shape_of(node.outputs[0]))
    t.give(node, t.add("MAX_POOL_2D", [x], shape, None, **options, **_filter(window)), image_order(view.rank))


def _average_pool(t: Translation, node: ir.Node) -> None:
    source, shape = node.inputs[0], image_shape(t, t.shape_of(node.outputs[0]))
    window = slides(t, node, attribute(node, "kernel_shape"))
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
        divisors = np.multiply.outer(*(_divisors(t, slide, counts_padding) for slide in window))
        grid = t.plan("DEPTHWISE_CONV_2D", source) if divisors.min() == divisors.max() else None
        x = image(t, t.operand(source, grid))
        y = _pooled(t, x, window, shape) if native and grid is None else _summed(t, x, window, shape, divisors, grid)
    t.give(node, y, image_order(t.view(source).rank))


def _filter(window: Sequence[Slide]) -> dict[str, int]:
    return {"filterHeight": window[0].kernel, "filterWidth": window[1].kernel}


def _pooled(t: Translation, x: Tensor, window: Sequence[Slide], shape: Shape) -> Tensor:
    x, options = padded(t, x, window)
    return t.add("AVERAGE_POOL_2D", [x], shape, None, **options, **_filter(window))


def _divisors(t: Translation, slide: Slide, counts_padding: bool) -> Array:
    """How many elements each window counts."""
    if slide.needed == (0, 0) or (counts_padding and isinstance(slide.size, str)):
        return np.array([slide.kernel])
    size, count = t.fixed([slide.size, slide.count])
    front, back = slide.pads or (0, 0)
    places = np.add.outer(np.arange(count) * slide.stride, np.arange(slide.kernel) * slide.dilation) - front
    return np.asarray(((places < size + back) if counts_padding else (places >= 0) & (places < size)).sum(1))


def _summed(
    t: Translation, x: Tensor, window: Sequence[Slide], shape: Shape, divisors: Array, grid: Grid | None
) -> Tensor:
    """A depthwise convolution with ones rescales, and counts its padding. The pooling kernel does neither."""
    (channels,) = t.fixed(shape[3:])
    ones, zeros = np.ones((1, window[0].kernel, window[1].kernel, channels), np.int16), np.zeros(channels)
    if grid is None or x.grid is None:
        weight, bias = t.constant(ones.astype(FLOAT)), t.constant(zeros.astype(FLOAT))
    else:
        share = Grid.of(weight_types(t, grid.storage)[0], 1 / divisors.max())
        given = coded(t, x.grid.step, grid, ones, share, zeros, 3)
        weight, bias = given.weight, given.bias
    x, options = padded(t, x, window)
    options |= {"dilationHFactor": window[0].dilation, "dilationWFactor": window[1].dilation, "depthMultiplier": 1}
    y = t.add("DEPTHWISE_CONV_2D", [x, weight, bias], shape, grid, **options)
    return y if grid is not None else t.binary("MUL", y, 1 / divisors[None, :, :, None])


TABLE = {"MaxPool": _max_pool, "AveragePool": _average_pool}
