"""TensorRT: the rules of its ONNX parser. It cannot be run here, so they are all that is checked."""

from collections.abc import Mapping
from typing import ClassVar

from requant.backends.backend import Artifact, Backend
from requant.backends.tensorrt.blocks import fit_blocks
from requant.backends.tensorrt.floats import dequantize_misfit_constants, spell_out_misfit_pairs
from requant.backends.tensorrt.ports import convert_signed_ports
from requant.backends.tensorrt.rules import refusal, report_breaches
from requant.graph.interface import Interface
from requant.graph.nodes import nodes_of
from requant.passes.decompose import decompose
from requant.passes.job import Job
from requant.passes.legalize.moves import move_real_values
from requant.passes.manager import Hook, Pass, Run, Step
from requant.passes.simplify.narrow_floats import read_narrow_floats


def _decompose(job: Job) -> None:
    if any(map(refusal, nodes_of(job.model))):
        decompose(job, lambda node: bool(refusal(node)))


class TensorRT(Backend):
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (_decompose, move_real_values),
        Hook.COMPLETED: (Pass(fit_blocks, lossy=True), fit_blocks, convert_signed_ports, spell_out_misfit_pairs),
        Hook.ENCODED: dequantize_misfit_constants,
    }
    substitutes: ClassVar[Mapping[Run, Step]] = {read_narrow_floats: ()}

    def emit(self, job: Job, interface: Interface) -> Artifact:
        artifact = super().emit(job, interface)
        report_breaches(job)
        return artifact
