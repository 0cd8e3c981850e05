"""ONNX Runtime on the CPU: its kernels, its faster forms, and what its optimizer would spoil."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import onnx_ir as ir

from requant.backends.backend import Artifact, Backend, OnnxArtifact
from requant.backends.kernel_graph import KernelGraph
from requant.backends.onnxruntime.arm import ArmArtifact, prevent_wrapping
from requant.backends.onnxruntime.causes import CpuGraph
from requant.backends.onnxruntime.empty_sums import pad_empty_sums
from requant.backends.onnxruntime.matmul_nbits import round_inputs_at_run_time
from requant.backends.onnxruntime.narrow_convs import float_thin_volumes, merge_groups, widen_narrow_convs
from requant.backends.onnxruntime.order import EMIT
from requant.backends.onnxruntime.overflow import ChoosingArtifact, guard_weights
from requant.backends.onnxruntime.pooling import (
    means_to_global_pools,
)
from requant.backends.onnxruntime.recurrent import round_lstms_at_run_time, unroll_recurrences
from requant.backends.onnxruntime.support import CpuKernels, dequantize_misfit_biases, encode_kernel_weights
from requant.backends.onnxruntime.transposed_convs import expand_transposed_convs
from requant.backends.onnxruntime.unpacked_products import unpack_products
from requant.backends.onnxruntime.versions import report_version, with_oldest_version
from requant.backends.onnxruntime.wide_inputs import claim_byte_products
from requant.backends.onnxruntime.widen import widen_half_precision
from requant.backends.onnxruntime.zero_points import center_weights, halve_wide_weights
from requant.graph.editor import Editor
from requant.graph.interface import Interface
from requant.grid import Grid
from requant.passes.job import Job
from requant.passes.legalize.operands import encode_operands
from requant.passes.legalize.opset import cap_opset
from requant.passes.legalize.regrid import recenter_activations, regrid_activations
from requant.passes.legalize.unmet import report_unmet_limits
from requant.passes.legalize.weight_codes import encode_weights
from requant.passes.legalize.weights import regrid_weights
from requant.passes.manager import Hook, Pass, PassManager, Run, Step
from requant.passes.simplify.fold import matmuls_to_gemms
from requant.passes.simplify.softmax import unflatten_softmaxes
from requant.samples.samples import Samples


class OnnxRuntime(Backend):
    tunable = computes_in_float32 = True
    kernel_support = CpuKernels
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (widen_half_precision, unroll_recurrences, unflatten_softmaxes),
        Hook.FOLDED: means_to_global_pools,
        Hook.PROPAGATED: expand_transposed_convs,
        Hook.UNMEASURED: Pass(unpack_products, lossy=True),
        Hook.COMPLETED: Pass((round_inputs_at_run_time, round_lstms_at_run_time, center_weights), lossy=True),
        Hook.ENCODED: Pass(halve_wide_weights, when=lambda job: job.target.negative_weight_scales),
        Hook.BIASED: (
            dequantize_misfit_biases,
            Pass((float_thin_volumes, widen_narrow_convs, merge_groups), when=lambda job: job.support.picks_by_speed),
        ),
        Hook.DECIDED: (pad_empty_sums, claim_byte_products, prevent_wrapping),
    }
    substitutes: ClassVar[Mapping[Run, Step]] = {
        encode_weights: encode_kernel_weights,
        # It computes in float what its kernels cannot take, so no limit has to be met.
        **dict.fromkeys(
            (regrid_weights, recenter_activations, regrid_activations, encode_operands, report_unmet_limits), ()
        ),
        matmuls_to_gemms: (),
    }

    def job(self, editor: Editor, samples: Samples | None = None) -> Job:
        job = super().job(editor, samples)
        return replace(job, support=self.kernel_support(with_oldest_version(self.target, editor.model)))

    def emit(self, job: Job, interface: Interface) -> Artifact:
        PassManager(job).run(EMIT)
        interface.restore(job.editor.respell())
        cap_opset(job)  # with no cap, its fusions decide which opset is best
        report_version(job)
        if job.target.wrapping_pairs:
            integer_layers = {name for name, (_, cause) in job.layers.decided.items() if cause is None}
            return ChoosingArtifact(ArmArtifact(job.model, integer_layers))
        return ChoosingArtifact(OnnxArtifact(job.model))

    def guard(self, job: Job, artifact: OnnxArtifact) -> Artifact:
        guard_weights(job.editor.respell(), job)
        return ChoosingArtifact(artifact)

    def read_kernels(self, model: ir.Model) -> KernelGraph:
        return CpuGraph(model, self.target)

    def merges(self, first: Grid, second: Grid) -> bool:
        return first.storage == second.storage and not first.narrowed and not second.narrowed

    def saturating_sibling(self) -> str | None:
        return "ort-cpu" if self.target.name == "ort-x86-vnni" else None


class QOperator(OnnxRuntime):
    format = "integer"
