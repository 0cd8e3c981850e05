"""What an emitter makes: something that can be verified and saved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import onnx_ir as ir

from requant.graph.interface import Interface
from requant.graph.save import save
from requant.passes.job import Job
from requant.record import Verification
from requant.verification.baseline import Baseline, verify_onnx


class Artifact(Protocol):
    @property
    def model(self) -> Any:
        """The result in its format's own terms."""

    def verify(self, baseline: Baseline) -> Verification: ...

    def save(self, path: Path) -> None:
        """Atomically."""


Emitter = Callable[[Job, Interface], Artifact]


@dataclass(frozen=True)
class OnnxArtifact:
    model: ir.Model
    runtime: str

    def verify(self, baseline: Baseline) -> Verification:
        return verify_onnx(baseline, self.model, self.runtime)

    def save(self, path: Path) -> None:
        save(self.model, path)
