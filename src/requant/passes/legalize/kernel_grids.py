"""Give each op the grids that its kernel demands. A stated grid stays behind a requantization, if that matters."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.facts import moved_fact
from requant.analysis.ranges import Ranges
from requant.graph.constants import is_constant
from requant.graph.edit import Edit
from requant.graph.editor import GridChange
from requant.graph.evaluate import Evaluator
from requant.graph.lifted import PAIR, grid_after, grid_of, node_grid, origin_of
from requant.graph.nodes import LIFTED, is_float, nodes_of, op_of, readers, sole_reader
from requant.graph.opset import opset_of
from requant.grid import UINT8, Grid, Interval, grid_for_range
from requant.kernels.layer import LAYER_OPS, Layer
from requant.ops import Trait, has_trait, rule_of
from requant.passes.job import Job
from requant.passes.legalize.edges import (
    activation_grids,
    covering,
    float_inputs,
    is_narrow_factor,
    overhang,
    reader_grids,
    round_edge,
    round_output,
    target_origin,
    widened,
    widest,
)
from requant.targets.target import middle_code


def meet_kernel_grids(job: Job) -> None:
    """One sweep in running order. A rewrite changes the edges of its own node alone, so none undoes another."""
    target = job.target
    if not (target.fixed_grids or target.same_grid_ops or target.integer_only or not target.mixed_types):
        return
    ranges = Ranges(job.model)
    for node in nodes_of(job.model):
        if node.domain == LIFTED or not any(map(grid_of, node.inputs)):
            continue
        if is_float(node.outputs[0]):
            if op_of(node) in target.fixed_grids:
                _fix_output(job, node, ranges)
            elif op_of(node) in target.same_grid_ops:
                _share_grid(job, node, ranges)
            elif target.integer_only:
                _join_forks(job, node, ranges)
        if op_of(node) in LAYER_OPS and is_narrow_factor(node, 1, target):
            _narrow_factor(job, node)
        if not target.mixed_types:
            _match_widths(job, node)


def _seen_range(value: ir.Value, ranges: Ranges) -> Interval:
    return ranges[value].clamped(downstream_tolerance(value, ranges).window)


def _fix_output(job: Job, node: ir.Node, ranges: Ranges) -> None:
    output, inputs = node.outputs[0], activation_grids(node)
    fixed = job.target.fixed_grid(op_of(node), widest([*reader_grids(output), *inputs])) if inputs else None
    if fixed is None or ((after := grid_after(output)) is not None and after.full == fixed):
        return
    pair = sole_reader(output, PAIR)
    if pair is not None and origin_of(pair).how == "calibrated":
        if edit := job.editor.cheapest("fixed-grid", node, fixed, error=math.inf):
            replace_with_copies(edit, pair, fixed)
            pair.meta["origin"] = target_origin(job, node)
        return
    stated = [grid for grid in reader_grids(output) if grid.per_tensor]
    if job.target.finer_than_fixed and any(_is_much_finer(grid, fixed) for grid in stated):
        return
    idle = pair is not None and job.editor.in_lossy_pass and _only_requantizes(job, node, pair, fixed)
    if pair and idle and (edit := job.editor.lossy("regrid", pair, GridChange(node_grid(pair), fixed), allow="regrid")):
        replace_with_copies(edit, pair, fixed)
        pair.meta["origin"] = target_origin(job, node)
        return
    error = max(fixed.step / 2, overhang(_seen_range(output, ranges), fixed))
    # With no grid after it, the new one should reach further tensors, and only the lossy run propagates.
    slack = downstream_tolerance(output).slack if all(op_of(reader) == PAIR for reader in readers(output)) else 0.0
    if edit := job.editor.cheapest("fixed-grid", node, fixed, error=error, slack=slack):
        round_output(edit, output, fixed, target_origin(job, node, error))


def _is_much_finer(grid: Grid, fixed: Grid) -> bool:
    """The fixed grid would cost it more than one bit of 8, or two of 16."""
    return grid.step * fixed.storage.bits / 4 < fixed.step


def _only_requantizes(job: Job, node: ir.Node, pair: ir.Node, fixed: Grid) -> bool:
    """Whether a stated grid after the fixed one would add nothing but a pass over the tensor and its noise: it has
    about the same step, clips nothing that the op can give, and no reader or output needs it."""
    grid, source, result = node_grid(pair), grid_of(node.inputs[0]), pair.outputs[0]
    alike = grid.per_tensor and grid.storage.bits == fixed.storage.bits and 0.5 <= grid.step / fixed.step <= 1.5
    if not alike or source is None or "regrid" not in job.editor.options.allow or _is_needed(job, result, grid):
        return False
    span = Interval(*fixed.bounds)
    if has_trait(node, Trait.ELEMENTWISE):  # these curves rise
        ends = Evaluator(node, opset_of(job.model))([np.array(source.bounds, np.float32)])[0]
        span = Interval(*ends.tolist())
    return overhang(span, grid) <= 2 * grid.step


def _is_needed(job: Job, value: ir.Value, grid: Grid) -> bool:
    """Whether it reaches an output, or a join or another pair that stays on its grid."""
    for reader in readers(value):
        if op_of(reader) not in job.target.same_grid_ops:
            continue
        for after in filter(None, (sole_reader(each, PAIR) for each in reader.outputs)):
            copied = origin_of(after).how == "forward" and len(float_inputs(reader)) == 1
            if node_grid(after) == grid and (not copied or _is_needed(job, after.outputs[0], grid)):
                return True
    return value.is_graph_output()


def replace_with_copies(edit: Edit, pair: ir.Node, grid: Grid) -> None:
    old, pairs = node_grid(pair), [pair]
    for member in pairs:
        edit.set_grid(member, grid)
        for reader in readers(member.outputs[0]):
            after = [sole_reader(value, PAIR) for value in reader.outputs if len(float_inputs(reader)) == 1]
            pairs += [p for p in after if p and origin_of(p).how == "forward" and node_grid(p) == old]


def _share_grid(job: Job, node: ir.Node, ranges: Ranges) -> None:
    rule, inputs = rule_of(node), float_inputs(node)
    outputs = [value for value in rule.data_outputs(node) if readers(value) or value.is_graph_output()]
    grids = [*(grid_of(value) for _, value in inputs), *map(grid_after, outputs)]
    if not outputs or len({grid and grid.full for grid in grids}) == 1:
        return
    grid = _exact_shared_grid(job, node) if rule.commutes else None
    error = slack = 0.0
    if grid is None:
        if any(grid_of(value) is None and not is_constant(value) for _, value in inputs):
            return
        grid, error = _merged_grid(job, node, ranges)
        slack = min(downstream_tolerance(value, output_slack=error).slack for value in outputs)
    if grid is None:
        return
    if edit := job.editor.cheapest("same-grid", node, grid, error=error, slack=slack, allow="merge-grids"):
        for index, _ in inputs:
            round_edge(edit, node, index, grid, target_origin(job, node, error))
        for value in outputs:
            if (after := grid_after(value)) is None or after.full != grid:
                round_output(edit, value, grid, target_origin(job, node, error))


def _exact_shared_grid(job: Job, node: ir.Node) -> Grid | None:
    """The inputs' grid if the output lies on it; else the output's, since rounding early is then the same."""
    rule, target = rule_of(node), job.target
    fact = moved_fact(node, rule, 0)
    known = {grid.full for _, value in float_inputs(node) if (grid := grid_of(value))}
    if fact is not None and fact.exact and known == {fact.grid} and target.takes_activation(fact.grid):
        return fact.grid if fact.grid.per_tensor else None
    after = {grid and grid.full for grid in map(grid_after, rule.data_outputs(node))}
    grid = after.pop() if len(after) == 1 else None
    usable = grid is not None and grid.per_tensor and grid.stable and target.takes_activation(grid)
    return grid if grid is not None and usable and rule.backward(grid) == grid else None


def _merged_grid(job: Job, node: ir.Node, ranges: Ranges) -> tuple[Grid | None, float]:
    """A grid over the union of the ranges, and how far it may move the output."""
    rule, own = rule_of(node), [grid for _, value in float_inputs(node) if (grid := grid_of(value))]
    outputs = rule.data_outputs(node)
    spans = [ranges[value] for _, value in float_inputs(node)]
    # Interpolation stays within its input's range, but for the small overshoot of a cubic.
    spans += [span for value in outputs if (span := _seen_range(value, ranges)).finite and op_of(node) != "Resize"]
    candidates = [*own, *(grid for value in outputs for grid in reader_grids(value))]
    span, like = reduce(Interval.hull, spans), widest(candidates)
    grid = covering(span, own, like, job.target) if own else None
    if grid is None:
        return None, 0.0
    moved = sum(not _nested(grid_of(value), grid) for _, value in float_inputs(node))
    gain = 0.0 if rule.commutes or not moved else moved * (rule.gain or math.inf)
    return grid, (1 + gain) * grid.step / 2


def _nested(inner: Grid | None, outer: Grid) -> bool:
    return inner is not None and inner.per_tensor and outer.holds(inner.dequantize([inner.qmin, inner.qmin + 1]))


def _join_forks(job: Job, node: ir.Node, ranges: Ranges) -> None:
    """A kernel writes one grid, so readers that state different ones must requantize from it."""
    rule = rule_of(node)
    for position, value in enumerate(rule.data_outputs(node)):
        grids = reader_grids(value)
        if len(grids) < 2 or len(grids) < len(readers(value)) or value.is_graph_output():
            continue
        fact = moved_fact(node, rule, position) if rule.commutes else None
        if fact is not None and fact.exact and job.target.takes_activation(fact.grid):
            grid, error = fact.grid, 0.0
        elif found := covering(_seen_range(value, ranges), grids, widest(grids), job.target):
            grid, error = found, found.step / 2
        else:
            continue
        slack = downstream_tolerance(value).slack
        if edit := job.editor.cheapest("one-output-grid", node, grid, error=error, slack=slack, allow="merge-grids"):
            round_output(edit, value, grid, target_origin(job, node, error))


def _narrow_factor(job: Job, node: ir.Node) -> None:
    (first, grid), target = map(grid_of, node.inputs[:2]), job.target
    if grid is None or is_constant(node.inputs[1]):
        return
    # Beside 16 bits, Hexagon holds each code's distance from its zero point in an int8, and clips it.
    centred = target.rescaling == "hexagon" and (first is None or first.storage.bits == 16)
    off_centre = grid.storage.bits == 8 and bool((grid.zero_point != middle_code(grid.storage)).any())
    if grid.storage.bits != 16 and not (centred and first is not None and off_centre):
        return
    symmetric = centred or target.symmetric(UINT8)
    narrow = grid_for_range(Interval(*grid.bounds), UINT8, symmetric=symmetric, real=grid.scale.dtype)
    if narrow.stable and (
        edit := job.editor.cheapest(
            "regrid", node, GridChange(after=narrow, wording="input to {}"), error=math.inf, allow="regrid"
        )
    ):
        round_edge(edit, node, 1, narrow, target_origin(job, node))


def _match_widths(job: Job, node: ir.Node) -> None:
    """Where 8 and 16 bits meet, the op runs on 16: a wider input is exact, and a wider output all but."""
    target, is_layer = job.target, op_of(node) in LAYER_OPS
    inputs = [(at, grid) for at, value in float_inputs(node) if not is_constant(value) and (grid := grid_of(value))]
    results = [Layer(node).output] if is_layer and is_float(node.outputs[0]) else rule_of(node).data_outputs(node)
    outputs = [(value, grid) for value in results if is_float(value) and (grid := grid_after(value))]
    grids = [grid for _, grid in [*inputs, *outputs]]
    if not inputs or not all(grid.per_tensor and grid.stable and target.takes_activation(grid) for grid in grids):
        return
    storage = widest(grids).storage
    for index, grid in inputs:
        if is_narrow_factor(node, index, target):
            continue
        wide = widened(grid, storage, target) if grid.storage.bits < storage.bits else None
        if (
            wide is not None
            and wide.stable
            and (edit := job.editor.cheapest("convert-width", node, GridChange(after=wide, wording="input to {}")))
        ):
            round_edge(edit, node, index, wide, target_origin(job, node))
    for value, grid in outputs:
        wide = widened(grid, storage, target) if grid.storage.bits < storage.bits else None
        if wide is not None and wide.stable:
            detail, error = GridChange(after=wide, wording="output from {}"), wide.step / 2
            if edit := job.editor.cheapest("convert-width", node, detail, error=error, slack=grid.step):
                round_output(edit, value, wide, target_origin(job, node, error))
