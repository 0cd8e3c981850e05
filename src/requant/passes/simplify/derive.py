"""Give a layer's output a grid that covers the only range that the grids after it can see."""

from __future__ import annotations

from requant.analysis.blockers import takes_weight
from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.facts import fit_like
from requant.analysis.ranges import Ranges
from requant.graph.nodes import PAIR, Origin, name_of, op_of, readers
from requant.ops.layers import layers_of
from requant.passes.job import Job


def derive_output_grids(job: Job, *, last_chance: bool = False) -> bool:
    """Says whether it added any. A measured range is never wider than a derived one, so it waits for those."""
    options = job.editor.options
    measured = options.scales is not None or ("calibrate" in options.allow and job.samples is not None)
    if job.target.complete == "none" or (measured and not last_chance):
        return False
    ranges, derived = None, False
    # A matrix product is faster and more precise with a float output, where the target permits one.
    for layer in layers_of(job.model, *(("Conv",) if job.target.complete != "all" else ())):
        grid, output = layer.input_grid, layer.output
        nodes = readers(output)
        if grid is None or not takes_weight(layer, job.target) or not job.target.takes_activation(grid):
            continue
        if not nodes or (len(nodes) == 1 and op_of(nodes[0]) == PAIR):
            continue
        ranges = ranges or Ranges(job.model)
        window, slack = downstream_tolerance(output, ranges)
        if not slack:
            continue
        span = layer.reach(ranges[layer.input]).clamped(window)
        fitted = fit_like(grid, span, symmetric=job.target.symmetric(grid.storage))
        if fitted is None or fitted.step / 2 > slack:
            continue
        if edit := job.editor.bounded("derive-grid", layer.node, f"{span.low:.4g} to {span.high:.4g}"):
            edit.pair_for_all(output, fitted, Origin("derived", name_of(nodes[0]), approximate=True))
            derived = True
    return derived
