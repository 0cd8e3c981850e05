"""Give a layer's output a grid that covers the only range that the grids after it can see."""

from requant.analysis.downstream_tolerance import downstream_tolerance, meets_coarse_grid
from requant.analysis.facts import fit_like
from requant.analysis.ranges import Ranges
from requant.analysis.support import takes_weight
from requant.graph.lifted import PAIR, Origin
from requant.graph.nodes import name_of, op_of, readers
from requant.kernels.layer import layers_of
from requant.passes.job import Job
from requant.passes.simplify.leaky import leak_after
from requant.record import RewriteName


def derive_output_grids(job: Job, *, last_chance: bool = False) -> None:
    """A measured range is never wider than a derived one, so it waits for those."""
    measured = job.editor.options.scales is not None or job.calibrates
    if job.target.complete == "none" or (measured and not last_chance):
        return
    ranges = None
    # A matrix product is faster and more precise with a float output, where the target permits one.
    for layer in layers_of(job.model, *(() if job.target.complete == "all" or job.target.integer_only else ("Conv",))):
        grid, output = layer.input_grid, layer.output
        nodes = readers(output)
        if grid is None or not takes_weight(layer, job.target) or not job.target.takes_activation(grid):
            continue
        if layer.op == "Conv" and not job.support.epilogue(layer).needs_rounding:  # a grid would only add a rounding
            continue
        if not nodes or (len(nodes) == 1 and op_of(nodes[0]) == PAIR):
            continue
        if leak_after(job, layer):  # splitting it rounds once, as the model does
            continue
        if not job.target.integer_only and meets_coarse_grid(output):  # float is slower, but right
            continue
        ranges = ranges or Ranges(job.model)
        window, slack = downstream_tolerance(output, ranges)
        if not slack:
            continue
        span = layer.reach(ranges[layer.input]).clamped(window)
        fitted = fit_like(grid, span, symmetric=job.target.symmetric(grid.storage))
        detail = f"{span.low:.4g} to {span.high:.4g}"
        if fitted and (
            edit := job.editor.bounded("derive-grid", layer.node, detail, error=fitted.step / 2, slack=slack)
        ):
            edit.pair_for_all(output, fitted, Origin("derived", name_of(nodes[0]), approximate=True))


def derive_what_was_not_measured(job: Job) -> None:
    """Rounded weights and a table make more layers fit for an output grid."""
    if (job.has_done(RewriteName.ROUND_WEIGHTS) or job.editor.options.scales is not None) and not job.calibrates:
        derive_output_grids(job, last_chance=True)
