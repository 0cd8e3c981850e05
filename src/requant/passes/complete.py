"""Fill the holes that the model itself cannot: from a table first, then from samples."""

from __future__ import annotations

from requant.passes.job import Job
from requant.passes.quantize.calibrate import calibrate
from requant.passes.quantize.scale_table import ScaleTable
from requant.passes.quantize.weights import round_weights
from requant.passes.simplify.derive import derive_output_grids
from requant.passes.simplify.leaky import split_leaky_relus
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate
from requant.tables import read_table


def fill_gaps(job: Job) -> None:
    options = job.editor.options
    table = None if options.scales is None else ScaleTable(job, read_table(options.scales))
    if table is not None:
        table.apply_encodings()
    if rounded := round_weights(job):
        propagate(job)
    if table is not None:
        table.apply_ranges()
    calibrate(job, weights_rounded=rounded)
    measured = "calibrate" in options.allow and job.samples is not None
    if (rounded or table is not None) and not measured and derive_output_grids(job, last_chance=True):
        simplify_pairs(job)
        propagate(job)
    if job.target.integer_only:  # or the target would ask for a grid before the activation
        split_leaky_relus(job)
