"""Put grids that come from outside the model on its holes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from requant.analysis.holes import is_hole, leaders_of
from requant.graph.nodes import PAIR, Origin, node_grid, nodes_of
from requant.grid import STORAGES, Grid, Storage
from requant.passes.job import Job
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate


def fill_holes(job: Job, grids: Mapping[ir.Value, Grid], origin: Origin, rewrite: str, *, allow: str) -> None:
    """`grids` is in running order. Holes that can inherit a grid first get the chance to: that rounds once."""
    leaders = [value for value, leader in leaders_of(list(grids)).items() if leader is value]
    for values in (leaders, list(grids)):
        holes = [value for value in values if value.graph is not None and is_hole(value)]
        for value in holes:
            if edit := job.editor.lossy(rewrite, value, str(grids[value]), allow=allow):
                edit.pair_for_all(value, grids[value], origin)
        if holes:
            simplify_pairs(job)
            propagate(job)


def usual_storage(job: Job) -> Storage:
    """The type that the model's own activations mostly have, or else the target's first of at least 8 bits."""
    grids = (node_grid(pair) for pair in nodes_of(job.model, PAIR))
    counts = Counter(grid.storage for grid in grids if grid.storage.bits >= 8 and job.target.takes_activation(grid))
    usual = (STORAGES[name] for name in job.target.activation_types if STORAGES[name].bits >= 8)
    return max(counts, key=lambda storage: (counts[storage], storage.name)) if counts else next(usual)
