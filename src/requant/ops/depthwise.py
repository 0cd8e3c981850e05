"""A factor for each channel, or an average over a window, as the weights of a depthwise Conv."""

import math

import numpy as np

from requant.grid import INT8, Array, Grid, quantize_bias
from requant.ops.geometry import Window
from requant.ops.scaling import Affine


def scaling_weights(factor: Array, rank: int, *, idle: float = 1.0, code: int = INT8.highest) -> tuple[Array, Array]:
    """The codes of one tap, and their scales. Each factor is in a scale, and so is not rounded. `idle` stands in for
    a factor of zero."""
    codes = (np.sign(factor) * code).astype(np.int8).reshape(-1, *[1] * (rank - 1))
    return codes, np.where(factor == 0, idle, np.abs(factor)) / code


def scaling_layer(
    affine: Affine, rank: int, source: Grid, result: Grid, steps: float
) -> tuple[Array, Array, Array] | None:
    """Codes, scales and bias counts between two grids, if a count is no more than so many `steps` of the result."""
    codes, scales = scaling_weights(affine.factor, rank, idle=result.step / source.step)
    counts, _ = quantize_bias(affine.offset, source.step * scales)
    fits = np.abs(counts).max() < 2**30 and source.step * scales.max() <= steps * result.step
    return (codes, scales, counts) if fits and Grid.of(INT8, scales, 0, 0).stable else None


def averaging_weights(channels: int, window: Window) -> tuple[Array, float]:
    """Codes and their scale, where every window is divided by the same count."""
    return np.ones((channels, 1, *window.kernel), np.int8), 1 / math.prod(window.kernel)
