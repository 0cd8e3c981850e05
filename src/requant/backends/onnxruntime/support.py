"""What ONNX Runtime's CPU kernels take. It computes all else in float, so only their layers are encoded for them."""

import numpy as np
import onnx_ir as ir

from requant.analysis.accumulator import bias_joins_accumulator
from requant.analysis.dynamic import is_dynamic
from requant.analysis.support import AT_RUN_TIME, Cause, KernelSupport
from requant.frontend.vendors import VENDORS
from requant.graph.constants import declared_constant, stored_of
from requant.graph.lifted import grid_after
from requant.graph.nodes import attribute, is_float
from requant.grid import Grid
from requant.kernels.layer import Layer, layers_of
from requant.ops.qoperators import SIGNATURES, is_layer
from requant.options import Options
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias
from requant.passes.legalize.weight_codes import encode_weight
from requant.remedy import Remedy


class CpuKernels(KernelSupport):
    takes_any_grid = False
    refines_weights = splits_leaky_relus = True
    takes_run_time_scales = True

    def keeps(self, node: ir.Node, options: Options, calibrates: bool) -> bool:
        """A matrix product that measures its input is as fast as a static one, and more precise. A Conv is not."""
        if options.standard_ops and (node.domain or node.op_type == "SimplifiedLayerNormalization"):
            return False
        if node.op_type in ("MatMulNBits", "MatMulBnb4"):
            return self.target.packed_weights or options.exact
        if node.op_type.startswith("Fused"):
            return "weights" not in options.allow
        if is_dynamic(node):
            static = node.op_type == "ConvInteger" or (not self.picks_by_speed and is_layer(node.op_type))
            return not (calibrates and static)
        if node.op_type not in (*SIGNATURES, "ConvInteger", "MatMulInteger"):
            return True
        scales = [declared_constant(value) for value in node.inputs if value is not None and is_float(value)]
        return any(scale is None or scale.dtype != ir.DataType.FLOAT for scale in scales)

    def runs(self, node: ir.Node) -> bool:
        return node.domain not in VENDORS

    def wants_fitting(self, layer: Layer) -> bool:
        cause = self.why_float(layer)
        return cause is None or cause.code == "accumulator-overflow"

    def keeps_float_bias(self, layer: Layer) -> bool:
        """The matrix kernel with a float output adds a float bias for free."""
        if super().keeps_float_bias(layer) or layer.op == "MatMul":
            return True
        bias = layer.bias() if layer.op == "Gemm" and not attribute(layer.node, "transA") else None
        return bias is not None and bias.ndim == 1 and grid_after(layer.output) is None

    def has_kernel_for(self, grid: Grid) -> bool:
        return grid.scale.dtype == np.float32 and super().has_kernel_for(grid)

    def takes_zero_points(self, layer: Layer, grid: Grid) -> bool:
        by_column = layer.op != "Conv" and self.target.weight_zero_points == "shared"
        return by_column or super().takes_zero_points(layer, grid)

    def recurrence_cause(self, node: ir.Node) -> Cause | None:
        if node.op_type == "LSTM" and not attribute(node, "layout"):
            return Cause("no-input-grid", "its state is not quantized", AT_RUN_TIME)
        note = f"ONNX Runtime has no integer {node.op_type}, and unrolling pays only for large layers with few steps"
        return Cause("no-kernel", note, Remedy("`--format integer` with samples unrolls any fixed number of steps"))

    def operand_cause(self, layer: Layer, grid: Grid, weights: Grid) -> Cause | None:
        if layer.op == "ConvTranspose":
            return Cause("no-kernel", "ONNX Runtime has no integer ConvTranspose")
        return super().operand_cause(layer, grid, weights)


def encode_kernel_weights(job: Job) -> None:
    for layer in layers_of(job.model):
        if layer.input_grid is not None and job.target.takes_activation(layer.input_grid):
            encode_weight(job, layer, fastest=True)


def dequantize_misfit_biases(job: Job) -> None:
    """`--exact` leaves a bias on its own scale, whose codes the runtime would take at face value. A float bias it
    rounds rightly."""
    for layer in layers_of(job.model) if job.editor.options.exact else ():
        if stored_of(layer.bias_value) is None or bias_joins_accumulator(layer) or job.why_float(layer):
            continue
        if layer.stored is not None and job.support.keeps_float_bias(layer):
            continue
        if attribute(layer.node, "beta", 1.0) == 1:
            set_bias(job.editor.exact("dequantize-ahead", layer.node, "bias"), layer, np.asarray(layer.bias()))
        else:
            job.layers.pin(layer, "float-bias", "its bias is on another scale, and `--exact` keeps it there")
