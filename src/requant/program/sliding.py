"""Convolutions and pools in NumPy, for the interpreter. Images have their channels last."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from requant.grid import Array
from requant.ops.geometry import same_padding
from requant.program.ops import Conv, Kind, Pair, Pool, TransposedConv, Window


def halves(total: int) -> Pair:
    return total // 2, total - total // 2


def same_pads(sizes: Sequence[int], kernel: Sequence[int], window: Window) -> tuple[Pair, Pair]:
    """The padding that gives one output for each stride."""
    axes = zip(sizes, kernel, window.strides, window.dilations, strict=True)
    rows, columns = (halves(same_padding(size, (taps - 1) * gap + 1, stride)) for size, taps, stride, gap in axes)
    return rows, columns


def _taps(x: Array, kernel: Sequence[int], window: Window, fill: float) -> Iterator[tuple[Pair, Array]]:
    """For each place in the kernel, the pixel that it reads for each output."""
    x = np.pad(x, [(0, 0), *(window.pads or same_pads(x.shape[1:3], kernel, window)), (0, 0)], constant_values=fill)
    spans = [size - (taps - 1) * gap for size, taps, gap in zip(x.shape[1:3], kernel, window.dilations, strict=True)]
    for row, column in itertools.product(*map(range, kernel)):
        moved = x[:, row * window.dilations[0] :, column * window.dilations[1] :]
        yield (row, column), moved[:, : spans[0] : window.strides[0], : spans[1] : window.strides[1]]


def convolve(x: Array, weight: Array, op: Conv) -> Array:
    def products(pixels: Array, weights: Array) -> Array:
        if op.kind == Kind.DEPTHWISE_CONV:
            return np.asarray(pixels.repeat(op.multiplier, -1) * weights[0])
        groups = pixels.shape[-1] // weights.shape[-1]
        by_group = pixels.reshape(-1, groups, weights.shape[-1]).swapaxes(0, 1)
        sums = by_group @ weights.reshape(groups, -1, weights.shape[-1]).swapaxes(1, 2)
        return np.asarray(sums.swapaxes(0, 1).reshape(*pixels.shape[:3], len(weights)))

    taps = _taps(x, weight.shape[1:3], op.window, 0)
    return np.asarray(sum(products(pixels, weight[:, row, column]) for (row, column), pixels in taps))


def convolve_transposed(x: Array, weight: Array, op: TransposedConv, counts: Array) -> Array:
    """`counts` are the output's height and width."""
    (top, _), (left, _) = op.crops
    rows, columns = ((size - 1) * stride + 1 for size, stride in zip(x.shape[1:3], op.strides, strict=True))
    height, width = max(rows + weight.shape[1], top + counts[0]), max(columns + weight.shape[2], left + counts[1])
    sums = np.zeros((len(x), height, width, len(weight)), x.dtype)
    for row, column in np.ndindex(*weight.shape[1:3]):
        written = sums[:, row : row + rows : op.strides[0], column : column + columns : op.strides[1]]
        written += x @ weight[:, row, column].T
    return sums[:, top : top + counts[0], left : left + counts[1]]


def pool(x: Array, op: Pool) -> Array:
    def windows(image: Array, fill: float) -> list[Array]:
        return [pixels for _, pixels in _taps(image, op.size, op.window, fill)]

    if op.kind == Kind.MAX_POOL:
        return np.asarray(np.max(windows(x, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min), 0))
    return np.asarray(sum(windows(x, 0)) / sum(windows(np.ones_like(x[:1, :, :, :1]), 0)))
