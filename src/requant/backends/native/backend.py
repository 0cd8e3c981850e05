"""The passes that prepare a graph for requant's own kernels."""

from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from requant.analysis.dynamic import multiplies_blocks
from requant.analysis.support import KernelSupport
from requant.backends.backend import Backend
from requant.backends.native.ports import grid_bounded_outputs
from requant.backends.record import deferred
from requant.graph.lifted import grid_after
from requant.kernels.epilogue import Fusion
from requant.kernels.layer import Layer
from requant.options import Options
from requant.passes.decompose.integer_products import INTEGER_PRODUCTS
from requant.passes.legalize.moves import move_real_values
from requant.passes.manager import Hook, Pass, Step
from requant.passes.simplify.softmax import unflatten_softmaxes

_decompose = deferred("requant.program.lower.graph:decompose_untranslated")


class NativeKernels(KernelSupport):
    def keeps(self, node: ir.Node, options: Options, calibrates: bool) -> bool:
        return multiplies_blocks(node)

    def runs(self, node: ir.Node) -> bool:
        return node.op_type in INTEGER_PRODUCTS or multiplies_blocks(node)

    def keeps_float_bias(self, layer: Layer) -> bool:
        """A matrix product that writes floats adds a float bias for free."""
        return layer.op in ("Gemm", "MatMul") and grid_after(layer.output) is None

    def takes_measured_input(self, layer: Layer) -> bool:
        return layer.op != "ConvTranspose" and layer.weight_scales is not None

    def fusions(self, layer: Layer) -> Fusion:
        return Fusion.FLOAT_OUTPUT | Fusion.RESIDUAL | Fusion.CLAMP | Fusion.CURVE


class Native(Backend):
    kernel_support: ClassVar[type[KernelSupport]] = NativeKernels
    format, reads_qdq = "native", False
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (unflatten_softmaxes, _decompose, move_real_values),
        Hook.FOLDED: _decompose,
        Hook.UNMEASURED: Pass(grid_bounded_outputs, lossy=True, when=lambda job: job.has_integer_ports),
    }
