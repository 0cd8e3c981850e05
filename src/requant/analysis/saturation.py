"""A model of x86 kernels without VNNI, which add each two neighbouring uint8 x int8 products in 16 bits."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute
from requant.grid import INT8, INT16, Array
from requant.ops.layers import Layer

_CHUNK = 1 << 22


class PairSums:
    """The pairs of a layer's weights whose sum of products can leave 16 bits."""

    def __init__(self, layer: Layer, largest_code: int) -> None:
        self._layer = layer
        self.channels = self.columns = np.zeros(0, np.intp)
        self.weights = np.zeros((2, 0), np.int32)
        stored = layer.stored
        # Depthwise kernels widen each product on its own.
        if stored is None or stored.grid.storage != INT8 or layer.depthwise or largest_code <= 128:
            return
        rows = layer.by_channel(stored.codes())
        paired = rows.shape[1] // 2 * 2
        first, second = rows[:, 0:paired:2], rows[:, 1:paired:2]
        # One product always fits, so a pair at risk has weights of one sign.
        sums = first.astype(np.int16) + second
        risky = (sums > INT16.highest // largest_code) | (sums < -(-INT16.lowest // largest_code))
        self.channels, pairs = np.nonzero(risky)
        self.columns = 2 * pairs
        self.weights = np.stack([first[risky], second[risky]]).astype(np.int32)
        self._channel_count = len(rows)

    @property
    def at_risk(self) -> bool:
        return bool(self.channels.size)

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
            pair, position = np.nonzero((sums > INT16.highest) | (sums < INT16.lowest))
            excess = sums[pair, position] - sums[pair, position].clip(INT16.lowest, INT16.highest)
            np.add.at(losses, (channels[part][pair], position), excess)
        return np.asarray(np.abs(losses).max(1))

    def _patches(self, codes: Array, zero_point: int) -> Array:
        """The inputs that meet each column of the weights, as one row per group and column."""
        node, stored = self._layer.node, self._layer.stored
        assert stored is not None
        if self._layer.op != "Conv":
            return codes if attribute(node, "transA") else np.ascontiguousarray(codes.reshape(-1, codes.shape[-1]).T)
        kernel, count = stored.shape[2:], codes.ndim - 2
        strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
        extents = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
        widths = _padding(node, codes.shape[2:], extents, strides)
        padded = np.pad(codes, [(0, 0), (0, 0), *widths], constant_values=zero_point)
        windows = np.lib.stride_tricks.sliding_window_view(padded, extents, tuple(range(2, codes.ndim)))
        windows = windows[(slice(None), slice(None), *(slice(None, None, step) for step in (*strides, *dilations)))]
        grouped = windows.reshape(len(codes), self._layer.groups, -1, *windows.shape[2:])
        order = (1, *range(3 + count, 3 + 2 * count), 2, 0, *range(3, 3 + count))
        return grouped.transpose(order).reshape(codes.shape[1] * int(np.prod(kernel)), -1)


def _padding(node: ir.Node, sizes: tuple[int, ...], extents: list[int], strides: list[int]) -> list[tuple[int, int]]:
    mode = attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        pads = attribute(node, "pads", [0] * 2 * len(sizes))
        return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))
    totals = [max(0, (-(-n // s) - 1) * s + e - n) for n, e, s in zip(sizes, extents, strides, strict=True)]
    return [(t // 2, t - t // 2) if mode == "SAME_UPPER" else (t - t // 2, t // 2) for t in totals]
