"""Try out grids before they are put in the model, and see what they cost its outputs."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from requant.graph.edit import Edit
from requant.graph.lifted import Origin
from requant.graph.lower import lower
from requant.graph.names import values_by_name
from requant.graph.nodes import is_float, name_of, needs, producer_of
from requant.grid import Array, Grid
from requant.ops import Trait, has_trait
from requant.runtimes.metrics import sqnr_db
from requant.runtimes.ort import load_reference
from requant.runtimes.session import Feed


class Trial:
    """A copy of the model in which each new pair can be switched on and off, so that it is loaded only once."""

    def __init__(self, model: ir.Model, grids: Mapping[ir.Value, Grid], feeds: Sequence[Feed]) -> None:
        copy = model.clone()
        edit, known = Edit(copy), values_by_name(copy)
        edit.expose(watched := _watched(copy))
        alive = {value: twin for value in grids if (twin := known[name_of(value)]).uses()}
        self._switches = {value: _add_switch(edit, twin, grids[value]) for value, twin in alive.items()}
        lower(edit, contrib=True)
        self._session, self._feeds = load_reference(copy) if watched else None, feeds
        self._reference = self._run((), len(feeds))

    def decibels(self, rounded: Collection[ir.Value], count: int | None = None) -> float:
        """Signal to noise of the worst output on the first `count` samples, with these tensors rounded."""
        outputs = self._run(rounded, count)
        columns = zip(zip(*self._reference[:count], strict=True), zip(*outputs, strict=True), strict=True)
        return min((sqnr_db(wants, gots) for wants, gots in columns), default=math.inf)

    def _run(self, rounded: Collection[ir.Value], count: int | None) -> list[list[Array]]:
        on = set(rounded)
        switches = {name: np.array(value in on) for value, name in self._switches.items()}
        return [self._session({**feed, **switches}) if self._session else [] for feed in self._feeds[:count]]


def _add_switch(edit: Edit, value: ir.Value, grid: Grid) -> str:
    switch = ir.val(edit.names.value(f"{name_of(value)}_switch"), ir.DataType.BOOL, ir.Shape([]))
    edit.model.graph.inputs.append(switch)
    rounded = edit.pair_for_all(value, grid, Origin("calibrated"))
    # The Where must stand after the pair, but may read it only once it has taken over its readers.
    where = producer_of(chosen := edit.at().Where(rounded, value, value, like=value))
    where.replace_input_with(0, switch)
    ir.convenience.replace_all_uses_with(rounded, chosen, replace_graph_outputs=True)
    where.replace_input_with(1, rounded)
    return name_of(switch)


def _watched(model: ir.Model) -> list[ir.Value]:
    """The float outputs. A ranking jumps at the least noise, so the scores that it reads are watched in its place."""
    decided: set[ir.Value] = set()
    watched: list[ir.Value] = []
    for node in model.graph:
        inputs = needs(node)
        ends_in_integers = any(value.is_graph_output() and not is_float(value) for value in node.outputs)
        if not decided.isdisjoint(inputs):
            decided.update(node.outputs)
        elif has_trait(node, Trait.DECISION) or ends_in_integers:
            decided.update(node.outputs)
            watched += inputs
    watched += [value for value in model.graph.outputs if value not in decided]
    return [value for value in dict.fromkeys(watched) if is_float(value) and value.producer() is not None]
