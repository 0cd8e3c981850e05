"""Grids that follow from an op's one input with no samples: for a negation, a square, a whole number, an embedding."""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal

import numpy as np
import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.facts import Fact, fit_like, usable_grid
from requant.analysis.ranges import Ranges
from requant.analysis.unquantized import is_unquantized
from requant.graph.constants import stored_of
from requant.graph.lifted import PAIR, QUANTIZE, Origin, grid_after
from requant.graph.nodes import name_of, nodes_of, op_of, operand, readers
from requant.grid import Grid, Interval
from requant.ops import Kind, affine_of, rule_of
from requant.ops.patterns import power_of
from requant.passes.job import Job
from requant.targets import Target

_WHOLE = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint, "Sign": np.sign}
_SEARCH_DEPTH = 8


def derive_range_grids(job: Job) -> None:
    """For targets that run an op in float if a tensor beside it has no grid. Tensors that calibration passed over
    are left alone."""
    if job.calibrates:
        return
    ranges = cache(lambda: Ranges(job.model))
    for node in nodes_of(job.model, *_WHOLE, "Div", "Gather", "Mul", "Neg", "Pow", "Sub"):
        output = node.outputs[0]
        fact = _fact(node, job.target, ranges) if is_unquantized(output) else None
        if fact is None or not fact.grid.stable or not job.target.takes_activation(fact.grid):
            continue
        coarser = op_of(node) in _WHOLE or power_of(node) == 2
        if job.editor.in_lossy_pass and coarser and _needs_small_values(output):
            continue
        slack = downstream_tolerance(output).slack
        if edit := job.editor.cheapest("range-grid", node, fact.grid, error=fact.error, slack=slack):
            approximate = fact.error > 0 and not job.editor.in_lossy_pass
            how: Literal["derived", "forward"] = "derived" if op_of(node) == "Gather" else "forward"
            edit.pair_for_all(output, fact.grid, Origin(how, name_of(node), name_of(fact.source), approximate))


def _fact(node: ir.Node, target: Target, ranges: Callable[[], Ranges]) -> Fact | None:
    output, affine = node.outputs[0], affine_of(node)
    source = operand(node, affine.source if affine else 0)
    if op_of(node) == "Gather":
        return _embedding(node, target)
    grid = usable_grid(source)
    if grid is None or not grid.per_tensor or not target.takes_activation(grid):
        return None
    if op_of(node) in _WHOLE:
        return _whole_numbers(node, grid, target)
    if grid.storage.bits < 16:
        return None
    if power_of(node) == 2:
        span = ranges()[output].clamped(downstream_tolerance(output, ranges()).window)
        return _covering(span, grid, source, target)
    if affine is None or affine.axis is not None or affine.factor >= 0 or affine.offset:
        return None
    mirrored = grid.times(-affine.factor)
    return Fact(mirrored, source, False, mirrored.step)  # the lowest code has no opposite


def _covering(span: Interval, like: Grid, source: ir.Value, target: Target) -> Fact | None:
    fitted = fit_like(like, span, symmetric=target.symmetric(like.storage))
    return None if fitted is None else Fact(fitted, source, False, fitted.step / 2)


def _embedding(node: ir.Node, target: Target) -> Fact | None:
    """The rows of a narrow table have many scales. One 16-bit grid holds them, where a reader writes 16 bits."""
    table = stored_of(operand(node))
    after = (grid_after(reader.outputs[0]) for reader in readers(node.outputs[0]))
    like = next((grid for grid in after if grid is not None and grid.storage.bits == 16), None)
    if table is None or like is None or table.grid.per_tensor or table.grid.storage.bits > 8:
        return None
    return _covering(Interval(*table.grid.bounds), like, operand(node), target)


def _whole_numbers(node: ir.Node, grid: Grid, target: Target) -> Fact | None:
    """A step of 1 if the codes reach that far, and else the least whole step that keeps the range."""
    source, symmetric = operand(node), target.symmetric(grid.storage)
    if grid.step.is_integer() and op_of(node) != "Sign":
        return Fact(grid, source)
    ends = _WHOLE[op_of(node)](grid.dequantize([grid.qmin, grid.qmax]))
    if (fitted := fit_like(grid, Interval(*ends.tolist()), symmetric=symmetric)) is None:
        return None
    whole = fitted.but(scale=math.ceil(fitted.step))
    return Fact(whole, source) if whole.step == 1 else Fact(whole, source, False, whole.step / 2)


def _needs_small_values(value: ir.Value, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether a sum of many, a root, a quotient or a decision reads it before the next grid. A square's grid rounds
    all that is under 1/256 of its input's range to zero, and those would make much of that."""
    for node in readers(value):
        rule = rule_of(node)
        if op_of(node) in (PAIR, QUANTIZE):
            continue
        gentle = rule.gain is not None or rule.kind in (Kind.SCALE, Kind.CONTRACT)
        if not gentle or not depth or op_of(node) == "ReduceMean":
            return True
        if any(_needs_small_values(output, depth - 1) for output in rule.data_outputs(node)):
            return True
    return False
