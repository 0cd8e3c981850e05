"""Other dialects, as a target needs them: what is read, and what becomes of dynamic rounding and of what is left."""

from collections import defaultdict
from functools import partial

import numpy as np
import onnx_ir as ir

from requant.analysis.dynamic import MEASURES, batch_dependence, dynamic_convolutions, unrounded
from requant.analysis.support import KernelSupport
from requant.frontend.dialects import READERS, standardize, why_unread
from requant.frontend.lift import RAW_OPS
from requant.frontend.vendors import VENDORS
from requant.graph.editor import Editor
from requant.graph.nodes import CONTRIB, name_of, nodes_of, op_of, operand
from requant.kernels.layer import Layer
from requant.options import Options
from requant.passes.job import Job
from requant.record import Finding, Report, RewriteName

_FOREIGN_DOMAINS = (CONTRIB, *VENDORS)


def standard_form(
    model: ir.Model, support: KernelSupport, options: Options, report: Report, *, calibrates: bool = False
) -> ir.Model:
    """The model in standard ops, but for those that the target keeps."""
    return standardize(model, partial(support.keeps, options=options, calibrates=calibrates), options, report)


def drop_dynamic_rounding(job: Job) -> None:
    """Removes run-time quantization, so that calibration can give the tensor a fixed grid."""
    if job.support.takes_run_time_scales and not job.calibrates:
        return
    allow = "calibrate" if job.support.takes_run_time_scales else ""
    for node in nodes_of(job.model, "DequantizeLinear"):
        if _stays_dynamic(job, node.outputs[0]):
            continue
        if (source := unrounded(node.outputs[0])) and (
            edit := job.editor.lossy(RewriteName.DROP_DYNAMIC, node, allow=allow)
        ):
            job.once_dynamic.update(map(name_of, node.successors()))
            edit.replace(node.outputs[0], source)


def _stays_dynamic(job: Job, value: ir.Value) -> bool:
    """A matrix product that measures its input is as fast as a static one, and more precise. A Conv is not."""
    kinds = ("Gemm", "MatMul", *["Conv"] * (not job.calibrates))
    return all(
        op_of(node) in kinds and at == 0 and job.support.takes_measured_input(Layer(node)) for node, at in value.uses()
    )


def spell_out_measuring(editor: Editor) -> None:
    """DynamicQuantizeLinear, as the standard defines it by QuantizeLinear."""
    for node in nodes_of(editor.model, MEASURES):
        x, edit = operand(node), editor.exact("replace-op", node, MEASURES)
        at = edit.at(node, hint=name_of(node))
        low, high = at.Min(at.ReduceMin(x, keepdims=0), 0), at.Max(at.ReduceMax(x, keepdims=0), 0)
        blank = at.Equal(low, high, dtype=ir.DataType.BOOL)
        scale = at.Where(blank, np.float32(1), at.Div(at.Sub(high, low), 255), dtype=x.dtype, shape=[])
        zero = at.QuantizeLinear(at.Neg(low), scale, dtype=ir.DataType.UINT8, shape=[])
        codes = at.QuantizeLinear(x, scale, zero, like=node.outputs[0])
        for old, new in reversed(list(zip(node.outputs, (codes, scale, zero), strict=True))):
            edit.supersede(old, new)
        edit.prune(codes)


def fit_leftovers(job: Job) -> None:
    for finding in batch_dependence(job.model):
        job.editor.find(finding)
    if job.support.takes_any_grid:
        spell_out_measuring(job.editor)
    for finding in dynamic_convolutions(job.model):
        job.editor.find(finding)


def is_foreign(node: ir.Node) -> bool:
    """Whether it belongs to another dialect than QDQ."""
    op = op_of(node)
    return op in READERS or op == MEASURES or (node.domain in _FOREIGN_DOMAINS and op not in RAW_OPS)


def report_leftovers(job: Job) -> None:
    """One finding for each op and cause."""
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in nodes_of(job.model):
        op = op_of(node)
        if is_foreign(node) and not (job.support.takes_run_time_scales if op == MEASURES else job.support.runs(node)):
            cause = why_unread(job.model, node) or (
                "it fell back" if op in READERS else "it has no equivalent in standard ops"
            )
            found[node.op_type, "its scale is found at run time" if op == MEASURES else cause].append(name_of(node))
    for (op, cause), (first, *others) in found.items():
        message = f"{job.target.name} cannot take {op} `{first}`" + (f" and {len(others)} more" if others else "")
        remedy = "leave out `--exact`" if job.editor.options.exact else "export the model with standard ops there"
        job.editor.find(Finding("unsupported-op", "error", message, first, (cause,), remedy))
