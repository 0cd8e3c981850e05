"""Why a layer cannot run on a target's integer kernels."""

from __future__ import annotations

import numpy as np

from requant.analysis.accumulator import accumulator_load
from requant.graph.constants import is_constant
from requant.graph.nodes import PAIR, attribute, grid_after, grid_of, name_of, op_of, readers
from requant.grid import Grid
from requant.ops.layers import Layer
from requant.record import Finding
from requant.targets import Target

_CALIBRATE = "`--samples FILE --allow calibrate` measures one"
_REGRID = "`--allow regrid` replaces the grid with one that the target takes"
_REQUANTIZE = "quantize the weights symmetrically, with one scale per output channel"


def blocker(layer: Layer, target: Target) -> Finding | None:
    """The first thing that keeps the layer in float."""
    cause = _cause(layer, target)
    if cause is None:
        return None
    code, note, remedy = cause
    return Finding(code, "warning", f"{layer.op} `{layer.name}` stays in float", layer.name, (note,), remedy)


def takes_weight(layer: Layer, target: Target) -> bool:
    """Whether the weight is one that the target multiplies as integers, as it is or after exact recoding."""
    grid = grid_of(layer.weight)
    if grid is None or layer.stored is None:
        return grid is not None and grid.per_tensor and target.takes_activation(grid)
    factors_out = grid.per_tensor or layer.weight_scales is not None
    return factors_out and (grid.storage.bits <= 8 or grid.storage.name in target.weight_types)


def _cause(layer: Layer, target: Target) -> tuple[str, str, str] | None:
    ort = target.kernels == "onnxruntime"
    grid, weight_grid = grid_of(layer.input), grid_of(layer.weight)
    if "in_float" in layer.node.meta:
        return "no-kernel", layer.node.meta["in_float"], ""
    if weight_grid is None and is_constant(layer.weight):
        return "float-weights", "its weights are floats", "`--allow weights` rounds them"
    if grid is None or weight_grid is None:
        value = layer.input if grid is None else layer.weight
        source = value.producer()
        origin = "is a graph input" if source is None else f"comes from {source.op_type} `{source.name}`"
        return "no-input-grid", f"its input `{name_of(value)}` {origin}, and has no grid", _CALIBRATE
    if ort and layer.op == "ConvTranspose":
        return "no-kernel", "ONNX Runtime has no integer ConvTranspose", ""
    if layer.input_grid is None or not _has_kernel_for(grid, target):
        return "no-kernel", f"{target.name} has no integer kernel for its input ({grid})", ""
    if layer.stored is not None and not weight_grid.per_tensor and layer.weight_scales is None:
        return "scales-on-reduced-axis", f"its weight scales ({weight_grid}) do not factor out of the sum", _REQUANTIZE
    if not takes_weight(layer, target) or (layer.stored and weight_grid.storage.name not in target.weight_types):
        return "no-kernel", f"{target.name} has no integer kernel for its weights ({weight_grid})", ""
    if not weight_grid.per_tensor and not target.per_channel_weights:
        return "no-kernel", f"{target.name} takes one scale for a whole weight ({weight_grid})", _REGRID
    if layer.stored is not None and not _zero_points_fit(layer, weight_grid, target):
        return "weight-zero-points", f"{target.name} cannot take its weights' zero points", _REQUANTIZE
    if layer.bias_value is not None and (layer.bias() is None or layer.product_scales is None):
        return "float-bias", "its bias is not a constant that can join the accumulator", ""
    load = accumulator_load(layer, target.accumulator_bits, with_bias=not keeps_float_bias(layer, target))
    if load is not None and load.max() > 1:
        note = f"bias and products may reach {load.max():.3g} times what the accumulator holds"
        return "accumulator-overflow", note, "quantize its weights or its input with a larger scale"
    if "blocked" in layer.node.meta:
        cause: tuple[str, str, str] = layer.node.meta["blocked"]
        return cause
    return None if layer.op in ("Gemm", "MatMul") else _output_cause(layer, target)


def keeps_float_bias(layer: Layer, target: Target) -> bool:
    """ONNX Runtime's matrix kernel with a float output adds a float bias for free."""
    if target.bias == "float":
        return True
    if target.kernels != "onnxruntime" or layer.op not in ("Gemm", "MatMul"):
        return False
    bias = layer.bias()
    plain = bias is not None and bias.ndim == 1 and not attribute(layer.node, "transA")
    return layer.op == "MatMul" or (plain and grid_after(layer.output) is None)


def _has_kernel_for(grid: Grid, target: Target) -> bool:
    half = target.kernels == "onnxruntime" and grid.scale.dtype != np.float32
    return grid.per_tensor and grid.stable and not half and target.takes_activation(grid)


def _zero_points_fit(layer: Layer, grid: Grid, target: Target) -> bool:
    by_column = target.kernels == "onnxruntime" and layer.op != "Conv" and target.weight_zero_points == "shared"
    return by_column or target.takes_zero_points(grid)


def _output_cause(layer: Layer, target: Target) -> tuple[str, str, str] | None:
    grid = grid_after(layer.output)
    if target.complete == "none" or (grid is not None and _has_kernel_for(grid, target)):
        return None
    if grid is not None:
        return "no-kernel", f"{target.name} has no integer kernel for its output ({grid})", ""
    others = [node for node in readers(layer.output) if op_of(node) != PAIR]
    goes = f"goes to {others[0].op_type} `{others[0].name}`" if others else "is read through several grids"
    goes = "is a graph output" if layer.output.is_graph_output() else goes
    return "no-output-grid", f"its output {goes}, and no grid follows from the model", _CALIBRATE
