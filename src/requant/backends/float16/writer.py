"""ONNX that computes in half precision, with its 16-bit pairs stripped."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from requant.backends.artifact import Artifact
from requant.backends.float16.rewrite import to_float16
from requant.backends.float16.verification import Conversion, verify_float16
from requant.graph.interface import Interface
from requant.graph.lower import lower
from requant.graph.save import save
from requant.passes.job import Job
from requant.record import Verification
from requant.verification.baseline import Baseline


@dataclass(frozen=True)
class Float16Artifact:
    model: ir.Model
    conversion: Conversion

    def verify(self, baseline: Baseline) -> Verification:
        return verify_float16(baseline, self.conversion, self.model)

    def save(self, path: Path) -> None:
        save(self.model, path)


def emit(job: Job, interface: Interface) -> Artifact:
    conversion = to_float16(job)
    edit = job.editor.respell()
    lower(edit)
    interface.restore(edit)
    return Float16Artifact(job.model, conversion)
