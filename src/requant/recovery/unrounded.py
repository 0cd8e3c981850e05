"""The same weights with activations unrounded: what `--repair` takes a model to have meant."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from requant.execution.session import Feed
from requant.graph.edit import Edit, copy_of
from requant.graph.lifted import PAIR, node_grid
from requant.graph.names import values_by_name
from requant.graph.nodes import connected, fixed_values, name_of, nodes_of, op_of, operand, producer_of, readers
from requant.grid import Interval
from requant.ops import rule_of
from requant.passes.quantize.rounding import Rounding
from requant.recovery.alternatives import TensorGroup
from requant.recovery.clamps import Clamps, other_clamps, stated_clamp, usual_clamps
from requant.recovery.dynamic import unround_dynamic

_FEWEST_CODES = 127
"""A network has been trained for a grid with fewer, which is then a part of what it means."""


class Unrounded:
    def __init__(self, model: ir.Model, feeds: Sequence[Feed]) -> None:
        """`model` is lifted, and is not changed."""
        self._lifted, self._values, self._feeds = model, values_by_name(model), feeds
        fixed = fixed_values(model)
        pairs = [node for node in nodes_of(model, PAIR) if operand(node) not in fixed and _has_many_codes(node)]
        self._nested = {pair: stated_clamp(node_grid(pair)) for pair in pairs if pair.graph is not model.graph}
        self._clamps = usual_clamps([pair for pair in pairs if pair.graph is model.graph], self._with_clamps, feeds)
        self.model = self._with_clamps(self._clamps)
        measured = [TensorGroup(name, tuple(each)) for name, each in unround_dynamic(Edit(copy_of(model))).items()]
        outer = {node.name for node in model.graph}
        inside = [x for x in measured if not all(outer.issuperset(each.layers) for each in x.roundings)]
        self.groups = [*map(_group, connected(self._clamps, _tied)), *(x for x in measured if x not in inside)]
        self.nested_groups = [*map(_group, connected(self._nested, _tied)), *inside]
        """Those inside If, Loop and Scan."""

    def find_other_clamps(self) -> bool:
        """Tells whether there are any. It takes up to three runs that watch every rounded tensor."""
        if found := other_clamps(self._clamps, self._with_clamps, self._feeds):
            self._clamps |= found
            self.model = self._with_clamps(self._clamps)
        return bool(found)

    def unround(self, edit: Edit, pair: ir.Node) -> ir.Value:
        """In any copy of the model, put its clamp or an Identity in the place of a pair."""
        original = producer_of(self._values[name_of(pair.outputs[0])])
        return _replace(edit, pair, self._nested.get(original) or self._clamps[original])

    def _with_clamps(self, clamps: Clamps) -> ir.Model:
        edit, values = Edit(copy := copy_of(self._lifted)), values_by_name(copy)
        for pair, clamp in (clamps | self._nested).items():
            _replace(edit, producer_of(values[name_of(pair.outputs[0])]), clamp)
        unround_dynamic(edit)
        return copy


def _replace(edit: Edit, pair: ir.Node, clamp: Interval) -> ir.Value:
    at, source = edit.at(pair, like=pair.outputs[0]), operand(pair)
    if clamp == Interval(0.0):
        new = at.Relu(source)
    else:
        limits = [limit if math.isfinite(limit) else None for limit in clamp]
        new = at.Identity(source) if clamp == Interval() else at.Clip(source, *limits)
    producer_of(new).meta["was_pair"] = True
    edit.rebuild(pair, new)
    return new


def _has_many_codes(pair: ir.Node) -> bool:
    return node_grid(pair).qmax - node_grid(pair).qmin >= _FEWEST_CODES


def _group(pairs: list[ir.Node]) -> TensorGroup:
    return TensorGroup(name_of(operand(pairs[0])), tuple(Rounding(name_of(p.outputs[0]), node_grid(p)) for p in pairs))


def _tied(pair: ir.Node) -> list[ir.Node]:
    """The pairs on the same grid, with nothing but data movement in between."""
    maker = operand(pair).producer()
    moves = [node for node in [maker, *readers(pair.outputs[0])] if node is not None and rule_of(node).commutes]
    near = [maker, *readers(pair.outputs[0]), *operand(pair).consumers()]
    near += [other for node in moves for other in (*node.predecessors(), *node.successors())]
    return [node for node in near if node is not None and op_of(node) == PAIR and node_grid(node) == node_grid(pair)]
