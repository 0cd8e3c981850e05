"""Tell weights that were only rounded from weights that are wrong."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.execution.metrics import sqnr_db
from requant.frontend.codes import kernel_weight, same_step
from requant.graph.constants import Stored, computed, read, shape_of, tensor_of
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR
from requant.graph.nodes import name_of, op_of, readers, sole_reader
from requant.grid import Array
from requant.kernels.layer import Layer
from requant.ops import affine_of, rule_of
from requant.record import RegionCheck
from requant.verification.comparison.version import Version

_STEPS = 1.01
"""Quantizers that minimize a layer's error may round a weight away from its nearest point."""
_CLOSE_DB = 6.0
"""Any weight is within a step of a grid that is coarse enough. Two bits leave about this."""
_SCALE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Weight:
    """A layer's constant weight, with its output channels first."""

    constant: Stored | ir.TensorProtocol
    axis: int

    @property
    def stored(self) -> Stored | None:
        return self.constant if isinstance(self.constant, Stored) else None

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = list(self.constant.shape if isinstance(self.constant, Stored) else shape_of(self.constant))
        return sizes.pop(self.axis), *sizes

    def values(self) -> Array:
        array = self.constant.values() if isinstance(self.constant, Stored) else read(self.constant)
        return np.moveaxis(array.astype(np.float32, copy=False), self.axis, 0)

    def steps(self) -> Array:
        if (stored := self.stored) is None:
            return np.zeros((), np.float32)
        scales = np.abs(stored.grid.spread(stored.grid.scale.astype(np.float32), stored.shape))
        return np.moveaxis(np.broadcast_to(scales, stored.shape), self.axis, 0)

    def magnitudes(self) -> Array | None:
        return None if self.stored is None else np.moveaxis(np.abs(self.stored.centered()), self.axis, 0)


def weight_of(version: Version, node: ir.Node) -> Weight | None:
    view = version.views.get(name_of(node))
    if view is None:
        return None if (found := kernel_weight(node)) is None else Weight(*found)
    constant = view.stored or tensor_of(view.weight)
    return None if constant is None or view.weight_axis is None else Weight(constant, view.weight_axis)


def on_one_grid(theirs: Weight, ours: Weight) -> bool:
    """Whether both weights lie on one grid, so that running the layer is all the check that it needs."""
    if theirs.stored is None or ours.stored is None:
        return theirs.stored is ours.stored
    return same_step(theirs.stored.grid.but(axis=0), ours.stored.grid.but(axis=0))


def same_codes(theirs: Weight, ours: Weight) -> bool:
    first, second = theirs.magnitudes(), ours.magnitudes()
    return first is not None and second is not None and np.array_equal(first, second)


def adopt_rounding(edit: Edit, layer: Layer, twin: Layer | None, theirs: Weight, ours: Weight) -> bool:
    """If the result's weights are the original's, rounded, give them to the original's `layer` too.

    `twin` is the result's layer. Either model may have folded what follows the layer into its weights.
    """
    wanted, given = theirs.values(), ours.values()
    unfolded_there = (1 / factor for factor in (_folded_factors(twin) if twin else ()) if factor.all())
    for factor in (np.ones(()), *_folded_factors(layer), *unfolded_there):
        column = factor.reshape([-1] + [1] * (wanted.ndim - 1)).astype(np.float32)
        errors = np.abs(given - wanted * column)
        if (errors <= 1e-5 * np.abs(given)).all():
            return False
        within = (errors <= _STEPS * np.maximum(ours.steps(), theirs.steps() * np.abs(column))).all()
        if within and sqnr_db([wanted * column], [given]) >= _CLOSE_DB:

            def unfolded(column: Array = column) -> Array:
                return np.moveaxis(ours.values() / np.where(column == 0, 1, column), 0, theirs.axis)

            assert layer.weight.dtype is not None
            shape = np.moveaxis(wanted, 0, theirs.axis).shape
            edit.set_input(
                layer.node, 1, edit.constant(computed(unfolded, layer.weight.dtype.numpy(), shape), "rounded")
            )
            return True
    return False


def _folded_factors(layer: Layer) -> Iterator[Array]:
    """What the weights would be multiplied by, if one or more of the scale ops after them were folded in."""
    factor, value = np.ones(()), layer.node.outputs[0]
    while (node := sole_reader(value)) is not None and (affine := affine_of(node)) is not None:
        if affine.axis not in (None, layer.output_axis) or (affine.axis is not None and layer.op == "ConvTranspose"):
            return
        factor, value = factor * affine.factor, node.outputs[0]
        if (affine.factor != 1).any():
            yield factor


def wrong_scales(layer: Layer, node: ir.Node, theirs: Weight, ours: Weight) -> RegionCheck | None:
    """For weights with the same codes. A wrong scale on a channel that the inputs hardly excite does not show
    in a run, but it shows here."""
    if _is_rescaled(layer.output):
        return None
    wanted, given = theirs.values(), ours.values()
    before, after = (np.abs(rows).reshape(len(rows), -1).sum(1, dtype=np.float64) for rows in (wanted, given))
    ratios = np.divide(after, before, out=np.ones_like(before), where=before > 0)
    wrong = ~(np.abs(ratios - 1) <= _SCALE_TOLERANCE)
    # A factor on all channels may have moved to a neighbour. If it has not, the run will tell.
    if not wrong.any() or 2 * np.count_nonzero(wrong) > np.count_nonzero(before):
        return None
    channel = int(np.argmax(wrong))
    detail = (
        f"the weight scale of channel {channel} is {ratios[channel]:.3g} times the original's, with the same integers"
    )
    return RegionCheck(
        name_of(layer.weight), name_of(node), node.op_type, False, sqnr_db([wanted], [given]), detail=detail
    )


def _is_rescaled(value: ir.Value, depth: int = 4) -> bool:
    """Whether a scale op follows, which a rewrite may have folded into the weights."""
    return depth > 0 and any(
        affine_of(node) is not None
        or ((op_of(node) == PAIR or rule_of(node).commutes) and _is_rescaled(node.outputs[0], depth - 1))
        for node in readers(value)
    )
