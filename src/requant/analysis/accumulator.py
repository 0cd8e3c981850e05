"""Whether a layer's bias and products fit the integers that hold them."""

import math

import numpy as np
import onnx_ir as ir

from requant.graph.constants import declared_constant, read, stored_of
from requant.graph.lifted import grid_of
from requant.graph.nodes import attribute, optional_operand, static_shape
from requant.grid import INT32, Array
from requant.kernels.layer import Layer
from requant.ops.qoperators import SIGNATURES


def largest_input(layer: Layer) -> int:
    """The largest magnitude of an input code, less its zero point."""
    grid = layer.input_grid
    assert grid is not None
    return max(grid.qmax - int(grid.zero_point), int(grid.zero_point) - grid.qmin)


def accumulator_load(layer: Layer, bits: int, *, with_bias: bool = True) -> Array | None:
    """For each channel, the worst case as a share of what fits. It is exact wherever it is above 1."""
    units, stored, grid = layer.product_scales, layer.stored, layer.input_grid
    bias = layer.bias() if with_bias else None
    if units is None or stored is None or grid is None or (with_bias and bias is None):
        return None
    counts = np.zeros(units.size)
    if bias is not None:
        with np.errstate(all="ignore"):
            rows = np.abs(bias / units).reshape(-1, units.size)
        counts = (rows if np.isfinite(rows).all() else np.nan_to_num(rows, nan=np.inf)).max(0)
    stored_load = counts / INT32.highest
    if grid.storage.bits > 8:
        return np.asarray(stored_load)
    limit, terms = 2.0 ** (bits - 1) - 1, stored.tensor.size / units.size
    load = (counts + largest_input(layer) * terms * 2**stored.grid.storage.bits) / limit
    if load.max() > 1:  # only now is it worth reading the weights
        sums = np.abs(layer.by_channel(stored.centered())).sum(1, dtype=np.int64)
        load = (counts + largest_input(layer) * sums) / limit
    return np.asarray(np.maximum(load, stored_load))


def fits_any_weight(layer: Layer, bits: int) -> bool:
    """Whether bias and products fit, whatever codes a weight that is computed at run time takes."""
    units, bias, grid = layer.product_scales, layer.bias(), layer.input_grid
    weight, shape = grid_of(layer.weight), static_shape(layer.weight)
    if units is None or bias is None or grid is None or weight is None or shape is None:
        return False
    with np.errstate(all="ignore"):
        counts = np.abs(bias / units).max()
    products = largest_input(layer) * math.prod(shape) / units.size * 2**weight.storage.bits
    return bool(counts < INT32.highest and (grid.storage.bits > 8 or counts + products < 2.0 ** (bits - 1)))


def bias_joins_accumulator(layer: Layer) -> bool:
    """Whether the bias is absent, or int32 codes that count in the accumulator's own unit."""
    if layer.bias_value is None:
        return True
    bias, units = stored_of(layer.bias_value), layer.product_scales
    if bias is None or units is None or bias.grid.storage != INT32 or bias.grid.zero_point.any():
        return False
    if bias.grid.block_size or bias.grid.axis not in (None, len(bias.shape) - 1):
        return False
    scales = bias.grid.scale.astype(np.float64) * attribute(layer.node, "beta", 1.0)
    return bool(np.allclose(scales, units, rtol=3e-7, atol=0))


def may_wrap(node: ir.Node) -> bool:
    """Whether an integer op's own bias leaves its sums too little room, as it does in a dead channel."""
    at = SIGNATURES[node.op_type].bias if node.op_type in ("QLinearConv", "QGemm") else None
    value = None if at is None else optional_operand(node, at)
    bias, weights = (None, None) if value is None else (declared_constant(value), node.inputs[3])
    if bias is None or not bias.size or weights is None or (shape := static_shape(weights)) is None:
        return False
    return bool(np.abs(read(bias).astype(np.int64)).max() + math.prod(shape) / bias.size * 255**2 > INT32.highest)
