"""What the grids after a tensor can see of it."""

import itertools
import math
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.analysis.ranges import Ranges
from requant.graph.lifted import PAIR, QUANTIZE, node_grid
from requant.graph.nodes import op_of, operand, readers
from requant.grid import Grid, Interval
from requant.ops import affine_of, rule_of
from requant.ops.intervals import Spans

_BUDGET = 64
"""How many readers to look at before assuming the worst, which keeps the whole analysis linear."""


class DownstreamTolerance(NamedTuple):
    window: Interval
    """Clipping the tensor to this range changes nothing."""
    slack: float
    """Moving the tensor this far moves the next grids by at most one step. Zero if that cannot be told."""


_UNKNOWN = DownstreamTolerance(Interval(), 0.0)


def downstream_tolerance(
    value: ir.Value, ranges: Ranges | None = None, output_slack: float = 0.0
) -> DownstreamTolerance:
    """`output_slack` is how far a graph output may move. Windows cross an Add only if `ranges` are given."""
    return _tolerance(value, ranges, output_slack, _UNKNOWN)


def finest_step_after(value: ir.Value) -> float:
    """The slack that the next grids leave, whatever other readers do. Infinite if no grid follows."""
    return _tolerance(value, None, math.inf, DownstreamTolerance(Interval(), math.inf)).slack


def is_coarse(grid: Grid) -> bool:
    """Whether it has 5 bits or fewer. A step is then so large a share of the signal that moving some values by one,
    in a few layers in a row, buries it."""
    return grid.qmax - grid.qmin < 32


def meets_coarse_grid(value: ir.Value) -> bool:
    """Whether one of the next grids is coarse."""
    values = [value]
    for each in itertools.islice(values, _BUDGET):
        for node in readers(each):
            if op_of(node) not in (PAIR, QUANTIZE):
                values += rule_of(node).data_outputs(node)
            elif is_coarse(node_grid(node)):
                return True
    return False


def _tolerance(
    value: ir.Value, ranges: Ranges | None, output_slack: float, unknown: DownstreamTolerance
) -> DownstreamTolerance:
    budget, span_of = _BUDGET, None if ranges is None else ranges.__getitem__

    def of_value(value: ir.Value) -> DownstreamTolerance:
        nodes = readers(value)
        seen = [through(node, value) for node in nodes]
        if value.is_graph_output():
            seen.append(DownstreamTolerance(Interval(), output_slack))
        if not seen:
            return unknown
        # Paths that meet again before a grid add their errors.
        paths = sum(op_of(node) not in (PAIR, QUANTIZE) for node, _ in value.uses() if node in nodes)
        slack = min(view.slack for view in seen) / max(paths, 1)
        return DownstreamTolerance(reduce(Interval.hull, (view.window for view in seen)), slack)

    def through(node: ir.Node, value: ir.Value) -> DownstreamTolerance:
        nonlocal budget
        if op_of(node) in (PAIR, QUANTIZE):
            return DownstreamTolerance(Interval(*node_grid(node).bounds), node_grid(node).step)
        budget -= 1
        if budget < 0:
            return unknown
        rule, affine = rule_of(node), affine_of(node)
        gain = rule.gain if affine is None else float(np.abs(affine.factor).max())
        if gain is None or sum(v is value for _, v in rule.data_inputs(node)) != node.inputs.count(value):
            return unknown
        after = [of_value(output) for output in rule.data_outputs(node)]
        window = reduce(Interval.hull, (view.window for view in after))
        window = rule.preimage(node, window) if rule.preimage else addend_window(node, value, window, span_of)
        return DownstreamTolerance(window, min(view.slack for view in after) / gain if gain else math.inf)

    return of_value(value)


def addend_window(node: ir.Node, value: ir.Value, window: Interval, span_of: Spans | None) -> Interval:
    """The range of a term that matters, given that of the sum."""
    if span_of is None or op_of(node) not in ("Add", "Sub") or node.inputs[0] is node.inputs[1]:
        return Interval()
    first = node.inputs[0] is value
    other = span_of(operand(node, 1 if first else 0))
    if op_of(node) == "Add":
        return Interval(window.low - other.high, window.high - other.low)
    if first:
        return Interval(window.low + other.low, window.high + other.high)
    return Interval(other.low - window.high, other.high - window.low)
