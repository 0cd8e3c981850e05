"""ONNX with no quantization ops: every Q and DQ is plain arithmetic that gives the same bits."""

from dataclasses import replace

import numpy as np

from requant.backends.backend import Artifact, OnnxArtifact
from requant.backends.expand_qdq import expand_qdq
from requant.graph.constants import stored_of
from requant.graph.editor import Editor
from requant.graph.interface import Interface
from requant.graph.lifted import DEQUANTIZE, node_grid
from requant.graph.lower import lower
from requant.graph.nodes import name_of, nodes_of
from requant.ops.qoperators import multiplies_codes
from requant.passes.dialects import spell_out_measuring
from requant.passes.job import Job
from requant.passes.legalize.opset import cap_opset
from requant.record import Finding, Verification
from requant.verification.baseline import Baseline


class _ExactArtifact(OnnxArtifact):
    def verify(self, baseline: Baseline) -> Verification:
        return super().verify(replace(baseline, exact=baseline.reading is None or baseline.reading.exact))


def emit(job: Job, interface: Interface) -> Artifact:
    editor = job.editor
    report_overflow(editor)
    spell_out_measuring(editor)
    lower(editor.respell(), contrib=True)
    expand_qdq(editor)
    for node in nodes_of(job.model):
        if multiplies_codes(node.op_type, accuracy_level=4):
            message = f"{node.op_type} `{node.name}` is a quantized op that is no Q or DQ, and stays"
            editor.find(Finding("quantized-op", "warning", message, name_of(node), help="export the model as QDQ"))
    interface.restore(editor.respell())
    cap_opset(job)
    return _ExactArtifact(job.model)


def report_overflow(editor: Editor) -> None:
    """Codes whose real value is beyond float16 become infinite, here as in the reference."""
    for node in nodes_of(editor.model, DEQUANTIZE):
        grid, stored = node_grid(node), stored_of(node.outputs[0])
        reach = max(map(abs, grid.bounds))
        if grid.scale.dtype != np.float16 or reach <= float(np.finfo(np.float16).max):
            continue
        if stored is None or np.isinf(stored.values()).any():
            message = f"DequantizeLinear `{node.name}` can give values beyond float16, which become infinite"
            note = f"its quantized range ({grid}) reaches {reach:g}"
            editor.find(Finding("infinite-values", "warning", message, name_of(node), (note,), "use a float32 scale"))
