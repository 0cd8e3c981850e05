"""How far a region of an ONNX result may stray. The reference's own grids set the limits, and no pass does."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from requant.execution.metrics import differences, sqnr_db
from requant.frontend.codes import same_step
from requant.frontend.lift import RAW_OPS, read_grid
from requant.graph.constants import tensor_of
from requant.graph.lower import Meaning
from requant.graph.names import values_by_name
from requant.graph.nodes import (
    bodies,
    is_float,
    name_of,
    needs,
    op_of,
    operand,
    optional_operand,
    produced_by,
    producer_of,
)
from requant.grid import Grid, Interval
from requant.kernels.layer import LAYER_OPS
from requant.ops import rule_of
from requant.ops.qoperators import is_layer
from requant.record import RegionCheck
from requant.verification.kinds import after_decisions, measure_of
from requant.verification.replay import Anchor, Column, Measure, judge
from requant.verification.runtime import Tolerance

_RARE = 0.05
_TIE = 1e-3
_MOST_NEW_GRIDS = 3
"""Each new grid in a region may move it by a step, and so many count."""
_SLACK_FLOOR_DB = 15.0
"""A new grid that no stated one follows excuses no more than this."""


class RegionJudge:
    def __init__(
        self, reference: ir.Model, result: ir.Model, anchors: Mapping[ir.Value, Anchor], tolerance: Tolerance
    ) -> None:
        self._known, self._anchors, self._tolerance = values_by_name(reference), anchors, tolerance
        self._rounded, self._decided = _approximate_sources(result, anchors), after_decisions(result, anchors)

    def judge(self, value: ir.Value, anchor: Anchor, wants: Column, gots: Column) -> RegionCheck:
        node, rounded = culprit(value, self._anchors), self._rounded[value]
        place, more = (anchor.reference, name_of(node), node.op_type), min(len(rounded), _MOST_NEW_GRIDS)
        tolerance = replace(self._tolerance, steps=self._tolerance.steps + more, mean=self._tolerance.mean + more / 2)
        stated = self._model_grid(anchor.reference)
        grid = anchor.grid or stated
        if grid is None or any(want.shape != got.shape for want, got in zip(wants, gots, strict=True)):
            region = region_of(value, self._anchors)
            slack = sum(float(each.scale.max()) for each in rounded) * (sqnr_db(wants, gots) >= _SLACK_FLOOR_DB)
            tolerance = replace(tolerance, slack=slack + max(map(_bias_unit, region), default=0.0))
            measure = measure_of(self._known[anchor.reference], wants[0].dtype, decided=value in self._decided)
            return judge(place, wants, gots, tolerance, measure)
        if lost := _lost_in_kernel(node, grid, tolerance):
            tolerance = replace(tolerance, steps=tolerance.steps + lost, mean=tolerance.mean + lost)
        holds_codes = anchor.grid is not None and anchor.real is None
        if stated is not None and anchor.rounded and (detail := _other_grid(stated, grid, wants)):
            return RegionCheck(*place, False, sqnr_db(wants, [grid.round(want) for want in wants]), detail=detail)
        wants = [grid.centered(grid.quantize(want)) for want in wants]
        if anchor.grid is None:  # floats that should lie on the grid, and may not
            gots = [got / grid.spread(grid.scale.astype(np.float64), got.shape) for got in gots]
        else:
            gots = [grid.centered(got if holds_codes else grid.quantize(got)) for got in gots]
        for outer, inner in _tied_limits(self._known.get(anchor.reference), grid):
            wants, gots = ([np.where(array == outer, inner, array) for array in side] for side in (wants, gots))
        check = judge(place, wants, gots, tolerance, Measure.STEPS)
        if check.passed or check.limit is None:
            return check
        moved = sum(np.count_nonzero(differences(w, g) > check.limit) for w, g in zip(wants, gots, strict=True))
        moved_share = moved / sum(want.size for want in wants)
        if value in self._decided and 0 < moved_share <= tolerance.turned:
            return replace(check, passed=True, detail="a few decisions fell the other way")
        if (coarser := _step_before(value, self._anchors) / grid.step) <= 1 or (not rounded and moved_share >= _RARE):
            return check
        # One flipped code of the uncut pair is many steps of this grid. Pairs that were merged move most values.
        wider = replace(tolerance, steps=math.ceil(check.limit * coarser) + 1, mean=tolerance.mean * coarser)
        return judge(place, wants, gots, wider, Measure.STEPS)

    def _model_grid(self, name: str) -> Grid | None:
        """The grid that the reference's tensor lies on."""
        value = self._known.get(name)
        node = produced_by(value, *RAW_OPS) if is_float(value) else None
        grid = None if node is None else read_grid(node)
        return grid if isinstance(grid, Grid) and grid.stable and grid.storage.bits <= 16 else None


def _tied_limits(value: ir.Value | None, grid: Grid) -> list[tuple[int, int]]:
    """The outer and the inner step around each limit of a bounded op that lies halfway between two.

    Tanh's -1 is such a tie on a step of 2/255, and a saturated Tanh gives little else.
    """
    while value is not None and produced_by(value, *RAW_OPS) is not None:
        value = operand(producer_of(value))
    if value is None or (node := value.producer()) is None or not grid.per_tensor:
        return []
    limits = (limit / grid.step for limit in rule_of(node).bounds(node, lambda _: Interval()))
    return [
        (round(limit + outward), round(limit - outward))
        for limit, outward in zip(limits, (-0.5, 0.5), strict=True)
        if math.isfinite(limit) and abs(limit % 1 - 0.5) < _TIE
    ]


def _other_grid(stated: Grid, grid: Grid, wants: Column) -> str:
    """A scale or a zero point that is a little off moves no value by more than rounding does, so it is looked at."""
    if not (stated.per_tensor and grid.per_tensor):
        return ""
    if same_step(stated, grid):
        # A range that lies further off shows in the values, unless they never reach there.
        shifted = 0.5 < abs(stated.bounds[0] - grid.full.bounds[0]) / grid.step < 2.5
        alike = not shifted or grid.storage.bits != stated.storage.bits or grid.narrowed
    else:
        alike = grid.step < stated.step and all(map(grid.full.holds, wants))
    return "" if alike else f"it writes {grid}, where the reference has {stated}"


def _approximate_sources(result: ir.Model, anchors: Mapping[ir.Value, Anchor]) -> dict[ir.Value, frozenset[Grid]]:
    """For each tensor, the grids in its region that round differently from the reference."""
    sources: dict[ir.Value, frozenset[Grid]] = {}

    def passed_on(value: ir.Value) -> frozenset[Grid]:
        meaning: Meaning | None = value.meta.get("meaning")
        own = frozenset([meaning.grid] if meaning is not None and meaning.approximate else [])
        return own if value in anchors else own | sources.get(value, frozenset())

    for node in result.graph:
        inner = [value for body in bodies(node) for each in body.all_nodes() for value in each.outputs]
        found = frozenset[Grid]().union(*map(passed_on, [*needs(node), *inner]))
        sources.update(dict.fromkeys(node.outputs, found))
    return sources


def _step_before(value: ir.Value, anchors: Mapping[ir.Value, Anchor]) -> float:
    """The coarsest step among the pairs inside a tensor's region that no layer separates from it."""
    steps = [0.0]
    for node in region_of(value, anchors):
        if is_layer(node.op_type):
            break
        if node.op_type == "QuantizeLinear" and not isinstance(grid := read_grid(node), str):
            steps.append(grid.step)
    return max(steps)


def _bias_unit(node: ir.Node) -> float:
    """One count of a layer's accumulator, if it has a bias that may be rounded to those."""
    biased = optional_operand(node, 2) is not None or any(op_of(after) == "Add" for after in node.successors())
    return _count(_factor_grids(node)) if biased else 0.0


def _lost_in_kernel(node: ir.Node, result: Grid, tolerance: Tolerance) -> int:
    """The whole steps that a 16-bit layer loses on a runtime whose arithmetic is narrower than its grids."""
    grids = _factor_grids(node) if tolerance.dropped_counts or tolerance.multiplier_error else []
    if not grids or grids[0].storage.bits != 16 or not result.per_tensor:
        return 0
    computed = tensor_of(operand(producer_of(operand(node, 1)))) is None
    shift = tolerance.multiplier_error * (int(result.zero_point) - result.storage.lowest) * computed
    return math.floor(tolerance.dropped_counts * _count(grids) / result.step + shift)


def _factor_grids(node: ir.Node) -> list[Grid]:
    """The grids of a layer's input and weight, if both have one."""
    makers = [produced_by(value, *RAW_OPS) for value in node.inputs[:2]] if op_of(node) in LAYER_OPS else []
    grids = [grid for maker in makers if maker is not None and not isinstance(grid := read_grid(maker), str)]
    return grids if len(grids) == 2 else []


def _count(factors: list[Grid]) -> float:
    return math.prod(float(np.abs(grid.scale).max()) for grid in factors) if factors else 0.0


def region_of(value: ir.Value, anchors: Mapping[ir.Value, Anchor], limit: int = 64) -> list[ir.Node]:
    """The nodes that lead to a value from the cuts before it, nearest first."""
    nodes = [node] if (node := value.producer()) is not None else []
    for node in nodes:
        before = (source.producer() for source in needs(node) if source not in anchors)
        nodes += [other for other in dict.fromkeys(before) if other is not None and other not in nodes]
        if len(nodes) > limit:
            break
    return nodes


def culprit(value: ir.Value, anchors: Mapping[ir.Value, Anchor]) -> ir.Node:
    """The node to name for a region: its nearest layer, else its nearest op that computes."""
    nodes = region_of(value, anchors)
    computing = [node for node in nodes if "uantizeLinear" not in node.op_type and op_of(node) != "Clip"]
    return next((n for n in computing if is_layer(n.op_type)), (computing or nodes)[0])
