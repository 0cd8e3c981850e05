"""Round again the weights that no exact recoding suits to the target, and give float biases where it wants them."""

import numpy as np

from requant.graph.constants import Stored, stored_of
from requant.graph.nodes import name_of
from requant.grid import INT8, Grid, Interval, grid_for_range
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job
from requant.passes.legalize.weight_codes import holder, recoded_for
from requant.record import Finding
from requant.targets import Target


def regrid_weights(job: Job) -> None:
    target = job.target
    for layer in layers_of(job.model):
        stored = layer.stored
        if stored is None or not stored.tensor.size or not stored.grid.stable:
            continue
        factors_out = stored.grid.per_tensor or layer.weight_scales is not None
        if _takes(recoded_for(stored, target), target) if factors_out else _keeps_scales(layer, stored, target):
            continue
        if factors_out and (clipped := _without_top_code(stored, target)) is not None:
            # Folding a negative factor did this, so it is the target's price and not the user's choice.
            if edit := job.editor.lossy("clip-weights", layer.node, f"to {clipped.grid.storage}", allow=""):
                edit.set_constant(layer.node, 1, clipped)
        elif edit := job.editor.lossy("regrid", layer.node, f"weights on {stored.grid}", allow="regrid"):
            rounded = Stored.rounding(stored.as_floats(), _refitted(layer, stored, target))
            edit.set_constant(layer.node, 1, rounded)
            if stored.grid.storage.bits <= 4:
                _report_second_rounding(job, layer, stored, rounded)


def _keeps_scales(layer: Layer, stored: Stored, target: Target) -> bool:
    """For scales that do not factor out of the sum."""
    grid = stored.grid
    in_blocks = grid.block_size > 0 and layer.op != "ConvTranspose" and layer.weight_axis == 1 - (grid.axis or 0)
    return not target.integer_only or (target.keeps_4_bit_weights and in_blocks and grid.storage.bits <= 4)


def _report_second_rounding(job: Job, layer: Layer, stored: Stored, rounded: Stored) -> None:
    values = stored.values().astype(np.float64)
    if noise := np.square(rounded.values() - values).sum():
        message = f"the {stored.grid.storage} weights of {layer.op} `{layer.name}` are rounded again"
        notes = (
            f"{job.target.name} has no kernel for weights on {stored.grid}",
            f"as {rounded.grid.storage}, they are at {10 * np.log10(np.square(values).sum() / noise):.0f} dB",
        )
        remedy = "quantize the float weights symmetrically, with one scale for each output channel"
        job.editor.find(Finding("weights-rounded-again", "warning", message, layer.name, notes, remedy))


def _takes(stored: Stored | None, target: Target) -> bool:
    if stored is None or stored.grid.storage.name not in target.weight_types:
        return False
    return target.takes_zero_points(stored.grid) and (stored.grid.per_tensor or target.per_channel_weights)


def _without_top_code(stored: Stored, target: Target) -> Stored | None:
    """A symmetric channel that was mirrored holds +128 where it held -128. One step less disturbs least."""
    storage = holder(stored.grid.storage, target, signed=True)
    own, offsets = stored.grid, stored.grid.zero_point - stored.grid.storage.lowest + storage.lowest
    if not storage.signed or storage.bits != own.storage.bits or not np.isin(offsets, (0, -1)).all():
        return None
    clipped = stored.recoded(own.but(storage=storage, zero_point=0), lambda codes: np.minimum(codes, storage.highest))
    return clipped if _takes(clipped, target) else None


def _refitted(layer: Layer, stored: Stored, target: Target) -> Grid:
    """Channels whose codes fit around a zero point of 0 keep their scale, and so their values."""
    own, values = stored.grid, stored.values().astype(np.float64)
    axis = layer.weight_axis if target.per_channel_weights else None
    free = axis is None and target.weight_zero_points != "zero"
    # Rounding to 4 bits a second time would double the model's own noise.
    storage = holder(own.storage if own.storage.bits > 4 else INT8, target, signed=not free)
    if free or not storage.signed:
        return grid_for_range(Interval(values.min(), values.max()), storage, real=own.scale.dtype)
    others = tuple(at for at in range(values.ndim) if at != axis)
    low, high = values.min(others), values.max(others)
    scale = np.maximum(np.maximum(-low, high), 1e-30) / storage.highest
    if not own.block_size and own.axis in (None, axis):
        fits = (np.rint(low / own.scale) >= storage.lowest) & (np.rint(high / own.scale) <= storage.highest)
        scale = np.where(fits, own.scale, scale)
    return Grid.of(storage, np.asarray(scale).astype(own.scale.dtype), 0, axis)


def dequantize_biases(job: Job) -> None:
    for layer in layers_of(job.model) if job.target.bias == "float" else ():
        slot, value = layer.bias_slot, layer.bias_value
        if slot is not None and value is not None and (stored := stored_of(value)) is not None:
            edit = job.editor.exact("dequantize-ahead", layer.node, "bias")
            edit.set_input(*slot, edit.constant(stored.as_floats(), name_of(value)))
