"""Where a runtime computes something other than the model says, and raises no error."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from requant.analysis.accumulator import accumulator_load
from requant.analysis.blockers import keeps_float_bias
from requant.analysis.ranges import Ranges
from requant.analysis.saturation import PairSums
from requant.backends.onnxruntime.optimized_graph import Kernel
from requant.graph.constants import stored_of, tensor_of
from requant.graph.nodes import DEQUANTIZE, PAIR, QUANTIZE, grid_after, name_of, node_grid, nodes_of, op_of, operand
from requant.grid import INT8, INT32
from requant.ops.layers import Layer
from requant.record import Finding, Severity
from requant.targets import Target

_BIAS_KERNELS = ("QLinearConv", "QGemm")
"""They add the bias's codes to the accumulator as they are."""


def _finding(code: str, severity: Severity, layer: Layer, problem: str, note: str, remedy: str) -> Finding:
    return Finding(code, severity, f"{layer.op} `{layer.name}` {problem}", layer.name, (note,), remedy)


def fusion_faults(layer: Layer, kernel: Kernel) -> Iterator[Finding]:
    """What ONNX Runtime's optimizer has done wrong to this layer."""
    integer, stored = kernel.arithmetic == "integer", layer.stored
    if tensor_of(layer.weight) is not None and (integer or kernel.dequantizer(1) is not None):
        note = "its weights are floats, and the runtime rounds them to int8 with one scale for all channels"
        remedy = "`requant optimize` keeps them in float, or with `--allow weights` rounds them per channel"
        yield _finding("silent-weight-rounding", "warning", layer, "loses precision in ONNX Runtime", note, remedy)
    if not integer or stored is None:
        return
    if kernel.op == "MatMulNBits":
        note = "its input is float, and MatMulNBits rounds it to 8 bits, which costs about 1%"
        remedy = "`requant optimize` keeps it in float; so does `session.qdq_matmulnbits_accuracy_level=1`"
        yield _finding("silent-input-rounding", "warning", layer, "loses precision in ONNX Runtime", note, remedy)
    elif not stored.grid.per_tensor and layer.slots is not None and layer.weight_scales is None:
        note = f"its weight scales lie on axis {stored.grid.axis}, and {kernel.op} applies them to output channels"
        remedy = "`requant optimize` keeps it in float; or quantize with one scale per output channel"
        yield _finding("scales-on-reduced-axis", "error", layer, "is computed wrongly", note, remedy)
    elif kernel.op in _BIAS_KERNELS and (error := _bias_error(layer)):
        note = f"{kernel.op} ignores the scale and zero point of its bias, which moves its output by up to {error:.3g}"
        remedy = "`requant optimize` puts the bias on the scale of the products"
        yield _finding("ignored-bias-grid", "error", layer, "is computed wrongly", note, remedy)


def _bias_error(layer: Layer) -> float:
    """How far the bias's codes, taken at face value, are from the bias. Zero if that would not show."""
    stored, units, bias = stored_of(layer.bias_value), layer.product_scales, layer.bias()
    if stored is None or stored.grid.storage != INT32 or units is None or bias is None:
        return 0.0
    codes = stored.codes()
    error = float(np.abs(codes.reshape(-1, codes.shape[-1] if codes.ndim else 1) * units - bias).max())
    grid = grid_after(layer.output)
    return error if error > (1e-3 * np.abs(bias).max() if grid is None else grid.step / 2) else 0.0


def overflows(layer: Layer, kernel: Kernel | None, target: Target) -> Iterator[Finding]:
    """For a layer that runs on integers, or that only an overflow keeps from it."""
    with_bias = not keeps_float_bias(layer, target) if kernel is None else kernel.op in _BIAS_KERNELS
    load, units = accumulator_load(layer, target.accumulator_bits, with_bias=with_bias), layer.product_scales
    if load is None or units is None or not load.max() > 1 or not units.all():
        return
    counts = np.abs(np.asarray(layer.bias()) / units).max() if with_bias else 0.0
    remedy = "`requant optimize` widens the weight scale of those channels, or keeps the layer in float"
    channels = f"in {np.count_nonzero(load > 1)} of {load.size} channels"
    if counts > INT32.highest and stored_of(layer.bias_value) is None:
        note = f"{channels} its bias is up to {counts:.3g} units of the accumulator, and int32 holds 2.1e+09"
        yield _finding("bias-overflow", "error", layer, "has a bias that overflows int32", note, remedy)
    elif kernel is not None:
        note = f"{channels}, bias and products can reach {load.max():.7g} times what the accumulator holds"
        yield _finding("accumulator-overflow", "warning", layer, "can overflow", note, remedy)


def saturation(layer: Layer, ranges: Ranges, target: Target) -> Iterator[Finding]:
    """For a layer that runs on integers. An x86 target with VNNI gets a note, as models move between machines."""
    grid = layer.input_grid
    if grid is None or layer.weight_axis is None or not (target.saturating_pairs or target.name == "ort-x86-vnni"):
        return
    largest = max(int(grid.quantize(ranges[layer.input].high)), int(grid.zero_point))
    sums = PairSums(layer, largest + 128 * (grid.storage == INT8)) if grid.storage.bits == 8 else None
    if sums is not None and sums.at_risk:
        note = "those CPUs add each two uint8 x int8 products in 16 bits, and these weights can pass that"
        safe = target.name if target.saturating_pairs else "ort-x86"
        remedy = f"`requant optimize --target {safe} --samples FILE` guards the layers that need it"
        severity: Severity = "warning" if target.saturating_pairs else "note"
        yield _finding("saturation", severity, layer, "can saturate on x86 without VNNI", note, remedy)


def bad_scales(model: ir.Model, target: Target) -> Iterator[Finding]:
    for node in nodes_of(model, PAIR, QUANTIZE, DEQUANTIZE):
        scale, name = node_grid(node).scale.astype(np.float64), name_of(node.outputs[0])
        constant = op_of(node) == DEQUANTIZE and tensor_of(operand(node)) is not None
        repair = "`requant optimize` writes the same values with positive scales"
        if not np.isfinite(scale).all():
            message = f"`{name}` has a scale that is not finite"
            yield Finding("bad-scale", "error", message, name_of(node), help="quantize the model again")
        elif not scale.all():
            notes = ("kernels divide by it, and a bias in its units cannot be written",)
            yield Finding("bad-scale", "warning", f"`{name}` has a scale of zero", name_of(node), notes, repair)
        elif (scale < 0).any():
            severity: Severity = "note" if constant and target.negative_weight_scales else "warning"
            notes = ("optimizers take it that codes are ordered as their values are",)
            yield Finding("bad-scale", severity, f"`{name}` has a negative scale", name_of(node), notes, repair)
