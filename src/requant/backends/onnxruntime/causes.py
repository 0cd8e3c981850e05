"""Why ONNX Runtime left a node in float as the model stands, and what it does wrong to the others."""

import platform
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from requant.analysis.support import Cause
from requant.backends.kernel_graph import Kernel, layer_finding
from requant.backends.onnxruntime.optimized_graph import OptimizedGraph
from requant.backends.onnxruntime.profile import profile
from requant.graph.constants import stored_of, tensor_of
from requant.graph.lifted import PAIR, QUANTIZE, grid_after, grid_of
from requant.graph.nodes import is_float, name_of, op_of, readers, sole_reader
from requant.grid import INT32
from requant.kernels.layer import Layer
from requant.ops import affine_of, clamp_limits, rule_of
from requant.ops.qoperators import QLINEAR_FORMS
from requant.ops.weight_choice import host_overflow
from requant.record import Finding
from requant.remedy import Remedy
from requant.samples.samples import Samples
from requant.support import progress
from requant.targets import Target

_MOVE_CODES = frozenset(
    "DepthToSpace Expand Flatten Gather GatherElements MaxPool ReduceMax ReduceMin Reshape Slice Split Squeeze Tile "
    "Transpose Unsqueeze".split()
)
_WIDE = (onnx.TensorProto.INT16, onnx.TensorProto.UINT16)
_SHARED_INT8 = "is int8, which ONNX Runtime turns into uint8 only where it has one reader"


def layer_cause(layer: Layer, kernel: Kernel, found: Cause | None) -> Cause:
    """The deepest reason first: what the model lacks, then what the optimizer trips over."""
    coded = kernel.dequantizer(0) is not None and kernel.dequantizer(1) is not None
    if found is not None:
        # The optimizer moves some grids itself, and what it makes of outputs and biases is read from its graph.
        moved = found.code == "no-input-grid" and coded
        if not moved and found.code not in ("no-output-grid", "accumulator-overflow"):
            return found
    if any(source is not None and source.codes in _WIDE for source in map(kernel.dequantizer, (0, 1))):
        return Cause("no-kernel", "ONNX Runtime has no integer kernel for its 16-bit input")
    if layer.op == "Conv" and grid_after(layer.output) is None and (kernel.quantizer is None or "Fused" in kernel.op):
        return _output_cause(layer)
    if (note := _int8_note(layer, kernel)) is not None:
        return Cause("int8-activations", note, Remedy("quantize activations as uint8"))
    bias = stored_of(layer.bias_value)
    if layer.bias_value is not None and (bias is None or bias.grid.storage != INT32):
        fused = "ONNX Runtime makes a Gemm of it and its Add, and " if layer.op == "MatMul" else ""
        return Cause("float-bias", f"{fused}its bias is not int32", Remedy("quantize the bias as int32"))
    return Cause("missed-fusion", _obstacle(layer, kernel))


def _output_cause(layer: Layer) -> Cause:
    between, value = [], layer.output
    while (node := sole_reader(value)) is not None and (affine_of(node) or clamp_limits(node) is not None):
        between.append(node)
        value = node.outputs[0]
    if between and grid_after(value) is not None:
        remedy = Remedy("fold it into the layer, or leave it to the clipping of the Q/DQ pair")
        return Cause(
            "op-before-grid", f"{between[0].op_type} `{between[0].name}` comes before its output's Q/DQ pair", remedy
        )
    others = [node for node in readers(value) if op_of(node) not in (PAIR, QUANTIZE)]
    goes = f"goes to {others[0].op_type} `{others[0].name}` unquantized" if others else "is quantized in several ways"
    goes = "is a graph output, and is not quantized" if value.is_graph_output() else goes
    return Cause("no-output-grid", f"its output {goes}", Remedy("put a Q and a DQ after it"))


def _int8_note(layer: Layer, kernel: Kernel) -> str | None:
    sides = [("input", layer.input, kernel.dequantizer(0)), ("output", layer.output, kernel.quantizer)]
    for side, value, neighbour in [*sides, ("input", layer.weight, kernel.dequantizer(1))]:
        if neighbour is not None and not neighbour.constant and neighbour.codes == onnx.TensorProto.INT8:
            return f"its {side} `{name_of(value)}` {_SHARED_INT8}"
    return None


def _obstacle(layer: Layer, kernel: Kernel) -> str:
    for index, role in enumerate(("input", "weight")):
        if kernel.dequantizer(index) is None:
            source = kernel.sources[index] if index < len(kernel.sources) else None
            return f"after the runtime's own rewrites, its {role} comes from {source.op if source else 'floats'}"
    grids = layer.input_grid, grid_after(layer.output), grid_of(layer.weight)
    if grids[0] is not None and grids[1] is not None and grids[0].storage != grids[1].storage:
        return f"its input is {grids[0].storage} and its output {grids[1].storage}, and a kernel needs one type"
    if layer.bias_value is not None:
        return "its bias is not on the scale of its input times that of its weights"
    return f"it has its Q/DQ pairs, but the runtime runs it as {kernel.op}"


def op_cause(node: ir.Node, kernel: Kernel) -> Cause:
    """For a node of the lifted graph that is no layer."""
    rule, op = rule_of(node), node.op_type
    if op not in QLINEAR_FORMS and op not in _MOVE_CODES:
        return Cause("no-kernel", f"ONNX Runtime has no integer {op}")
    data = [(index, value) for index, value in rule.data_inputs(node) if is_float(value)]
    for index, value in data:
        if grid_of(value) is None and kernel.dequantizer(index) is None:
            return Cause("no-input-grid", f"its input `{name_of(value)}` is not quantized")
    if grid_after(node.outputs[0]) is None and kernel.quantizer is None:
        return Cause("no-output-grid", "its output is not quantized")
    grids = [grid for grid in (*(grid_of(value) for _, value in data), grid_after(node.outputs[0])) if grid]
    if any(grid.storage.bits != 8 or not grid.per_tensor for grid in grids):
        return Cause("no-kernel", f"there is no integer {op} for its quantization parameters")
    neighbours = [kernel.quantizer, *(kernel.dequantizer(index) for index, _ in data)]
    if any(neighbour is not None and neighbour.codes == onnx.TensorProto.INT8 for neighbour in neighbours):
        return Cause("int8-activations", f"a tensor beside it {_SHARED_INT8}")
    return Cause("missed-fusion", "its quantization parameters differ in a way that the runtime's fusion does not take")


def fusion_faults(layer: Layer, kernel: Kernel) -> Iterator[Finding]:
    """What ONNX Runtime's optimizer has done wrong to this layer."""
    integer, stored = kernel.arithmetic == "integer", layer.stored
    if tensor_of(layer.weight) is not None and (integer or kernel.dequantizer(1) is not None):
        note = "its weights are floats, and the runtime rounds them to int8 with one scale for all channels"
        remedy = "`requant optimize` keeps them in float, or with `--allow weights` rounds them per channel"
        yield layer_finding("silent-weight-rounding", "warning", layer, "loses precision in ONNX Runtime", note, remedy)
    if not integer or stored is None:
        return
    if kernel.op == "MatMulNBits":
        note = "its input is float, and MatMulNBits rounds it to 8 bits, which costs about 1%"
        remedy = "`requant optimize` keeps it in float; so does `session.qdq_matmulnbits_accuracy_level=1`"
        yield layer_finding("silent-input-rounding", "warning", layer, "loses precision in ONNX Runtime", note, remedy)
    elif not stored.grid.per_tensor and layer.slots is not None and layer.weight_scales is None:
        note = f"its weight scales lie on axis {stored.grid.axis}, and {kernel.op} applies them to output channels"
        remedy = "`requant optimize` keeps it in float; or quantize with one scale per output channel"
        yield layer_finding("scales-on-reduced-axis", "error", layer, "is computed wrongly", note, remedy)
    elif kernel.accumulates_bias and (error := _bias_error(layer)):
        note = f"{kernel.op} ignores the scale and zero point of its bias, which moves its output by up to {error:.3g}"
        remedy = "`requant optimize` puts the bias on the scale of the products"
        yield layer_finding("ignored-bias-grid", "error", layer, "is computed wrongly", note, remedy)


def _bias_error(layer: Layer) -> float:
    """How far the bias's codes, taken at face value, are from the bias. Zero if that would not show."""
    stored, units, bias = stored_of(layer.bias_value), layer.product_scales, layer.bias()
    if stored is None or stored.grid.storage != INT32 or units is None or bias is None:
        return 0.0
    codes = stored.codes()
    error = float(np.abs(codes.reshape(-1, codes.shape[-1] if codes.ndim else 1) * units - bias).max())
    grid = grid_after(layer.output)
    return error if error > (1e-3 * np.abs(bias).max() if grid is None else grid.step / 2) else 0.0


def _host_target() -> str:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "ort-arm64"
    return "ort-x86" if host_overflow() else "ort-x86-vnni"


class CpuGraph(OptimizedGraph):
    layer_cause, op_cause, faults = staticmethod(layer_cause), staticmethod(op_cause), staticmethod(fusion_faults)

    def __init__(self, model: ir.Model, target: Target) -> None:
        progress.step("reading ONNX Runtime's optimized graph")
        super().__init__(model)
        host = _host_target()
        elsewhere = not target.portable and target.name != host
        self.notes = [f"kernels and times are those of this machine, which is {host}"] if elsewhere else []

    def profile(self, samples: Samples | None) -> None:
        with self.own_names():
            profile(self, samples)
