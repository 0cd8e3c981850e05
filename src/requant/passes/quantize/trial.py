"""Try out grids before they are put in the model, and see what they cost its outputs."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from requant.accuracy.fixed_noise import with_fixed_noise
from requant.execution.metrics import sqnr_db
from requant.execution.ort import load_reference, open_session
from requant.execution.ort_child import Settings
from requant.execution.session import Feed
from requant.graph.edit import Edit
from requant.graph.lower import lower
from requant.graph.names import values_by_name
from requant.graph.nodes import is_float, name_of, needs, operand, producer_of
from requant.graph.unrunnable import is_unrunnable
from requant.grid import Array, Grid
from requant.kernels.layer import layers_of
from requant.ops import Trait, has_trait
from requant.passes.quantize.rounding import Rounding
from requant.samples.streams import OnOwnState, States

_MOST_AHEAD = 1 << 28
"""Weights."""


class SwitchableModel:
    """A copy of a lifted model in which each rounding can be switched on and off, so that it is loaded only once."""

    def __init__(self, model: ir.Model, roundings: Iterable[Rounding], *, quick: bool = True) -> None:
        """A `quick` one takes more memory, and may order its sums otherwise than the reference does."""
        copy = model.clone()
        edit, known = Edit(copy), values_by_name(copy)
        watched, self._outputs = watched_values(copy), len(copy.graph.outputs) if States(copy) else 0
        edit.expose([*copy.graph.outputs[: self._outputs], *watched])
        alive = [rounding for rounding in roundings if rounding.tensor in known and known[rounding.tensor].uses()]
        # Those for some readers come first, while the readers still read the tensor itself.
        alive.sort(key=lambda rounding: not rounding.layers)
        self._switches = {each: _add_switch(edit, known[each.tensor], each) for each in alive}
        if quick:
            _dequantize_ahead(edit)
        edit.defer_weights()
        lower(edit, contrib=True)
        load = partial(open_session, settings=Settings(level="ORT_DISABLE_ALL")) if quick else load_reference
        self._session = load(copy) if watched else None

    def run(self, on: Collection[Rounding], feeds: Iterable[Feed]) -> list[list[Array]]:
        """The watched values, for each feed. The frames of a stream run on the state that these roundings leave."""
        on = set(on)
        switches = {name: np.array(rounding in on) for rounding, name in self._switches.items()}
        if (session := self._session) is None:
            return [[] for _ in feeds]
        run = OnOwnState(lambda _, feed: session({**feed, **switches}), lambda outputs: outputs)
        return [run(position, feed)[self._outputs :] for position, feed in enumerate(feeds)]


class Trial:
    """What new pairs do to the signal to noise of the outputs."""

    def __init__(self, model: ir.Model, grids: Mapping[ir.Value, Grid], feeds: Sequence[Feed]) -> None:
        steady = with_fixed_noise(model)
        self._roundings = {value: Rounding(name_of(value), grid) for value, grid in grids.items()}
        self._switchable, self._feeds = SwitchableModel(steady, self._roundings.values(), quick=False), feeds
        self._reference = self._switchable.run((), feeds)

    def decibels(self, rounded: Collection[ir.Value], count: int | None = None) -> float:
        """Signal to noise of the worst output on the first `count` samples, with these tensors rounded."""
        outputs = self._switchable.run(
            [self._roundings[value] for value in rounded if value in self._roundings], self._feeds[:count]
        )
        columns = zip(zip(*self._reference[:count], strict=True), zip(*outputs, strict=True), strict=True)
        return min((sqnr_db(wants, gots) for wants, gots in columns), default=math.inf)


def _add_switch(edit: Edit, value: ir.Value, rounding: Rounding) -> str:
    switch = ir.val(edit.names.value(f"{name_of(value)}_switch"), ir.DataType.BOOL, ir.Shape([]))
    edit.model.graph.inputs.append(switch)
    if rounding.layers:
        layers = [node for node in _downstream_layers(value) if node.name in rounding.layers]
        if not layers:
            return name_of(switch)
        value = operand(layers[0])
    rounded = rounding.build(edit, value)
    # The Where stands after its first input, and so gets its switch only once it is in place.
    where = producer_of(chosen := edit.at().Where(rounded, rounded, value, like=value))
    where.replace_input_with(0, switch)
    if rounding.layers:
        for node in layers:
            node.replace_input_with(0, chosen)
    else:
        edit.interpose(value, chosen, rounded)
    return name_of(switch)


def _downstream_layers(value: ir.Value) -> list[ir.Node]:
    """The layers that read a tensor, directly or behind the switches that are there already."""
    nodes = list(value.consumers())
    for node in nodes:
        if node.op_type == "Where" and node.inputs[0] is not None and node.inputs[0].is_graph_input():
            nodes += node.successors()
    return nodes


def _dequantize_ahead(edit: Edit) -> None:
    """Dequantize the weights once, or every trial would do it again."""
    weights = {layer.node: stored for layer in layers_of(edit.model) if (stored := layer.stored) is not None}
    if sum(stored.tensor.size for stored in weights.values()) <= _MOST_AHEAD:
        for node, stored in weights.items():
            edit.set_constant(node, 1, stored.as_floats())


def watched_values(model: ir.Model) -> list[ir.Value]:
    """The float outputs. A ranking jumps at the least noise, so the scores that it reads are watched in its place."""
    decided: set[ir.Value] = set()
    watched: list[ir.Value] = []
    for node in model.graph:
        inputs = needs(node)
        ends_in_integers = any(value.is_graph_output() and not is_float(value) for value in node.outputs)
        if not decided.isdisjoint(inputs):
            decided.update(node.outputs)
        elif has_trait(node, Trait.DECISION) or ends_in_integers or is_unrunnable(node):
            decided.update(node.outputs)
            watched += inputs
    watched += [value for value in model.graph.outputs if value not in decided]
    return [value for value in dict.fromkeys(watched) if is_float(value) and value.producer() is not None]
