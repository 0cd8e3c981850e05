"""The range that each tensor between an attention mask and its Softmax must hold, for every mask."""

import math
from collections.abc import Mapping
from functools import reduce

import numpy as np
import onnx_ir as ir

from requant.analysis.ranges import Ranges
from requant.decoders.masks import Mask, holds_fill, masks_of
from requant.decoders.roles import Roles
from requant.graph.constants import is_constant, values_of
from requant.graph.lifted import PAIR, grid_of, node_grid, origin_of
from requant.graph.nodes import dims, is_float, nodes_of, op_of, operand, rank
from requant.grid import Array, Interval
from requant.ops import clamp_limits, rule_of

FILL = -5e3
"""The highest fill that is taken for one. Older exports write -10000."""
_LONGEST_ROW = 1 << 15
"""How many slots any row is taken to have, so that graphs of all lengths get the same grids."""
_MOST_HOPS = 16
_ZERO = Interval(0.0, 0.0)


def attention_masks(model: ir.Model) -> list[Mask]:
    if not any(nodes_of(model, "Softmax")):
        return []
    inputs = Roles(model).additive_masks
    return list(masks_of(model, lambda value: _holds_fill(value) or value in inputs))


def _holds_fill(value: ir.Value) -> bool:
    """True for a very negative constant, and for a tensor on so coarse a grid that it holds nothing else."""
    if not is_float(value):
        return False
    if is_constant(value):
        return holds_fill(value, FILL)
    return (grid := grid_of(value)) is not None and grid.step >= -FILL


def masked_values(model: ir.Model) -> dict[ir.Value, None]:
    """The tensors that hold a fill at run time, and the weights that come of them."""
    masks = attention_masks(model)
    weights = (softmax.outputs[0] for mask in masks for softmax in mask.softmaxes)
    filled = (value for mask in masks for value in (mask.fill, *mask.path) if not is_constant(value))
    return dict.fromkeys([*filled, *weights])


def is_masked(scores: ir.Value) -> bool:
    """True if a mask's pair lies upstream."""
    values = [scores]
    for value in values:
        node = value.producer()
        if node is not None and op_of(node) == PAIR and origin_of(node).how == "mask":
            return True
        if (
            node is not None
            and len(values) < _MOST_HOPS
            and (op_of(node) in (PAIR, "Add", "Sum") or rule_of(node).commutes)
        ):
            values += [source for _, source in rule_of(node).data_inputs(node)]
    return False


def masked_spans(
    model: ir.Model, masks: list[Mask], bits: int, measured: Mapping[ir.Value, Interval]
) -> dict[ir.Value, Interval]:
    """For fills and all that holds one: from as low as a masked slot must lie, so that all of them together get under
    one step of a weight with these `bits`, up to the most that an open slot can reach. A grid that ends there cuts
    the fill short, and changes nothing else. `measured` has the range of the open slots in masks that are inputs."""
    ranges, fills = Ranges(model), {mask.fill for mask in masks}
    live = {fill: measured.get(fill) or _open_part(fill) for fill in fills}
    path = {value for mask in masks for value in mask.path}

    def open_span(value: ir.Value) -> Interval:
        return live[value] if value in live else ranges[value]

    for node in nodes_of(model):
        if outputs := [value for value in node.outputs if value in path]:
            spans = [open_span(value) for _, value in rule_of(node).data_inputs(node)]
            if op_of(node) in ("Add", "Sum"):
                span = Interval(*map(sum, zip(*spans, strict=True)))
            else:
                span = _ZERO if op_of(node) == "Mul" else reduce(Interval.hull, spans)
            live.update(dict.fromkeys(outputs, span))

    floors: dict[ir.Value, float] = {}

    def floor_for(node: ir.Node, index: int) -> float:
        op, value = op_of(node), operand(node, index)
        if op == "Softmax":
            return live[value].low - math.log(2**bits * _LONGEST_ROW)
        after = [floors[output] for output in node.outputs if output in floors]
        if not after:
            limits = Interval(*node_grid(node).bounds) if op == PAIR else clamp_limits(node)
            return -1.0 if limits is None else min(limits.low, -1.0)
        terms = [other for at, other in rule_of(node).data_inputs(node) if at != index and op in ("Add", "Sum")]
        return min(after) - sum(max(open_span(term).high, 0.0) for term in terms)

    for value in reversed(live):
        floors[value] = min((floor_for(node, index) for node, index in value.uses()), default=-1.0)
    return {value: Interval(floors[value], span.high) for value, span in live.items()}


def _open_part(fill: ir.Value) -> Interval:
    if is_constant(fill):
        return open_part(np.asarray(values_of(fill)))
    # An input that differs from head to head is a learnt bias, whose range only samples can give.
    by_head = fill.is_graph_input() and rank(fill) == 4 and (dims(fill) or [])[1] not in (1, None)
    return Interval() if by_head else _ZERO


def open_part(array: Array) -> Interval:
    """The range of a mask's entries that are no fill."""
    small = array[array > FILL]
    return Interval(float(small.min(initial=0)), float(small.max(initial=0)))
