"""A state's input and output share one grid, so that a caller can copy the bytes from one to the other."""

import onnx_ir as ir

from requant.graph.editor import GridChange
from requant.graph.lifted import PAIR, Origin, grid_of, node_grid, origin_of
from requant.graph.nodes import is_float, name_of, producer_of, sole_reader
from requant.grid import Grid, Interval
from requant.passes.job import Job
from requant.passes.legalize.edges import covering, overhang, round_output
from requant.passes.legalize.kernel_grids import replace_with_copies
from requant.record import Finding

_REWRITE = "state-grid"
_CLIPPED = 0.1
"""Samples may hold states from the float model, which exceed the output's range by about this fraction."""


def share_state_grids(job: Job) -> None:
    """The input takes the output's grid, which loses nothing, since it only ever holds what the output gave."""
    for state, place in job.state_ports if job.has_integer_ports else ():
        output = job.model.graph.outputs[place]
        if not is_float(state) or (given := grid_of(output)) is None or not given.per_tensor:
            continue  # the writer refuses a port that has no grid
        grid = _holding_samples(job, state, given.full)
        if not (_round_output(job, output, grid) and _round_input(job, state, grid)):
            message = f"the state `{state.name}` keeps a scale of its own, so its bytes cannot be copied back"
            exact = job.editor.options.exact
            remedy = "leave out `--exact`" if exact else "leave out `--integer-io`"
            job.editor.find(Finding("state-scales-differ", "warning" if exact else "error", message, help=remedy))


def spared_ports(job: Job, spared: frozenset[str]) -> frozenset[str]:
    """Both ports of each state that is to be spared a grid. If they must hold integers, they get 16 bits instead."""
    pairs = [{name_of(state), name_of(job.model.graph.outputs[place])} for state, place in job.state_ports]
    return frozenset(name for pair in pairs if job.has_integer_ports and pair & spared for name in pair)


def _holding_samples(job: Job, state: ir.Value, grid: Grid) -> Grid:
    """The grid, widened if the samples give a state that lies well outside it."""
    span = own = Interval(*grid.bounds)
    for array in (feed[name_of(state)] for feed in job.samples or ()):
        span = span.hull(Interval(float(array.min(initial=0)), float(array.max(initial=0))))
    fits = overhang(span, grid) <= _CLIPPED * (own.high - own.low)
    return grid if fits else covering(span, [], grid, job.target) or grid


def _round_output(job: Job, output: ir.Value, grid: Grid) -> bool:
    if node_grid(producer_of(output)).full == grid:
        return True
    if edit := job.editor.lossy(_REWRITE, output, grid, allow=""):
        edit.pair_for_all(output, grid, Origin("cache"))
    return edit is not None


def _round_input(job: Job, state: ir.Value, grid: Grid) -> bool:
    """A stated grid stays behind the new one. A measured one gives way to it."""
    pair = sole_reader(state, PAIR)
    if not state.uses() or (pair is not None and node_grid(pair).full == grid):
        return True
    if pair is not None and origin_of(pair).how in ("calibrated", "cache"):
        if edit := job.editor.lossy(_REWRITE, state, GridChange(node_grid(pair), grid), allow=""):
            replace_with_copies(edit, pair, grid)
            pair.meta["origin"] = Origin("cache")
    elif edit := job.editor.lossy(_REWRITE, state, grid, allow=""):
        round_output(edit, state, grid, Origin("cache"))
    return edit is not None
