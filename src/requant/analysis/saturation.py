"""A model of x86 kernels without VNNI, which add each two neighbouring uint8 x int8 products in 16 bits."""

import numpy as np

from requant.analysis.ranges import Ranges
from requant.grid import INT8, INT16
from requant.kernels.layer import Layer


def largest_code(layer: Layer, ranges: Ranges) -> int:
    """The largest unsigned code that the layer's input can hold, padding included."""
    grid = layer.input_grid
    assert grid is not None
    return max(int(grid.quantize(ranges[layer.input].high)), int(grid.zero_point))


class PairSums:
    """The pairs of a layer's weights whose sum of products can leave 16 bits."""

    def __init__(self, layer: Layer, largest: int, depth: int | None = None) -> None:
        """Pairs begin anew after each `depth` weights of a channel; by default they run on from tap to tap."""
        self.channels = self.pairs = np.zeros(0, np.intp)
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
        self.channels, _, self.pairs = np.nonzero(risky)

    @property
    def at_risk(self) -> bool:
        return bool(self.channels.size)
