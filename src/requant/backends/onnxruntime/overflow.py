"""Keep int8 weights from overflowing the kernels of the CPUs that a target stands for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from requant.backends.backend import OnnxArtifact
from requant.backends.onnxruntime.versions import permit_byte_sums
from requant.execution.executable import Executable
from requant.graph.edit import Edit
from requant.graph.lower import tidy
from requant.graph.nodes import name_of
from requant.graph.save import save
from requant.ops.unsigned import Overflow, SignedWeights, signed_weights, unsign_weights
from requant.ops.weight_choice import mark_choice, with_choices
from requant.passes.job import Job
from requant.record import Verification
from requant.targets import Target
from requant.verification.runtime import Runtime

if TYPE_CHECKING:
    from requant.verification.baseline import Baseline


def overflow_of(target: Target) -> Overflow:
    """What the kernels of every CPU of this target do."""
    saturation = Overflow.SATURATION if target.saturating_pairs else Overflow.NONE
    return saturation | (Overflow.WRAPPING if target.wrapping_pairs else Overflow.NONE)


def guard_weights(edit: Edit, job: Job) -> None:
    """For a lowered model. It sees every kernel, whichever pass wrote it and whatever the input brought."""
    certain = overflow_of(job.target)
    possible = Overflow.ANY if job.target.portable else certain
    for weights in signed_weights(edit.model):
        mark_choice(weights.layer, Overflow.NONE)
        if not (possible and (risk := _risk(job, weights) & possible)):
            continue
        permit_byte_sums(edit.model, job.target)
        # No probe shows the depthwise kernels that wrap, as the runtime uses them only for packed weights.
        if weights.depthwise or risk & certain:
            rewrite = "avoid-saturation" if Overflow.SATURATION in risk & certain else "avoid-wrapping"
            unsign_weights(edit, weights.holder)
        else:
            rewrite = "choose-weights-on-load"
            mark_choice(weights.layer, risk)
        if edit.model is job.model:  # and not a twin of it
            job.editor.exact(rewrite, weights.layer)
    tidy(edit.model)


def _risk(job: Job, weights: SignedWeights) -> Overflow:
    name = name_of(weights.layer)
    if weights.layer.op_type == "Conv" and job.layers.is_float(name):
        return Overflow.NONE
    if weights.signed_input and job.target.wrapping_pairs:  # `prevent_wrapping` has seen to these
        return Overflow.NONE
    return weights.overflow() & (Overflow.WRAPPING if name in job.layers.guarded else Overflow.ANY)


@dataclass(frozen=True)
class ChoosingArtifact:
    """A model whose marked layers choose their weights as it loads. ONNX Runtime's loader writes the same Ifs into
    each region that is verified."""

    marked: OnnxArtifact

    @cached_property
    def model(self) -> ir.Model:
        return with_choices(self.marked.model)

    def verify(self, baseline: Baseline) -> Verification:
        return self.marked.verify(baseline)

    def load(self, runtime: Runtime) -> Executable:
        return OnnxArtifact(self.model).load(runtime)

    def save(self, path: Path) -> None:
        save(self.model, path)
