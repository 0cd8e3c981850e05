"""Try the passes of `optimize` on a copy."""

from dataclasses import replace

import onnx_ir as ir

from requant.backends.backend import Backend
from requant.backends.registry import find_format, load_backend, pass_manager
from requant.frontend.opening import lift_model
from requant.graph.edit import copy_of
from requant.graph.editor import Editor
from requant.graph.interface import Interface
from requant.options import Options
from requant.passes.dialects import standard_form
from requant.passes.job import Job
from requant.passes.order import COMPLETE, FIT, SIMPLIFY
from requant.passes.simplify.constants import fold_constants
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate
from requant.record import Report


def lifted_copy(model: ir.Model, backend: Backend) -> Job:
    """A job whose model is lifted, and not yet changed in any other way."""
    options, report = Options(allow=frozenset(backend.target.implies)), Report()
    standard = standard_form(model, backend.kernel_support(backend.target), options, report)
    return backend.job(lift_model(copy_of(standard), options, report))


def dry_run(job: Job, backend: Backend) -> Report:
    """What `optimize` would report. Only a writer that chooses kernels itself has to run."""
    format, interface = find_format(backend.format), Interface(job.model)
    pass_manager(job, backend, format).run((SIMPLIFY, COMPLETE, FIT))
    if format.writer:
        format.emitter(backend)(job, interface)
    job.layers.write(job.editor)
    return job.editor.report


def as_back_ends_read(job: Job) -> Job:
    """A copy with what any QDQ back end finds out by itself: grids cross Relu, pools and data movement."""
    copy = load_backend("generic").job(Editor(job.model.clone(), Options(exact=True), Report()))
    fold_constants(copy)
    simplify_pairs(copy)
    propagate(copy)
    return replace(copy, support=job.support)
