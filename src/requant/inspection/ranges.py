"""Measure the values that reach each grid, and each layer's output."""

import numpy as np
import onnx_ir as ir

from requant.execution.ort import load_reference
from requant.execution.segments import can_cross
from requant.execution.stepper import Stepper
from requant.graph.lifted import PAIR, QUANTIZE, node_grid
from requant.graph.nodes import is_float, name_of, op_of, operand
from requant.grid import Array, Grid
from requant.kernels.layer import layers_of
from requant.record import TensorRange
from requant.samples.samples import Samples
from requant.support.errors import RunError
from requant.verification.reference import Reference


def measure_ranges(model: ir.Model, lifted: ir.Model, samples: Samples | None) -> list[TensorRange]:
    """In running order. `model` is run, and `lifted` says which tensors matter."""
    grids: dict[str, Grid | None] = {name_of(layer.output): None for layer in layers_of(lifted)}
    grids |= {name_of(operand(node)): node_grid(node) for node in lifted.graph if op_of(node) in (PAIR, QUANTIZE)}
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    names = [name_of(value) for value in values if value.name in grids and is_float(value) and can_cross(value)]
    reference = Reference.of(model, samples, vary=False)
    if not reference.harness.input_loads and reference.harness.stand_ins:  # what follows them would be made up
        node = reference.harness.stand_ins[0].node
        raise RunError(f"ONNX Runtime cannot run {node.op_type} `{node.name}`.")
    tensors = Stepper(reference.model, load_reference, reference.require().feeds, names)
    return [_range(name, tensors.take(name), grids[name]) for name in names]


def _range(name: str, arrays: list[Array], grid: Grid | None) -> TensorRange:
    values = np.concatenate([array.ravel() for array in arrays]).astype(np.float32, copy=False)
    values = values[~np.isnan(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if grid is None:
        return TensorRange(name, low, high)
    bottom, top = grid.bounds
    with np.errstate(over="ignore"):
        outside = np.count_nonzero(values > top + grid.step / 2)
        outside += np.count_nonzero(values < bottom - grid.step / 2) if bottom else 0
    return TensorRange(name, low, high, str(grid), bottom, top, float(outside / max(values.size, 1)))
