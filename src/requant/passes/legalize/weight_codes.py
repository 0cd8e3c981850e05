"""Store integer weights in the type, and with the zero points, that the target has kernels for."""

import numpy as np

from requant.graph.constants import Stored
from requant.grid import STORAGES, Storage
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job
from requant.targets import Target


def encode_weights(job: Job) -> None:
    for layer in layers_of(job.model):
        encode_weight(job, layer)


def encode_weight(job: Job, layer: Layer, *, fastest: bool = False) -> None:
    stored = layer.stored
    if stored is None or (layer.weight_scales is None and not stored.grid.per_tensor):
        return
    encoded = recoded_for(stored, job.target, fastest=fastest)
    if encoded is not None and encoded.grid != stored.grid:
        detail = f"{stored.grid.storage} to {encoded.grid.storage}"
        job.editor.exact("weight-type", layer.node, detail).set_constant(layer.node, 1, encoded)


def recoded_for(stored: Stored, target: Target, *, fastest: bool = False) -> Stored | None:
    """The same values, preferably with zero points of 0. A type that the target has is kept, unless the
    `fastest` is wanted, which it lists first."""
    grid = stored.grid
    wants_zeros = not target.takes_zero_points(grid) and target.weight_zero_points != "shared"
    keeps_type = grid.storage.name in target.weight_types and not fastest and not wants_zeros
    storage = grid.storage if keeps_type else holder(grid.storage, target, signed=wants_zeros)
    shift = storage.lowest - grid.storage.lowest if storage.bits == grid.storage.bits else 0
    shifted = grid.shifted(storage, shift).full
    if not shifted.zero_point.any() and storage.bits >= grid.storage.bits:
        return stored if shifted == grid else stored.recoded(shifted)
    shared = not np.ptp(grid.zero_point)
    if not storage.signed or (keeps_type and shared):
        return stored.recoded(shifted) if storage.bits >= grid.storage.bits else None
    centered = stored.centered()
    others = tuple(axis for axis in range(centered.ndim) if axis != grid.axis)
    low, high = centered.min(others, initial=0), centered.max(others, initial=0)
    plain = grid.but(storage=storage, zero_point=0)
    fits = (low >= storage.lowest) & (high <= storage.highest)
    if fits.all():
        return stored.recoded(plain)
    # A channel that a negative factor mirrored may hold +128. Its sign can go to its scale instead.
    if (
        target.negative_weight_scales
        and not shared
        and (fits | ((-high >= storage.lowest) & (-low <= storage.highest))).all()
    ):
        signs = np.where(fits, 1, -1).astype(np.int8)
        spread = grid.spread(signs, stored.shape)
        return stored.recoded(plain.but(scale=grid.scale * signs, axis=grid.axis), lambda codes: codes * spread)
    if int(high.max()) - int(low.min()) <= storage.highest - storage.lowest and not shared and not wants_zeros:
        return stored.recoded(plain.but(zero_point=storage.lowest - int(low.min())))
    return stored.recoded(shifted) if storage.bits >= grid.storage.bits else None


def holder(storage: Storage, target: Target, *, signed: bool = False) -> Storage:
    """The target's weight type that is nearest to this one, and no narrower if that can be."""
    choices = [STORAGES[name] for name in target.weight_types]
    return min(choices, key=lambda one: (one.bits < storage.bits, abs(one.bits - storage.bits), signed > one.signed))
