"""Keep a result's opset within the target's cap, and no newer than its ops need."""

import onnx
import onnx_ir as ir

from requant.frontend.normalize import OLDEST_OPSET
from requant.graph.lower import tidy
from requant.graph.nodes import name_of, nodes_of
from requant.graph.older_opset import downgrade, too_new
from requant.graph.opset import opset_of
from requant.passes.decompose import decompose
from requant.passes.job import Job
from requant.record import Finding


def spell_out_new_ops(job: Job) -> None:
    """Before calibration, as the new nodes need grids."""

    def is_new(node: ir.Node) -> bool:
        return not node.domain and not onnx.defs.has(node.op_type, job.target.max_opset)

    if job.target.max_opset and any(map(is_new, nodes_of(job.model))):
        decompose(job, is_new)


def lower_opset(job: Job) -> None:
    """Of a lowered graph, to the oldest that has all its nodes. Another domain's ops may rest on the standard one."""
    model, own, cap = job.model, opset_of(job.model), job.target.max_opset
    if any(node.domain for node in nodes_of(model)):
        versions = range(cap, own if cap else 0)[:1]
    else:
        versions = range(OLDEST_OPSET, own)
    version = own if model.functions else next((each for each in versions if not too_new(model, each)), own)
    if version < own:
        downgrade(job.editor.respell(), version)
        tidy(model)


def cap_opset(job: Job) -> None:
    """For a format that keeps its opset unless the target has a cap."""
    if job.target.max_opset:
        lower_opset(job)
        report_new_opset(job)


def report_new_opset(job: Job) -> None:
    own, cap = opset_of(job.model), job.target.max_opset
    if 0 < cap < own:
        places = {node.op_type: name_of(node) for node in reversed(too_new(job.model, cap))}
        message = f"the result does not suit {job.target.name}: it needs opset {own}, and the newest there is {cap}"
        notes = tuple(f"at `{name}`: opset {cap} has no such {op}" for op, name in places.items())
        remedy = "leave out `--exact`" if job.editor.options.exact else f"export the model at opset {cap}"
        job.editor.find(Finding("target-limit", "error", message, next(iter(places.values()), ""), notes, remedy))
