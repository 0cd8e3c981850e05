"""ONNX with QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

from requant.backends.artifact import Artifact, OnnxArtifact
from requant.backends.onnxruntime.writer import shape_for_onnxruntime
from requant.graph.interface import Interface
from requant.graph.lower import lower
from requant.passes.job import Job


def emit(job: Job, interface: Interface) -> Artifact:
    for_onnxruntime = job.target.kernels == "onnxruntime"
    if for_onnxruntime:
        shape_for_onnxruntime(job)
    edit = job.editor.respell()
    lower(edit, contrib=for_onnxruntime)
    interface.restore(edit)
    return OnnxArtifact(job.model, job.target.runtime)
