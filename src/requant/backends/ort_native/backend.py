"""The passes for a graph that native kernels and ONNX Runtime share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import onnx_ir as ir

from requant.analysis.support import Cause, KernelSupport
from requant.backends.backend import Artifact, OnnxArtifact
from requant.backends.native.backend import NativeKernels
from requant.backends.native.platforms import Platform
from requant.backends.native.toolchain import zig_command
from requant.backends.onnxruntime.backend import OnnxRuntime
from requant.backends.onnxruntime.matmul_nbits import round_inputs_at_run_time
from requant.backends.onnxruntime.recurrent import round_lstms_at_run_time
from requant.backends.onnxruntime.support import CpuKernels, dequantize_misfit_biases
from requant.backends.ort_native.artifact import WithKernels
from requant.backends.ort_native.library import KernelLibrary, put_custom_ops
from requant.backends.ort_native.regions import find_regions
from requant.graph.interface import Interface
from requant.graph.lower import lowered_copy
from requant.graph.nodes import is_in_body
from requant.kernels.epilogue import Fusion
from requant.kernels.layer import Layer, layers_of
from requant.options import Options
from requant.passes.job import Job
from requant.passes.legalize.moves import move_real_values
from requant.passes.manager import Hook, Pass, PassManager, Step

_TAKEN_APART = frozenset(
    """Attention BiasGelu ConvInteger DynamicQuantizeMatMul EmbedLayerNormalization FastGelu FusedMatMul MatMulInteger
    MatMulIntegerToFloat MultiHeadAttention QAttention QuickGelu SimplifiedLayerNormalization SkipLayerNormalization
    SkipSimplifiedLayerNormalization""".split()
)
"""ONNX Runtime's fused ops whose parts native kernels run faster."""


class _SharedKernels(CpuKernels):
    """Native kernels serve the main graph, and ONNX Runtime's the bodies of its If and Loop nodes."""

    splits_leaky_relus = False

    def keeps(self, node: ir.Node, options: Options, calibrates: bool) -> bool:
        apart = node.op_type in _TAKEN_APART and not is_in_body(node) and not options.exact
        return not apart and super().keeps(node, options, calibrates)

    def _for(self, layer: Layer) -> CpuKernels | NativeKernels:
        return (
            _onnxruntime_kernels(self)
            if is_in_body(layer.node)
            else NativeKernels(replace(self.target, weight_zero_points="any"))
        )

    def fusions(self, layer: Layer) -> Fusion:
        return self._for(layer).fusions(layer)

    def takes_measured_input(self, layer: Layer) -> bool:
        return self._for(layer).takes_measured_input(layer)

    def keeps_float_bias(self, layer: Layer) -> bool:
        return self._for(layer).keeps_float_bias(layer)

    def why_float(self, layer: Layer) -> Cause | None:
        return self._for(layer).why_float(layer)


def _onnxruntime_kernels(support: KernelSupport) -> CpuKernels:
    return CpuKernels(replace(support.target, activation_types=("uint8",)))


class OrtNative(OnnxRuntime):
    tunable = False
    kernel_support = _SharedKernels
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (OnnxRuntime.hooks[Hook.START], move_real_values),
        Hook.COMPLETED: Pass((round_inputs_at_run_time, round_lstms_at_run_time), lossy=True),
        Hook.BIASED: dequantize_misfit_biases,
    }

    def emit(self, job: Job, interface: Interface) -> Artifact:
        platform = Platform.named(job.target.platform)
        zig_command(platform)  # a missing compiler is reported before the slow search for regions
        fitted, regions = lowered_copy(job.model), find_regions(job)
        library = KernelLibrary(regions, platform)
        put_custom_ops(job, library)
        rest = replace(job, support=_onnxruntime_kernels(job.support))
        for layer in layers_of(job.model):
            job.layers.decide(layer, rest.why_float(layer))
        PassManager(rest).run(OnnxRuntime.hooks[Hook.DECIDED])
        return WithKernels(super().emit(rest, interface), library, fitted)

    def guard(self, job: Job, artifact: OnnxArtifact) -> Artifact:
        """A result that falls back to the original gets an empty library, so an application can still register it."""
        return WithKernels(super().guard(job, artifact), KernelLibrary([], Platform.named(job.target.platform)), None)
