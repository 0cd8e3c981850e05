"""A cache's input takes the grid of its output, so that the codes can be fed back as they are."""

import onnx_ir as ir

from requant.analysis.facts import usable_grid
from requant.graph.editor import GridChange
from requant.graph.lifted import PAIR, Origin, node_grid, origin_of
from requant.graph.nodes import op_of, readers
from requant.grid import Grid
from requant.ops import Kind, rule_of
from requant.passes.job import Job
from requant.passes.quantize.proved import wanted_among


def share_cache_grids(job: Job) -> None:
    """A cache holds only rows that the model wrote, so their grid loses nothing and needs no samples."""
    outputs = job.model.graph.outputs
    grids = {past: usable_grid(outputs[place]) or _grid_of_new_rows(past) for past, place in job.cache_ports}
    usable = {past: g for past, g in grids.items() if g is not None and g.per_tensor and job.target.takes_activation(g)}
    unquantized = wanted_among(job, list(usable))
    codes = job.has_integer_ports  # only then is a stated grid worth replacing
    for past, grid in usable.items():
        pairs = [node for node in readers(past) if op_of(node) == PAIR and node_grid(node).full != grid]
        if past in unquantized and (edit := job.editor.lossy("cache-grid", past, grid, allow="calibrate")):
            edit.pair_for_all(past, grid, Origin("cache"))
        for pair in (pair for pair in pairs if codes or (job.target.integer_only and origin_of(pair).how != "stated")):
            if edit := job.editor.lossy("cache-grid", past, GridChange(node_grid(pair), grid), allow="merge-grids"):
                edit.set_grid(pair, grid)
                pair.meta["origin"] = Origin("cache")


def _grid_of_new_rows(past: ir.Value) -> Grid | None:
    olds = [past, *(node.outputs[0] for node in readers(past) if op_of(node) == PAIR)]
    for node in (node for old in olds for node in readers(old) if rule_of(node).kind == Kind.JOIN):
        rows = (value for _, value in rule_of(node).data_inputs(node) if value not in olds)
        return next(filter(None, map(usable_grid, rows)), None)
    return None
