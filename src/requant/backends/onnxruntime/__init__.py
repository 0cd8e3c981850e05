"""ONNX Runtime on the CPU: its kernels, its faster forms, and what its optimizer would spoil."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import onnx_ir as ir

from requant.backends.backend import Artifact, Backend, OnnxArtifact
from requant.backends.kernel_graph import KernelGraph
from requant.backends.onnxruntime.activations import fuse_activations
from requant.backends.onnxruntime.arm import ArmArtifact, prevent_wrapping
from requant.backends.onnxruntime.attention import speed_up_attention
from requant.backends.onnxruntime.attention_tiles import tile_attention
from requant.backends.onnxruntime.broadcasts import lengthen_broadcasts
from requant.backends.onnxruntime.causes import CpuGraph
from requant.backends.onnxruntime.channel_factors import fold_channel_factors
from requant.backends.onnxruntime.empty_sums import pad_empty_sums
from requant.backends.onnxruntime.float_ops import add_masks_as_biases, shape_float_ops, unflatten_softmaxes
from requant.backends.onnxruntime.floats import prepare_float_ops
from requant.backends.onnxruntime.integer.embeddings import gather_before_dequantizing
from requant.backends.onnxruntime.integer.movement import move_codes
from requant.backends.onnxruntime.integer.pointwise import (
    collapse_scale_ops,
    drop_idle_ops,
    match_constant_types,
    requantize_by_table,
)
from requant.backends.onnxruntime.layout import sink_clips
from requant.backends.onnxruntime.linear_maps import gate_on_integers, map_codes_linearly
from requant.backends.onnxruntime.matmul_nbits import pack_small_tables, pack_small_weights, round_inputs_at_run_time
from requant.backends.onnxruntime.matrix import write_matrix_kernels
from requant.backends.onnxruntime.narrow_convs import float_thin_volumes, merge_groups, widen_narrow_convs
from requant.backends.onnxruntime.overflow import ChoosingArtifact, guard_weights, overflow_of
from requant.backends.onnxruntime.pooling import (
    drop_idle_pool_attributes,
    means_to_global_pools,
    slow_max_pools,
    use_depthwise_kernels,
)
from requant.backends.onnxruntime.recurrent import round_lstms_at_run_time, unroll_recurrences
from requant.backends.onnxruntime.resize import upsample_by_copying
from requant.backends.onnxruntime.support import CpuKernels, dequantize_misfit_biases, encode_kernel_weights
from requant.backends.onnxruntime.transposed_convs import expand_transposed_convs
from requant.backends.onnxruntime.versions import report_version, serve_oldest, with_oldest_version
from requant.backends.onnxruntime.wide_inputs import claim_byte_products
from requant.backends.onnxruntime.widen import widen_half_precision
from requant.backends.onnxruntime.zero_points import center_weights, halve_wide_weights
from requant.backends.tied_weights import store_equal_weights_once, store_tied_weights_once
from requant.execution import ort
from requant.graph.editor import Editor
from requant.graph.interface import Interface
from requant.graph.lower import lower, split_pairs
from requant.graph.nodes import producer_of, readers
from requant.grid import Grid
from requant.passes.job import Job
from requant.passes.legalize.operands import encode_operands
from requant.passes.legalize.regrid import recenter_activations, regrid_activations
from requant.passes.legalize.unmet import report_unmet_limits
from requant.passes.legalize.weight_codes import encode_weights
from requant.passes.legalize.weights import regrid_weights
from requant.passes.manager import Hook, Pass, Run, Step
from requant.passes.simplify.fold import matmuls_to_gemms
from requant.samples.samples import Samples
from requant.targets import Target
from requant.verification.runtime import Runtime


def _fuses_pair(codes: ir.Value) -> bool:
    """It fuses int8 only after turning a Q and its one DQ into uint8, and merges a DQ and a Q only if a DQ follows."""
    if any(node.op_type == "DequantizeLinear" for node in producer_of(codes).predecessors()):
        return True
    after = codes.consumers()
    return codes.dtype == ir.DataType.INT8 and len(after) == 1 and len(readers(after[0].outputs[0])) < 2


RUNTIME = Runtime(
    "onnxruntime",
    ort.load_optimized,
    fuses_pair=_fuses_pair,
    timed=True,
    takes_empty=True,
    threaded=True,
    has_reference_kernels=True,
    load_file=ort.load_file,
)


def runtime_on(target: Target) -> Runtime:
    """ONNX Runtime with the results that it gives on the target's CPU, whichever this one is."""
    if target.portable:
        return RUNTIME
    return replace(RUNTIME, load=partial(ort.load_optimized, without=~overflow_of(target)))


class OnnxRuntime(Backend):
    tunable = computes_in_float32 = True
    kernel_support = CpuKernels
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (widen_half_precision, unroll_recurrences, unflatten_softmaxes),
        Hook.FOLDED: means_to_global_pools,
        Hook.PROPAGATED: expand_transposed_convs,
        Hook.COMPLETED: Pass((round_inputs_at_run_time, round_lstms_at_run_time, center_weights), lossy=True),
        Hook.ENCODED: Pass(halve_wide_weights, when=lambda job: job.target.negative_weight_scales),
        Hook.BIASED: (
            dequantize_misfit_biases,
            Pass(
                (float_thin_volumes, widen_narrow_convs, merge_groups), when=lambda job: job.target.complete == "layers"
            ),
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
        """Shape the graph for the kernels, so that the optimizer finds nothing to spoil."""
        editor = job.editor
        drop_idle_ops(editor)
        fuse_activations(job)
        split_pairs(editor.respell())
        drop_idle_pool_attributes(editor)
        pack_small_weights(job)  # early, for the tables that share them and the products that merge
        pack_small_tables(job)
        gather_before_dequantizing(editor)
        collapse_scale_ops(editor)
        move_codes(editor, leaving=slow_max_pools(job))
        write_matrix_kernels(job)
        match_constant_types(editor)
        use_depthwise_kernels(job)
        map_codes_linearly(job)
        gate_on_integers(job)
        upsample_by_copying(job)
        requantize_by_table(editor)
        lengthen_broadcasts(job)
        shape_float_ops(job)
        fold_channel_factors(job)
        speed_up_attention(job)
        add_masks_as_biases(job)
        tile_attention(job)
        prepare_float_ops(job)
        lower(edit := editor.respell(), contrib=True)
        sink_clips(edit)
        serve_oldest(edit, job)
        store_equal_weights_once(edit)
        store_tied_weights_once(editor)
        guard_weights(edit, job)
        interface.restore(edit)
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
