"""A model of x86 kernels without VNNI, which add each two neighbouring uint8 x int8 products in 16 bits."""

import math
from collections.abc import Iterator

import numpy as np

from requant.analysis.ranges import Ranges
from requant.graph.nodes import attribute
from requant.grid import INT8, INT16, Array
from requant.ops.geometry import Window
from requant.ops.layers import Layer

_CHUNK = 1 << 22


def largest_code(layer: Layer, ranges: Ranges) -> int:
    """Of the layer's input, padding included."""
    grid = layer.input_grid
    assert grid is not None
    return max(int(grid.quantize(ranges[layer.input].high)), int(grid.zero_point))


def _saturates(sums: Array) -> Array:
    return np.asarray((sums > INT16.highest) | (sums < INT16.lowest))


class PairSums:
    """The pairs of a layer's weights whose sum of products can leave 16 bits."""

    def __init__(self, layer: Layer, largest: int, depth: int | None = None) -> None:
        """Pairs begin anew after each `depth` weights of a channel; by default they run on from tap to tap."""
        self._layer = layer
        self.channels = self.columns = self.pairs = np.zeros(0, np.intp)
        self.weights = np.zeros((2, 0), np.int32)
        stored = layer.stored
        # Depthwise kernels widen each product on its own.
        if stored is None or stored.grid.storage != INT8 or layer.depthwise or largest <= 128:
            return
        rows = layer.by_channel(stored.codes())
        if not (depth := depth or rows.shape[1]):
            return
        runs = rows.reshape(len(rows), -1, depth)
        first, second = runs[..., 0:-1:2], runs[..., 1::2]
        # One product always fits, so a pair at risk has weights of one sign.
        sums = first.astype(np.int16) + second
        risky = (sums > INT16.highest // largest) | (sums < -(-INT16.lowest // largest))
        self.channels, taps, self.pairs = np.nonzero(risky)
        self.columns = taps * depth + 2 * self.pairs
        self.weights = np.stack([first[risky], second[risky]]).astype(np.int32)
        self._channel_count = len(rows)

    @property
    def at_risk(self) -> bool:
        return bool(self.channels.size)

    def saturating(self, codes: Array, known: set[int]) -> Iterator[int]:
        """The pairs of input channels, besides those that are `known`, that saturate on codes with a row for each
        channel. Any position may meet any tap, which errs on the safe side."""
        peaks = codes.max(1, initial=0).astype(np.int32)
        live = _saturates(peaks[2 * self.pairs] * self.weights[0] + peaks[2 * self.pairs + 1] * self.weights[1])
        for pair in set(self.pairs[live].tolist()) - known:
            inputs = codes[2 * pair : 2 * pair + 2].astype(np.int32)
            inputs = inputs[:, inputs.sum(0) > 255]  # under this, not even two weights of -128 do
            weights, stride = self.weights[:, live & (self.pairs == pair)].T, _CHUNK // (inputs.size + 1) + 1
            if any(_saturates(weights[at : at + stride] @ inputs).any() for at in range(0, len(weights), stride)):
                yield pair

    def worst_loss(self, codes: Array, zero_point: int) -> Array:
        """For each channel, the most that saturation takes from one of its accumulators on this input."""
        patches = self._patches(codes, zero_point)
        width = len(patches) // self._layer.groups
        columns = self.columns + self.channels // (self._channel_count // self._layer.groups) * width
        peaks = patches.max(1).astype(np.int32)
        live = np.abs(peaks[columns] * self.weights[0] + peaks[columns + 1] * self.weights[1]) > INT16.highest
        channels, columns, weights = self.channels[live], columns[live], self.weights[:, live, None]
        losses = np.zeros((self._channel_count, patches.shape[1] if live.any() else 1), np.int64)
        stride = max(1, _CHUNK // patches.shape[1])
        for start in range(0, channels.size, stride):
            part = slice(start, start + stride)
            sums = patches[columns[part]] * weights[0, part] + patches[columns[part] + 1] * weights[1, part]
            pair, position = np.nonzero(_saturates(sums))
            excess = sums[pair, position] - sums[pair, position].clip(INT16.lowest, INT16.highest)
            np.add.at(losses, (channels[part][pair], position), excess)
        return np.asarray(np.abs(losses).max(1))

    def _patches(self, codes: Array, zero_point: int) -> Array:
        """The inputs that meet each column of the weights, as one row per group and column."""
        node = self._layer.node
        if self._layer.op != "Conv":
            return codes if attribute(node, "transA") else np.ascontiguousarray(codes.reshape(-1, codes.shape[-1]).T)
        window, count = Window.of(node), codes.ndim - 2
        widths = [window.padding(axis, size) for axis, size in enumerate(codes.shape[2:])]
        padded = np.pad(codes, [(0, 0), (0, 0), *widths], constant_values=zero_point)
        windows = np.lib.stride_tricks.sliding_window_view(padded, window.reaches, tuple(range(2, codes.ndim)))
        windows = windows[
            (slice(None), slice(None), *(slice(None, None, step) for step in (*window.strides, *window.dilations)))
        ]
        grouped = windows.reshape(len(codes), self._layer.groups, -1, *windows.shape[2:])
        order = (1, *range(3 + count, 3 + 2 * count), 2, 0, *range(3, 3 + count))
        return grouped.transpose(order).reshape(codes.shape[1] * math.prod(window.kernel), -1)
