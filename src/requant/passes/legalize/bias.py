"""Quantize biases to int32 in the unit of the accumulator, and make room for them there."""

import numpy as np
import onnx_ir as ir

from requant.analysis.accumulator import accumulator_load, bias_joins_accumulator, fits_any_weight, largest_input
from requant.analysis.downstream_tolerance import downstream_tolerance, finest_step_after
from requant.graph.constants import Stored
from requant.graph.nodes import attribute
from requant.grid import INT8, INT32, Array, Grid, quantize_bias
from requant.kernels.layer import Layer, layers_of
from requant.ops.unsigned import SAFE_CODE
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias

_HEADROOM = 1.05
"""Rounding the weights again can add to the sum of their magnitudes."""


def quantize_biases(job: Job) -> None:
    for layer in layers_of(job.model):
        if layer.product_scales is None or layer.bias() is None or not job.support.wants_fitting(layer):
            continue
        if layer.stored is None:
            _join_computed_weight(job, layer)
            continue
        with_bias = not job.support.keeps_float_bias(layer)
        weight = layer.weight
        if misfit := with_bias and not bias_joins_accumulator(layer):
            _rescale_dead_channels(job, layer)
            _refine_coarse_channels(job, layer)
        if not _make_room(job, layer, with_bias) or not with_bias:
            continue
        if layer.weight is not weight:  # it has another scale now, and so has the accumulator
            misfit = not bias_joins_accumulator(layer)
        if misfit:
            _quantize_bias(job, layer)


def _join_computed_weight(job: Job, layer: Layer) -> None:
    if job.target.bias == "float":
        return
    if not fits_any_weight(layer, job.target.accumulator_bits):
        job.layers.pin(
            layer, "float-bias", "its bias might overflow the accumulator, and its weights are computed at run time"
        )
    elif not bias_joins_accumulator(layer):
        _quantize_bias(job, layer)


def by_slot(job: Job, layer: Layer, by_channel: Array) -> Array:
    """The largest entry among the channels that share each weight scale."""
    slots = layer.slots
    assert slots is not None
    peaks = by_channel.reshape(-1, slots.max() + 1).max(0)
    return np.asarray(peaks if job.target.per_channel_weights else np.full_like(peaks, peaks.max()))


def rescaled(layer: Layer, stored: Stored, factor: Array) -> Stored:
    grid = stored.grid.times(factor, layer.weight_axis)
    ratio = grid.spread(grid.scale.astype(np.float64), stored.shape)
    ratio = stored.grid.spread(stored.grid.scale.astype(np.float64), stored.shape) / ratio
    return stored.recoded(grid, lambda centered: np.rint(centered * ratio))


def _rescale_dead_channels(job: Job, layer: Layer) -> None:
    """A channel whose weights are all zero can take any scale, so it gets one that suits its bias."""
    stored, units, bias = layer.stored, layer.product_scales, layer.bias()
    assert stored is not None and units is not None and bias is not None
    counts = np.abs(bias / units).reshape(-1, units.size).max(0)
    misfits = (counts > 2**30) | ((counts > 0) & (np.abs(units) / 2 > 0.01 * downstream_tolerance(layer.output).slack))
    if not misfits.any():
        return
    alive = by_slot(job, layer, np.count_nonzero(layer.by_channel(stored.centered()), axis=1) > 0)
    factor = np.where(~alive & by_slot(job, layer, misfits), by_slot(job, layer, counts) / 2**20, 1.0)
    if (factor != 1).any() and np.abs((weight := rescaled(layer, stored, factor)).grid.scale).min() > 0:
        job.editor.exact("rescale-dead-channels", layer.node).set_constant(layer.node, 1, weight)


def _refine_coarse_channels(job: Job, layer: Layer) -> None:
    """Where one count of the accumulator is too coarse for the bias, weights with codes to spare take a finer scale."""
    stored, units, bias = layer.stored, layer.product_scales, layer.bias()
    assert stored is not None and units is not None and bias is not None
    if not job.support.refines_weights:
        return
    slack, largest = finest_step_after(layer.output), SAFE_CODE if job.target.saturating_pairs else INT8.highest
    coarse = quantize_bias(bias, units)[1].reshape(-1, units.size).max(0) > slack / 4
    if not slack or not coarse.any() or stored.grid.storage != INT8 or stored.grid.zero_point.any():
        return
    wanted = by_slot(job, layer, np.where(coarse, np.ceil(np.log2(2 * np.abs(units) / slack)), 0))
    peaks = by_slot(job, layer, np.abs(layer.by_channel(stored.centered())).max(1))
    doublings = np.minimum(wanted, np.floor(np.log2(largest / peaks.clip(1)))).clip(0)
    if doublings.any():
        weight = rescaled(layer, stored, 0.5**doublings)
        job.editor.exact("refine-weight-scale", layer.node).set_constant(layer.node, 1, weight)


def _make_room(job: Job, layer: Layer, with_bias: bool) -> bool:
    """Widen the weight scale of each channel that could overflow. Says whether all now fit."""
    stored, grid = layer.stored, layer.input_grid
    load = accumulator_load(layer, job.target.accumulator_bits, with_bias=with_bias)
    assert stored is not None and grid is not None and load is not None
    if load.max() <= 1:
        return True
    if np.isfinite(load).all():
        weight = rescaled(layer, stored, by_slot(job, layer, np.where(load > 1, load * _HEADROOM, 1.0)))
        moved = np.abs(layer.by_channel(weight.values().astype(np.float64) - stored.values())).sum(1)
        errors = moved * largest_input(layer) * grid.step * abs(attribute(layer.node, "alpha", 1.0))
        # A bias that overflows dwarfs the products, so their error is often under float32's own.
        unseen = np.abs(np.atleast_2d(np.asarray(layer.bias()))).min(0) * 2.0**-14
        detail = f"{np.count_nonzero(load > 1)} channels, by up to {load.max():.3g} times"
        if (errors <= np.maximum(downstream_tolerance(layer.output).slack, unseen)).all() and (
            edit := job.editor.bounded("widen-weight-scale", layer.node, detail)
        ):
            edit.set_constant(layer.node, 1, weight)
            load = accumulator_load(layer, job.target.accumulator_bits, with_bias=with_bias)
    return load is not None and bool(load.max() <= 1)


def _quantize_bias(job: Job, layer: Layer) -> None:
    units, bias, grid = layer.product_scales, layer.bias(), layer.input_grid
    assert units is not None and bias is not None and grid is not None
    bias_grid = Grid.of(INT32, units.astype(grid.scale.dtype), 0, bias.ndim - 1)
    scales = bias_grid.scale.astype(np.float64)
    # In half precision the product of two scales is too rough, or vanishes.
    if not np.allclose(scales, units, rtol=3e-7, atol=0):
        return job.layers.pin(layer, "float-bias", "the unit of its accumulator cannot be written as a scale")
    codes, errors = quantize_bias(bias, scales)
    slack = finest_step_after(layer.output)
    if slack and errors.max() > slack:
        return job.layers.pin(
            layer, "float-bias", "rounding its bias to the accumulator's unit would move its output too far"
        )
    if edit := job.editor.bounded("bias-to-int32", layer.node):
        set_bias(edit, layer, Stored(ir.Tensor(codes.astype(np.int32)), bias_grid))
