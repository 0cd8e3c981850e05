"""Weights that their quantizer ruined. No repair brings back what was rounded away."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.edit import Edit, copy_of
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.kernels.layer import Layer, layers_of
from requant.passes.quantize.rounding import Rounding
from requant.record import Finding
from requant.recovery.alternatives import trial_noise
from requant.recovery.repair_context import RepairContext
from requant.report.units import count

_FEWEST_STEPS = 4
"""A channel whose largest weight is under this many steps has at most two bits left."""
_FEWEST_CODES = 127
"""Weights with fewer codes were probably trained that way."""
_SUSPECT = 0.1
"""A layer is suspect if this share of its channels is under `_FEWEST_STEPS`."""
_EVIDENT = 0.75
"""A layer is reported in any case if this share of its channels has one step or none."""
_RUINED = 0.5
"""Noise over signal."""
_REMEDY = "quantize the float model again, with one weight scale for each output channel"


@dataclass(frozen=True)
class _Dither(Rounding):
    """Moves the weights of some channels by up to half a step, to values that the float model may as well have had."""

    channels: tuple[int, ...] = ()
    axis: int = 0

    def build(self, edit: Edit, value: ir.Value) -> ir.Value:
        assert value.shape is not None
        noise = np.zeros(value.shape.numpy(), self.grid.scale.dtype)
        rows, chosen = np.moveaxis(noise, self.axis, 0), list(self.channels)
        rows[chosen] = np.random.default_rng(0).uniform(-0.5, 0.5, rows[chosen].shape) * self.grid.step
        return edit.at().Add(value, noise, like=value)


def ruined_weights(context: RepairContext) -> Iterator[Finding]:
    """An error if the outputs depend on what the weights have lost, unless the model may have been trained that way."""
    model = context.unrounded.model
    peaks = {layer: each for layer in layers_of(model) if (each := _peaks(layer, model)) is not None}
    dithers = {
        x: _dither(x, each < _FEWEST_STEPS) for x, each in peaks.items() if np.mean(each < _FEWEST_STEPS) >= _SUSPECT
    }
    if not dithers:
        return
    trial = trial_noise(model, list(dithers.values()), context.samples.spread(4))
    noise, evident = trial(list(dithers.values())), [x for x in dithers if np.mean(peaks[x] <= 1) >= _EVIDENT]
    if context.objects and noise > _RUINED:
        noise = context.objects(context.lowered(_dithered(model, dithers.values())))
    if not (matters := noise > _RUINED) and not evident:
        return
    worst = max(evident or dithers, key=lambda layer: trial([dithers[layer]]))
    # Training with the grids in place would not have left the activations ruined.
    is_sure = matters and (bool(evident) or context.noise > context.levels.ruined)
    starved = f"{len(dithers[worst].channels)} of {count(peaks[worst].size, 'channel')}"
    message = (
        f"the weights of {worst.op} `{worst.name}` {'are' if is_sure else 'may be'} ruined, which no repair can undo: "
        f"their one scale leaves {starved} two bits or less"
    )
    note = f"other weights that round to the same values leave the outputs {-10 * np.log10(max(noise, 1e-12)):.1f} dB"
    yield Finding("ruined-weights", "error" if is_sure else "warning", message, worst.name, (note,) * matters, _REMEDY)


def _dithered(model: ir.Model, dithers: Iterable[_Dither]) -> ir.Model:
    edit, values = Edit(copy := copy_of(model)), values_by_name(copy)
    for dither in dithers:
        edit.interpose(values[dither.tensor], dither.build(edit, values[dither.tensor]))
    return copy


def _peaks(layer: Layer, model: ir.Model) -> Array | None:
    """Each channel's largest weight in steps, where the loudest channel has set one scale for all."""
    stored, axis = layer.stored, layer.weight_axis
    if stored is None or axis is None or not stored.grid.per_tensor or not stored.tensor.size:
        return None
    if stored.grid.qmax - stored.grid.qmin < _FEWEST_CODES or layer.node.graph is not model.graph:
        return None
    rows, zero = np.moveaxis(stored.codes(), axis, 0).reshape(stored.shape[axis], -1), int(stored.grid.zero_point)
    peaks = np.maximum(rows.max(1).astype(np.int64) - zero, zero - rows.min(1).astype(np.int64))
    return np.asarray(peaks) if peaks.max() >= _FEWEST_CODES // 2 else None


def _dither(layer: Layer, starved: Array) -> _Dither:
    assert layer.stored is not None and layer.weight_axis is not None
    channels = tuple(np.flatnonzero(starved).tolist())
    return _Dither(name_of(layer.weight), layer.stored.grid, channels=channels, axis=layer.weight_axis)
