"""Ops that pick values by comparing them. Rounding keeps order, so it commutes with these too."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import op_of, optional_operand
from requant.grid import Grid, Interval
from requant.ops import dimensions
from requant.ops.intervals import Operands
from requant.ops.movement import MOVE
from requant.ops.rule import ACTIVATION, Kind, Table, Trait, rows


def clamp_limits(node: ir.Node) -> Interval | None:
    """The limits of a Relu, or of a Clip whose limits are constants in order."""
    if op_of(node) != "Clip":
        return Interval(0.0, math.inf) if op_of(node) == "Relu" else None
    limits = list(Interval())
    for side in (0, 1):
        if (value := optional_operand(node, side + 1)) is not None:
            limit = values_of(value)
            if limit is None or limit.size != 1:
                return None
            limits[side] = float(limit.item())
    return Interval(*limits) if limits[0] <= limits[1] else None


def _clamped(node: ir.Node, span: Interval) -> Interval:
    return span.clamped(clamp_limits(node) or Interval())


def _extreme(node: ir.Node, inputs: Operands) -> Interval:
    pick = max if node.op_type == "Max" else min
    return Interval(pick(span.low for span in inputs), pick(span.high for span in inputs))


def _magnitudes(grid: Grid) -> Grid | None:
    """A grid that holds |x| for each x on `grid`."""
    lowest = grid.storage.lowest
    fits = np.all(2 * grid.zero_point - grid.qmin <= grid.storage.highest)
    return grid.full if fits else grid.full.but(zero_point=np.full_like(grid.zero_point, lowest))


def _both_signs(grid: Grid) -> Grid | None:
    """`grid`, if it reaches as far below zero as above."""
    return grid if np.all(grid.zero_point - grid.qmin >= grid.qmax - grid.zero_point) else None


_SELECT = replace(MOVE, kind=Kind.SELECT, links=dimensions.broadcast)
_CLAMP = replace(
    _SELECT,
    when=lambda node: clamp_limits(node) is not None,
    image=lambda node, inputs: _clamped(node, inputs[0]),
    preimage=_clamped,
)
_ABS = replace(
    _SELECT,
    image=lambda node, inputs: Interval(0.0, inputs[0].magnitude),
    preimage=lambda node, window: Interval(-window.magnitude, window.magnitude),
    forward=_magnitudes,
    backward=_both_signs,
)

TABLE: Table = {
    # Rounding makes ties, and ties change the indices.
    **rows(
        "MaxPool",
        replace(_SELECT, links=dimensions.pool, when=lambda node: len(node.outputs) == 1, condition="no indices"),
        traits=Trait.IMAGE,
    ),
    **rows("GlobalMaxPool", replace(_SELECT, links=dimensions.pool), traits=Trait.IMAGE),
    **rows("ReduceMax ReduceMin", replace(_SELECT, links=dimensions.reduce)),
    **rows("Max Min", replace(_SELECT, data=None, image=_extreme), traits=ACTIVATION | Trait.FOLDABLE),
    **rows("Relu", _CLAMP, traits=ACTIVATION),
    **rows("Clip", replace(_CLAMP, literals=(1, 2), condition="constant limits"), traits=ACTIVATION | Trait.FOLDABLE),
    **rows("Abs", _ABS, traits=ACTIVATION | Trait.FOLDABLE),
}
