"""Store activations in a type that the target has kernels for. Real values do not change."""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from requant.analysis.ranges import Ranges, steps_reached
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import connected, nodes_of, op_of, operand, produced_by, readers
from requant.grid import Grid, Interval, Storage
from requant.ops import rule_of
from requant.passes.job import Job
from requant.targets import Target
from requant.targets.target import middle_code


def encode_activations(job: Job) -> None:
    ranges = Ranges(job.model) if job.target.narrow_ranges else None
    for family in _families(job.model):
        grids = [node_grid(pair) for pair in family]
        storage = job.target.activation_storage(grids[0].storage)
        if storage is None:
            continue
        encoded = [shifted(grid, storage, job.target) for grid in grids]
        if ranges is not None and grids[0].per_tensor and storage.bits == 8 and not job.target.symmetric(storage):
            reached = [steps_reached(ranges[operand(pair)], grids[0].step) for pair in family]
            encoded = _with_fewest_clips(encoded, reached, job.target)
        for pair, old, new in zip(family, grids, encoded, strict=True):
            if new != old:
                job.editor.exact("activation-type", pair, f"{old.storage} to {new.storage}").set_grid(pair, new)


def shifted(grid: Grid, storage: Storage, target: Target) -> Grid:
    """The same real values in another type."""
    if target.symmetric(storage):
        return grid.shifted(storage, middle_code(storage) - middle_code(grid.storage))
    return grid.shifted(storage, storage.lowest - grid.storage.lowest)


def _families(model: ir.Model) -> Iterator[list[ir.Node]]:
    """Pairs with one scale that data movement connects. With one zero point too, it can run on their codes."""
    pairs = [pair for pair in nodes_of(model, PAIR) if node_grid(pair).stable]
    neighbours: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    for pair in pairs:
        source, grid = operand(pair), node_grid(pair)
        node = source.producer()
        moved = node is not None and op_of(node) not in (PAIR, "Abs") and rule_of(node).commutes
        values = [v for _, v in rule_of(node).data_inputs(node)] if node is not None and moved else [source]
        # A narrow range of codes is a Clip of the full one, while both keep one zero point.
        values += [
            n.outputs[0] for n in readers(source) if grid.narrowed and op_of(n) == PAIR and node_grid(n) == grid.full
        ]
        for value in values:
            other = produced_by(value, PAIR)
            if other is not None and _same_step(grid, node_grid(other)):
                neighbours[pair].append(other)
                neighbours[other].append(pair)
    return connected(pairs, neighbours.__getitem__)


def _same_step(a: Grid, b: Grid) -> bool:
    return a.per_tensor and b.per_tensor and b.stable and a.storage.bits == b.storage.bits and a.step == b.step


def _with_fewest_clips(grids: list[Grid], reached: list[Interval], target: Target) -> list[Grid]:
    """Choose the family's zero point. Low codes keep 16-bit pair sums from saturating; Clips cost time."""
    storage = grids[0].storage
    limits = [Interval(grid.qmin - int(grid.zero_point), grid.qmax - int(grid.zero_point)) for grid in grids]
    used = [span.clamped(limit) for span, limit in zip(reached, limits, strict=True)]
    low, high = int(min(0, *(span.low for span in used))), int(max(0, *(span.high for span in used)))

    def encoded(zero_points: list[int]) -> list[Grid]:
        result = []
        for grid, zero, limit, span in zip(grids, zero_points, limits, reached, strict=True):
            qmin = limit.low + zero if span.low < limit.low else storage.lowest
            qmax = limit.high + zero if span.high > limit.high else storage.highest
            result.append(
                grid.but(zero_point=zero, codes=(int(max(qmin, storage.lowest)), int(min(qmax, storage.highest))))
            )
        return result

    own = [int(grid.zero_point) for grid in grids]
    as_they_are = encoded(own)
    if high - low > storage.highest - storage.lowest:
        return as_they_are
    lowest = encoded([storage.lowest - low] * len(grids))
    fewer_clips = sum(grid.narrowed for grid in lowest) < sum(grid.narrowed for grid in as_they_are)
    spares_sums = (target.saturating_pairs or target.portable) and high - low <= 128 < high + max(own)
    return lowest if len(set(own)) > 1 or fewer_clips or spares_sums else as_they_are
