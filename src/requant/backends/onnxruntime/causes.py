"""Why ONNX Runtime left a node in float, as the model stands."""

from __future__ import annotations

from typing import NamedTuple

import onnx
import onnx_ir as ir

from requant.analysis.blockers import blocker
from requant.backends.onnxruntime.optimized_graph import Kernel
from requant.graph.constants import stored_of
from requant.graph.nodes import PAIR, QUANTIZE, grid_after, grid_of, is_float, name_of, op_of, readers, sole_reader
from requant.grid import INT32
from requant.ops import affine_of, clamp_limits, rule_of
from requant.ops.layers import Layer
from requant.targets import Target

_HAVE_KERNELS = frozenset("Add Mul Concat Where AveragePool GlobalAveragePool LeakyRelu Sigmoid Softmax".split())
_MOVE_CODES = frozenset(
    "DepthToSpace Expand Flatten Gather GatherElements MaxPool ReduceMax ReduceMin Reshape Slice Split Squeeze Tile "
    "Transpose Unsqueeze".split()
)
_WIDE = (onnx.TensorProto.INT16, onnx.TensorProto.UINT16)
_SHARED_INT8 = "is int8, which ONNX Runtime turns into uint8 only where it has one reader"


class Cause(NamedTuple):
    code: str
    note: str
    help: str = ""


def layer_cause(layer: Layer, kernel: Kernel, target: Target) -> Cause:
    """The deepest reason first: what the model lacks, then what the optimizer trips over."""
    found = blocker(layer, target)
    coded = kernel.dequantizer(0) is not None and kernel.dequantizer(1) is not None
    if found is not None:
        # The optimizer moves some grids itself, and what it makes of outputs and biases is read from its graph.
        moved = found.code == "no-input-grid" and coded
        if not moved and found.code not in ("no-output-grid", "accumulator-overflow"):
            return Cause(found.code, " ".join(found.notes), found.help)
    if any(source is not None and source.codes in _WIDE for source in map(kernel.dequantizer, (0, 1))):
        return Cause("no-kernel", "ONNX Runtime has no integer kernel for its 16-bit input")
    if layer.op == "Conv" and grid_after(layer.output) is None and (kernel.quantizer is None or "Fused" in kernel.op):
        return _output_cause(layer)
    if (note := _int8_note(layer, kernel)) is not None:
        return Cause("int8-activations", note, "quantize activations as uint8")
    bias = stored_of(layer.bias_value)
    if layer.bias_value is not None and (bias is None or bias.grid.storage != INT32):
        fused = "ONNX Runtime makes a Gemm of it and its Add, and " if layer.op == "MatMul" else ""
        return Cause("float-bias", f"{fused}its bias is not int32", "quantize the bias as int32")
    return Cause("missed-fusion", _obstacle(layer, kernel))


def _output_cause(layer: Layer) -> Cause:
    between, value = [], layer.output
    while (node := sole_reader(value)) is not None and (affine_of(node) or clamp_limits(node) is not None):
        between.append(node)
        value = node.outputs[0]
    if between and grid_after(value) is not None:
        remedy = "fold it into the layer, or leave it to the grid's own clipping"
        return Cause("op-before-grid", f"{between[0].op_type} `{between[0].name}` comes before its output grid", remedy)
    others = [node for node in readers(value) if op_of(node) not in (PAIR, QUANTIZE)]
    goes = f"goes to {others[0].op_type} `{others[0].name}` without a grid" if others else "has several grids"
    goes = "is a graph output, and has no grid" if value.is_graph_output() else goes
    return Cause("no-output-grid", f"its output {goes}", "put a Q and a DQ after it")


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
    return f"it has its grids, but the runtime runs it as {kernel.op}"


def op_cause(node: ir.Node, kernel: Kernel | None) -> Cause:
    """For a node of the lifted graph that is no layer. Without a kernel, only its grids are considered."""
    rule, op = rule_of(node), node.op_type
    if kernel is not None and op not in _HAVE_KERNELS and op not in _MOVE_CODES:
        return Cause("no-kernel", f"ONNX Runtime has no integer {op}")
    data = [(index, value) for index, value in rule.data_inputs(node) if is_float(value)]
    for index, value in data:
        if grid_of(value) is None and (kernel is None or kernel.dequantizer(index) is None):
            return Cause("no-input-grid", f"its input `{name_of(value)}` has no grid")
    if grid_after(node.outputs[0]) is None and (kernel is None or kernel.quantizer is None):
        return Cause("no-output-grid", "its output has no grid")
    grids = [grid for grid in (*(grid_of(value) for _, value in data), grid_after(node.outputs[0])) if grid]
    if kernel is None or any(grid.storage.bits != 8 or not grid.per_tensor for grid in grids):
        return Cause("no-kernel", f"there is no integer {op} for its grids")
    neighbours = [kernel.quantizer, *(kernel.dequantizer(index) for index, _ in data)]
    if any(neighbour is not None and neighbour.codes == onnx.TensorProto.INT8 for neighbour in neighbours):
        return Cause("int8-activations", f"a tensor beside it {_SHARED_INT8}")
    return Cause("missed-fusion", "its grids differ in a way that the runtime's fusion does not take")
