"""Try the passes of `optimize` on a copy."""

from __future__ import annotations

import onnx_ir as ir

from requant.frontend.normalize import flatten
from requant.graph.editor import Editor
from requant.options import Options
from requant.passes import stages
from requant.passes.job import Job
from requant.passes.simplify.constants import fold_constants
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate
from requant.record import Report
from requant.targets import Target, load_target


def dry_run(model: ir.Model, target: Target) -> Job:
    """A job whose model is lifted, and not yet changed in any other way."""
    copy = model.clone()
    flatten(copy)
    job = Job(Editor(copy, Options(allow=frozenset(target.implies)), Report()), target)
    stages.prepare(job)
    return job


def as_back_ends_read(job: Job) -> Job:
    """A copy with what any QDQ back end finds out by itself: grids cross Relu, pools and data movement."""
    copy = Job(Editor(job.model.clone(), Options(exact=True), Report()), load_target("generic"))
    fold_constants(copy)
    simplify_pairs(copy)
    propagate(copy)
    return copy
