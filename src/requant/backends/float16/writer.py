"""ONNX that computes in half precision, with its 16-bit pairs stripped."""

from dataclasses import dataclass
from functools import partial

from requant.backends.backend import Artifact, OnnxArtifact
from requant.backends.float16.analysis import Extents
from requant.backends.float16.analysis.ops import is_float32
from requant.backends.float16.analysis.weights import Weights
from requant.backends.float16.conversion import convert
from requant.backends.float16.findings import report_plan
from requant.backends.float16.guards import guard_arguments
from requant.backends.float16.masks import shrink_masks, tame_infinities
from requant.backends.float16.peaks import measure
from requant.backends.float16.planner import Planner
from requant.backends.float16.spelling import respell
from requant.backends.float16.strip import strip_pairs
from requant.backends.float16.verification import Conversion, check_float16
from requant.backends.float16.windows import Windows
from requant.graph.interface import Interface
from requant.graph.lower import lower
from requant.graph.nodes import name_of
from requant.passes.job import Job
from requant.passes.legalize.opset import cap_opset
from requant.passes.simplify.constants import fold_constants
from requant.record import Verification
from requant.support import progress
from requant.support.errors import InputError
from requant.verification.baseline import Baseline


@dataclass(frozen=True)
class Float16Artifact(OnnxArtifact):
    conversion: Conversion

    def verify(self, baseline: Baseline) -> Verification:
        return baseline.verify(partial(check_float16, baseline, self.conversion, self.model), "float16 arithmetic")


def emit(job: Job, interface: Interface) -> Artifact:
    conversion = _to_float16(job)
    edit = job.editor.respell()
    lower(edit)
    interface.restore(edit)
    cap_opset(job)
    return Float16Artifact(job.model, conversion)


def _to_float16(job: Job) -> Conversion:
    """Rewrite the job's model, and tell what verification needs to know of it."""
    edit = job.editor.lossy("float16", job.model.graph.outputs[0], "compute in half precision", allow="")
    if edit is None:
        raise InputError("`--exact` refuses float16, which rounds every value", "give only one of them")
    weights = Weights()
    fold_constants(job)
    respell(job)
    tame_infinities(job, weights)
    strip_pairs(job, weights)
    stripped = job.model.clone()
    masked = shrink_masks(job, weights)
    progress.step("finding ranges")
    results = [value for node in job.model.graph for value in node.outputs if is_float32(value)]
    extents = Extents(job.model, measure(job.model, [*job.model.graph.inputs, *results], job.samples), weights)
    windows = Windows(extents, job.editor.options)
    guard_arguments(job, windows)
    plan = Planner(job.model, windows).plan()
    report_plan(job, plan, windows)
    inner = {node.outputs[0] for norm in extents.bounds.norms for node, _ in norm.statistics}
    comparable = {name_of(value): value for value in results if value not in masked and value not in inner}
    progress.step("converting")
    return Conversion(stripped, convert(edit, plan, extents, comparable))
