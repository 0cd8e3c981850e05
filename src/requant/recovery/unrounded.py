"""The same weights with activations unrounded: what `--repair` takes a model to have meant."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from requant.execution.observe import observe
from requant.execution.session import Feed
from requant.graph.constants import is_constant
from requant.graph.edit import Edit, copy_of
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import connected, fixed_values, name_of, op_of, operand, producer_of, readers
from requant.grid import Array, Grid, Interval
from requant.kernels.layer import LAYER_OPS
from requant.ops import before_moves, rule_of
from requant.passes.quantize.rounding import Rounding
from requant.recovery.alternatives import TensorGroup

_FEWEST_CODES = 127
"""A network has been trained for a grid with fewer, which is then a part of what it means."""
_ACTIVATIONS = (Interval(0.0, 6.0), Interval(0.0, 1.0), Interval(-1.0, 1.0))
"""Clips that quantizers leave to the grid after them, as they do a Relu."""
_LINEAR = (*LAYER_OPS, "Add", "Sum", "BatchNormalization", "InstanceNormalization")


class Unrounded:
    def __init__(self, model: ir.Model, feeds: Iterable[Feed]) -> None:
        """`model` is lifted, and is not changed."""
        pairs = _activation_pairs(model)
        self.clamps = {name_of(pair.outputs[0]): _clamp_of(pair) for pair in pairs}
        """By the output of each pair, the activation that it serves as."""
        # A Softmax has the range of a Clip; and outliers make a step so wide that zero is the lowest code.
        idle = [pair for pair in pairs if self._clamp(pair) != Interval() and not _lies_between_layers(pair)]
        for tensors in observe(self._without(model), map(operand, idle), feeds) if idle else ():
            idle = [pair for pair in idle if _is_within(tensors[name_of(operand(pair))], self._clamp(pair), pair)]
        self.clamps |= {name_of(pair.outputs[0]): Interval() for pair in idle}
        self.model = self._without(model)
        self.groups = [
            TensorGroup(name_of(operand(group[0])), tuple(Rounding(name_of(p.outputs[0]), node_grid(p)) for p in group))
            for group in connected(pairs, _tied)
        ]

    def unround(self, edit: Edit, pair: ir.Node) -> ir.Value:
        """Put its clamp, or a copy, in the place of a pair."""
        (low, high), at = self._clamp(pair), edit.at(pair, like=pair.outputs[0])
        source = operand(pair)
        new = at.Clip(source, low, high) if high < math.inf else at.Relu(source) if low == 0 else at.Identity(source)
        producer_of(new).meta["was_pair"] = True
        edit.rebuild(pair, new)
        return new

    def _clamp(self, pair: ir.Node) -> Interval:
        return self.clamps[name_of(pair.outputs[0])]

    def _without(self, model: ir.Model) -> ir.Model:
        edit = Edit(copy := copy_of(model))
        for pair in _activation_pairs(copy):
            self.unround(edit, pair)
        return copy


def _activation_pairs(model: ir.Model) -> list[ir.Node]:
    fixed = fixed_values(model)
    pairs = [node for node in model.graph if op_of(node) == PAIR and operand(node) not in fixed]
    return [pair for pair in pairs if node_grid(pair).qmax - node_grid(pair).qmin >= _FEWEST_CODES]


def _clamp_of(pair: ir.Node) -> Interval:
    grid: Grid = node_grid(pair)
    if not grid.per_tensor:
        starts_at_zero = (grid.zero_point == grid.qmin).all()
        return Interval(0.0) if starts_at_zero else Interval()
    low, high = grid.bounds
    # A scale that is a power of two ends near 1 by itself.
    for ends in _ACTIVATIONS if math.frexp(grid.step)[0] != 0.5 else ():
        if abs(low - ends.low) <= grid.step * bool(ends.low) and abs(high - ends.high) <= grid.step * (
            1 if ends.low else 0.1
        ):
            return ends
    return Interval(0.0) if low == 0 else Interval()


def _is_within(array: Array, clamp: Interval, pair: ir.Node) -> bool:
    step = node_grid(pair).step
    return bool(clamp.low - step < array.min(initial=0) and array.max(initial=0) < clamp.high + step)


def _lies_between_layers(pair: ir.Node) -> bool:
    """Whether the tensor lies between two layers, where there must have been an activation."""
    after = list(readers(pair.outputs[0]))
    for node in after:
        if op_of(node) == PAIR or rule_of(node).commutes or op_of(node).endswith("Pool"):
            after += [reader for reader in readers(node.outputs[0]) if reader not in after]
    feeds_layer = any(op_of(node) in LAYER_OPS and is_constant(node.inputs[1]) for node in after)
    return feeds_layer and op_of(before_moves(operand(pair)).producer()) in _LINEAR


def _tied(pair: ir.Node) -> list[ir.Node]:
    """The pairs on the same grid, with nothing but data movement in between."""
    maker = operand(pair).producer()
    moves = [node for node in [maker, *readers(pair.outputs[0])] if node is not None and rule_of(node).commutes]
    near = [maker, *readers(pair.outputs[0]), *operand(pair).consumers()]
    near += [other for node in moves for other in (*node.predecessors(), *node.successors())]
    return [node for node in near if node is not None and op_of(node) == PAIR and node_grid(node) == node_grid(pair)]
