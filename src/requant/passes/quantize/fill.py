"""Put grids that come from outside the model on its unquantized tensors."""

from collections import Counter

import onnx_ir as ir

from requant.analysis.unquantized import is_unquantized, leaders_of
from requant.graph.lifted import PAIR, Origin, node_grid
from requant.graph.nodes import name_of, nodes_of
from requant.grid import STORAGES, Storage
from requant.passes.job import Job
from requant.record import RewriteName
from requant.targets import Target


def place_leading_grids(job: Job) -> None:
    """Tensors that can inherit a grid first get the chance to: that rounds once."""
    _place(job, [value for value, leader in leaders_of(list(job.proposed)).items() if leader is value])


def place_other_grids(job: Job) -> None:
    _place(job, list(job.proposed))
    job.proposed.clear()


def _place(job: Job, values: list[ir.Value]) -> None:
    for value in [value for value in values if value.graph is not None and is_unquantized(value)]:
        grid, how = job.proposed[value]
        name, allow = (RewriteName.SCALE_TABLE, "") if how == "table" else (RewriteName.CALIBRATE, "calibrate")
        if edit := job.editor.lossy(name, value, grid, allow=allow):
            edit.pair_for_all(value, grid, Origin(how))
            job.placed[name_of(value)] = grid


def eight_bit_storage(target: Target) -> Storage | None:
    return next((STORAGES[name] for name in target.activation_types if STORAGES[name].bits == 8), None)


def usual_storage(job: Job) -> Storage:
    """The type that the model's own activations mostly have, or else the target's first of at least 8 bits."""
    grids = (node_grid(pair) for pair in nodes_of(job.model, PAIR))
    counts = Counter(grid.storage for grid in grids if grid.storage.bits >= 8 and job.target.takes_activation(grid))
    usual = (STORAGES[name] for name in job.target.activation_types if STORAGES[name].bits >= 8)
    return max(counts, key=lambda storage: (counts[storage], storage.name)) if counts else next(usual)
