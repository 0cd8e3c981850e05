"""Which Q/DQ pairs also serve as a Relu or a Clip. Quantizers drop such an op, and leave its work to the pair's range.

A range that cuts values off is then a part of what the model means, and no damage.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.execution.observe import observe
from requant.execution.session import Feed
from requant.graph.constants import is_constant
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import name_of, op_of, operand, readers
from requant.grid import Array, Grid, Interval
from requant.kernels.layer import LAYER_OPS
from requant.ops import before_moves, rule_of

Clamps = dict[ir.Node, Interval]
WithClamps = Callable[[Clamps], ir.Model]
"""Gives a copy of the model that has these clamps in the place of its pairs."""

_ACTIVATIONS = (Interval(0.0, 6.0), Interval(0.0, 1.0), Interval(-1.0, 1.0))
_LINEAR = (*LAYER_OPS, "Add", "Sum", "BatchNormalization", "InstanceNormalization")
_ROUND_UNIT, _WIDEST_ROUND = 0.25, 1024
_OFTEN = 0.02
"""A range that cuts off a smaller share of the values may have been set by a percentile."""
_MOST_MISFITS = 0.05
_OVERFLOW, _UNDERFLOW = 1.25, 0.6
"""The most and the least of a calibrated range that other samples of the same kind may fill."""


@dataclass
class _Extent:
    """What the samples put on a grid."""

    grid: Grid
    low: float = 0.0
    high: float = 0.0
    beyond: int = 0
    size: int = 0

    def add(self, array: Array, clamp: Interval) -> None:
        (low, high), step, array = self.grid.bounds, self.grid.step, array.clip(*clamp)
        self.low, self.high = float(array.min(initial=self.low)), float(array.max(initial=self.high))
        self.beyond += int(np.count_nonzero((array < low - step) | (array > high + step)))
        self.size += array.size

    @property
    def filled(self) -> float:
        low, high = self.grid.bounds
        return (self.high - self.low) / (high - low)


def usual_clamps(pairs: Sequence[ir.Node], with_clamps: WithClamps, feeds: Sequence[Feed]) -> Clamps:
    """The common activations, and integer Clips."""
    clamps = {pair: _usual_clamp(node_grid(pair)) for pair in pairs}
    # A Softmax has the range of a Clip; and outliers make a step so wide that zero is the lowest code.
    idle = [pair for pair in pairs if clamps[pair] != Interval() and not _lies_between_layers(pair)]
    for tensors in observe(with_clamps(clamps), map(operand, idle), feeds) if idle else ():
        idle = [pair for pair in idle if _is_within(tensors[name_of(operand(pair))], clamps[pair], pair)]
    return clamps | dict.fromkeys(idle, Interval())


def other_clamps(usual: Clamps, with_clamps: WithClamps, feeds: Sequence[Feed]) -> Clamps:
    """Clips with any limits. A quantizer measured the tensors after a Clip with the Clip in place, so their ranges fit
    only while it clamps. After a range that is merely too narrow, they fit without it."""
    pairs = [pair for pair in usual if node_grid(pair).per_tensor and node_grid(pair).stable]
    bounds = {pair: Interval(*node_grid(pair).bounds) for pair in pairs}
    free = _extents(with_clamps(usual), pairs, usual, feeds)
    round_ones = [pair for pair in pairs if free[pair].beyond and _has_round_width(node_grid(pair))]
    if not round_ones and not _cutting(free):
        return {}
    held = _extents(with_clamps(usual | bounds), pairs, usual, feeds)
    starved = {pair for pair in pairs if held[pair].filled < _UNDERFLOW < free[pair].filled < _OVERFLOW}
    found = {pair: bounds[pair] for pair in round_ones if starved.isdisjoint(_next_pairs(pair))}
    if (cutting := _cutting(held) - found.keys()) and found:
        free = _extents(with_clamps(usual | found), pairs, usual, feeds)
    fitting = {pair for pair in pairs if _UNDERFLOW / 2 < held[pair].filled < _OVERFLOW}
    proved: set[ir.Node] = set()
    for pair in (pair for pair in reversed(pairs) if pair in cutting and before_moves(operand(pair)).producer()):
        after = {each for each in _next_pairs(pair, past=found) if each in held}
        stacked = after & proved if _is_activation(pair) else set()
        if after <= fitting | stacked and (stacked or any(free[each].filled > _OVERFLOW for each in after)):
            proved.add(pair)
    # Where other ranges are too narrow as well, the quantizer had samples of another kind.
    misfits = [pair for pair in pairs if held[pair].filled >= _OVERFLOW and pair not in proved and pair not in found]
    if len(misfits) > max(1, _MOST_MISFITS * len(pairs)):
        return found
    # A range that is too narrow changes all that follows it, so later ranges prove nothing.
    return found | {pair: bounds[pair] for pair in proved - _downstream(cutting - proved)}


def stated_clamp(grid: Grid) -> Interval:
    """What the grid alone suggests, for a tensor that cannot be watched."""
    return Interval(*grid.bounds) if grid.per_tensor and grid.stable and _has_round_width(grid) else _usual_clamp(grid)


def _extents(model: ir.Model, pairs: list[ir.Node], usual: Clamps, feeds: Sequence[Feed]) -> dict[ir.Node, _Extent]:
    extents = {pair: _Extent(node_grid(pair)) for pair in pairs}
    for tensors in observe(model, map(operand, pairs), feeds) if pairs else ():
        for pair, extent in extents.items():
            extent.add(tensors[name_of(operand(pair))], usual[pair])
    return extents


def _cutting(extents: Mapping[ir.Node, _Extent]) -> set[ir.Node]:
    return {pair for pair, extent in extents.items() if extent.beyond > _OFTEN * extent.size}


def _usual_clamp(grid: Grid) -> Interval:
    if not grid.per_tensor:
        starts_at_zero = (grid.zero_point == grid.qmin).all()
        return Interval(0.0) if starts_at_zero else Interval()
    low, high = grid.bounds
    # Codes that fill fewer bits, with or without the lowest, are a narrower type and no Clip.
    if not any((grid.qmax - grid.qmin + spare).bit_count() == 1 for spare in (1, 2)):
        cuts_low = grid.qmin > grid.storage.lowest + 1 or low == 0
        return Interval(low if cuts_low else -math.inf, high if grid.qmax < grid.storage.highest else math.inf)
    # A scale that is a power of two ends near 1 by itself.
    for ends in _ACTIVATIONS if math.frexp(grid.step)[0] != 0.5 else ():
        slack = grid.step * (1 if ends.low else 0.1)
        if abs(low - ends.low) <= grid.step * bool(ends.low) and abs(high - ends.high) <= slack:
            return ends
    return Interval(0.0) if low == 0 else Interval()


def _has_round_width(grid: Grid) -> bool:
    """A round width, as from 0 to 20, suggests a Clip and not a measured range, unless the scale is round too."""
    width = grid.step * (grid.qmax - grid.qmin)
    has_round_step = math.frexp(grid.step)[0] == 0.5 or math.isclose(grid.step, float(f"{grid.step:.2g}"), rel_tol=2e-7)
    is_round = width <= _WIDEST_ROUND and math.isclose(width, round(width / _ROUND_UNIT) * _ROUND_UNIT, rel_tol=2e-7)
    return is_round and not has_round_step


def _is_within(array: Array, clamp: Interval, pair: ir.Node) -> bool:
    step = node_grid(pair).step
    return bool(clamp.low - step < array.min(initial=0) and array.max(initial=0) < clamp.high + step)


def _is_activation(pair: ir.Node) -> bool:
    return node_grid(pair).bounds[0] == 0 and _lies_between_layers(pair)


def _lies_between_layers(pair: ir.Node) -> bool:
    """Whether the tensor lies between two layers, where there must have been an activation."""
    after = list(readers(pair.outputs[0]))
    for node in after:
        if op_of(node) == PAIR or rule_of(node).commutes or op_of(node).endswith("Pool"):
            after += [reader for reader in readers(node.outputs[0]) if reader not in after]
    feeds_layer = any(op_of(node) in LAYER_OPS and is_constant(node.inputs[1]) for node in after)
    return feeds_layer and op_of(before_moves(operand(pair)).producer()) in _LINEAR


def _next_pairs(pair: ir.Node, past: Container[ir.Node] = ()) -> list[ir.Node]:
    """The first pairs on other grids that its values reach."""

    def is_other(node: ir.Node) -> bool:
        return op_of(node) == PAIR and node_grid(node) != node_grid(pair) and node not in past

    return list(filter(is_other, _downstream([pair], is_other)))


def _downstream(starts: Iterable[ir.Node], ends: Callable[[ir.Node], bool] = lambda node: False) -> set[ir.Node]:
    pending, reached = list(starts), set[ir.Node]()
    for node in pending:
        new = {reader for value in node.outputs for reader in readers(value)} - reached
        pending += (each for each in new if not ends(each))
        reached |= new
    return reached
