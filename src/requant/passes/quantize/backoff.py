"""Find the measured grids that cost the outputs too much, so that their tensors can stay in float."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from requant.grid import INT16, Grid
from requant.passes.job import Job
from requant.passes.quantize.trial import Trial
from requant.passes.search import shortest_prefix

_SELECTION_MARGIN_DB = 3.0
"""A subset that was picked on the samples does less well on other inputs."""
_SPARE_MARGIN_DB = 6.0
_MOST_SAMPLES = 8
_MOST_GROUPS = 64


class Verdict(NamedTuple):
    refused: list[ir.Value]
    """The most harmful first."""
    all_db: float
    """Signal to noise with every grid."""
    needed_db: float


def judge(
    job: Job,
    grids: Mapping[ir.Value, Grid],
    needed_db: float,
    spare: Collection[ir.Value],
    forced: Collection[ir.Value],
) -> Verdict:
    """`grids` has the likeliest culprits first. `spare` tensors can do without a grid at little cost, and
    `forced` ones cannot do without."""
    model, _, samples = job.measuring(list(grids))[0] if grids else (job.model, [], job.samples)
    assert samples is not None
    feeds = samples.spread(_MOST_SAMPLES)
    trial = Trial(model, grids, feeds)
    all_db = kept_db = trial.decibels(grids)
    dropped = [value for value in grids if value in spare] if all_db < needed_db + _SPARE_MARGIN_DB else []
    kept = {value: grid for value, grid in grids.items() if value not in dropped}
    if dropped:
        kept_db = trial.decibels(kept)
    if kept_db >= needed_db:
        return Verdict(dropped, all_db, needed_db)
    # In some networks one flipped code spreads everywhere. No result gets above that noise, so no grid need.
    ceiling_db = Trial(model, {value: _far_finer(grid) for value, grid in kept.items()}, feeds).decibels(kept)
    goal_db = needed_db + _SELECTION_MARGIN_DB
    if math.isfinite(ceiling_db):
        needed_db, goal_db = min(needed_db, ceiling_db - 2), min(goal_db, ceiling_db - 1)
    optional = [value for value in kept if value not in forced]
    if kept_db >= needed_db or not optional:
        return Verdict(dropped, all_db, needed_db)
    ranked, fixed = _most_harmful_first(trial, optional), [value for value in kept if value in forced]
    count = shortest_prefix(ranked, lambda out: trial.decibels([*ranked[len(out) :], *fixed]) >= goal_db) or len(ranked)
    return Verdict([*ranked[:count], *dropped], all_db, needed_db)


def _far_finer(grid: Grid) -> Grid:
    """About as fine as an accumulator's unit, and a power of two, so that sums which were exact stay so."""
    step = 2.0 ** math.ceil(math.log2(max(map(abs, grid.bounds)) / INT16.highest))
    return grid.but(storage=INT16, scale=step, zero_point=0)


def _most_harmful_first(trial: Trial, values: Sequence[ir.Value]) -> list[ir.Value]:
    size = math.ceil(len(values) / _MOST_GROUPS)
    groups = [values[start : start + size] for start in range(0, len(values), size)]
    count = max(1, _MOST_GROUPS // len(groups))
    return [value for group in sorted(groups, key=lambda group: trial.decibels(group, count)) for value in group]
