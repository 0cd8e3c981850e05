"""Where a runtime computes something other than the model says, and raises no error."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from requant.analysis.accumulator import accumulator_load
from requant.analysis.ranges import Ranges
from requant.analysis.saturation import PairSums, largest_code
from requant.analysis.support import KernelSupport
from requant.backends.backend import Backend
from requant.backends.kernel_graph import Kernel, layer_finding
from requant.graph.constants import stored_of, tensor_of
from requant.graph.edit import copy_of
from requant.graph.lifted import DEQUANTIZE, PAIR, QUANTIZE, node_grid
from requant.graph.nodes import name_of, nodes_of, op_of, operand
from requant.grid import INT8, INT32
from requant.kernels.layer import Layer
from requant.record import Finding, Severity
from requant.samples.samples import Samples
from requant.targets import Target
from requant.verification.baseline import describe
from requant.verification.comparison.compare import compare
from requant.verification.reference import Reference
from requant.verification.runtime import Runtime


def overflows(layer: Layer, kernel: Kernel | None, support: KernelSupport) -> Iterator[Finding]:
    """For a layer that runs on integers, or that only an overflow keeps from it."""
    with_bias = not support.keeps_float_bias(layer) if kernel is None else kernel.accumulates_bias
    load, units = accumulator_load(layer, support.target.accumulator_bits, with_bias=with_bias), layer.product_scales
    if load is None or units is None or not load.max() > 1 or not units.all():
        return
    counts = np.abs(np.asarray(layer.bias()) / units).max() if with_bias else 0.0
    remedy = "`requant optimize` widens the weight scale of those channels, or keeps the layer in float"
    channels = f"in {np.count_nonzero(load > 1)} of {load.size} channels"
    if counts > INT32.highest and stored_of(layer.bias_value) is None:
        note = f"{channels} its bias is up to {counts:.3g} units of the accumulator, and int32 holds 2.1e+09"
        yield layer_finding("bias-overflow", "error", layer, "has a bias that overflows int32", note, remedy)
    elif kernel is not None:
        note = f"{channels}, bias and products can reach {load.max():.7g} times what the accumulator holds"
        yield layer_finding("accumulator-overflow", "warning", layer, "can overflow", note, remedy)


def saturation(layer: Layer, ranges: Ranges, backend: Backend) -> Iterator[Finding]:
    """For a layer that runs on integers. An x86 target with VNNI gets a note, as models move between machines."""
    grid, target = layer.input_grid, backend.target
    exposed = target.saturating_pairs or target.portable
    safe = target.name if exposed else backend.saturating_sibling()
    if grid is None or layer.weight_axis is None or safe is None:
        return
    largest = largest_code(layer, ranges)
    sums = PairSums(layer, largest + 128 * (grid.storage == INT8)) if grid.storage.bits == 8 else None
    if sums is not None and sums.at_risk:
        note = "those CPUs add each two uint8 x int8 products in 16 bits, and these weights can pass that"
        remedy = f"`requant optimize --target {safe}` guards the layers that need it"
        severity: Severity = "warning" if exposed else "note"
        yield layer_finding("saturation", severity, layer, "can saturate on x86 without VNNI", note, remedy)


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
            notes = ("optimizers take it that quantized values are ordered as their real values are",)
            yield Finding("bad-scale", severity, f"`{name}` has a negative scale", name_of(node), notes, repair)


def wrong_kernels(model: ir.Model, samples: Samples | None, runtime: Runtime) -> Iterator[Finding]:
    """Run the model in the runtime, region by region, beside the reference."""
    reference = Reference.of(copy_of(model), samples)
    if reference.error is not None:
        return
    record, remedy = (
        compare(reference, copy_of(model), runtime),
        "`requant optimize` writes it so that it comes out right",
    )
    wrong = [check for check in record.regions if not check.passed]
    for check in wrong:
        message = f"{runtime.name} departs from the reference at {check.op} `{check.node}`"
        yield Finding(
            "runtime-differs", "warning", message, check.node, (describe(check),), remedy if check.steps else ""
        )
    if not wrong and not record.outputs_db and record.cause:
        message = f"{runtime.name} cannot run the model with its optimizer on"
        yield Finding("runtime-differs", "error", message, notes=(record.cause.complaint,), help=remedy)
