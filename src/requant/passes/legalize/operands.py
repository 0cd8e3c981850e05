"""Store the constants that are not a layer's weight or bias as the target wants its activations."""

import math

import numpy as np
import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.graph.constants import Stored, is_constant, stored_of, values_of
from requant.graph.lifted import grid_of
from requant.graph.nodes import LIFTED, is_float, name_of, nodes_of, op_of, operand
from requant.grid import INT32, UINT8, Array, Grid, Interval, grid_for_range
from requant.kernels.layer import LAYER_OPS, layers_of
from requant.ops import Kind, rule_of
from requant.passes.job import Job
from requant.passes.legalize.activations import shifted
from requant.passes.legalize.edges import activation_grids, is_narrow_factor, reader_grids, widened, widest
from requant.targets import Target
from requant.targets.target import middle_code


def _constant_operands(model: ir.Model, *ops: str) -> list[tuple[ir.Node, int]]:
    biases = {layer.bias_slot for layer in layers_of(model)}
    return [
        (node, index)
        for node in nodes_of(model, *ops)
        if node.domain != LIFTED
        for index, value in enumerate(node.inputs)
        if is_float(value) and is_constant(value) and (node, index) not in biases
        if not (op_of(node) in LAYER_OPS and index == 1)
    ]


def encode_operands(job: Job) -> None:
    """Shift integer constants to a type that the target has. One that fits none becomes floats, if those will do."""
    target = job.target
    for node, index in _constant_operands(job.model):
        value = operand(node, index)
        if (stored := stored_of(value)) is None or (target.integer_only and stored.grid.storage == INT32):
            continue
        if target.keeps_4_bit_weights and op_of(node) == "Gather" and stored.grid.storage.bits <= 4:
            continue
        storage = target.activation_storage(stored.grid.storage)
        # Scales on an axis are no obstacle: a table's rows are dequantized as they are read.
        if storage is not None and target.takes_activation(stored.grid.but(scale=1.0, zero_point=_worst_zero(stored))):
            if storage != stored.grid.storage:
                edit = job.editor.exact("weight-type", node, f"{stored.grid.storage} to {storage}")
                recoded = stored.recoded(shifted(stored.grid, storage, target).full)
                edit.set_constant(node, index, recoded)
        elif not target.integer_only and op_of(node) not in target.constant_grid_ops:
            edit = job.editor.exact("dequantize-ahead", node, f"`{name_of(value)}`")
            edit.set_constant(node, index, stored.as_floats())


def _worst_zero(stored: Stored) -> int:
    zero_points = stored.grid.zero_point.ravel()
    return int(zero_points[np.abs(zero_points - middle_code(stored.grid.storage)).argmax()])


def grid_operands(job: Job) -> None:
    target = job.target
    for node, index in _constant_operands(job.model, *target.constant_grid_ops) if target.constant_grid_ops else ():
        grid_operand(job, node, index)


def grid_operand(job: Job, node: ir.Node, index: int) -> None:
    target = job.target
    value, own = operand(node, index), grid_of(node.inputs[index])
    around = [*activation_grids(node), *reader_grids(node.outputs[0])]
    floats = [v for _, v in rule_of(node).data_inputs(node) if is_float(v) and not is_constant(v) and not grid_of(v)]
    if not around or floats or not target.takes_activation(like := widest(around)):
        return
    if is_narrow_factor(node, index, target):
        like = like.but(storage=UINT8, zero_point=0)
    usable = own is not None and own.per_tensor and target.takes_activation(own)
    if own is not None and _is_norm_bias(node, index) and own.storage == INT32:
        return
    if (
        own is not None
        and usable
        and not _is_norm_bias(node, index)
        and max(own.storage.bits, 8) == max(like.storage.bits, 8)
    ):
        return
    values = _clipped(node, index, np.asarray(values_of(value)))
    if not values.size or not np.isfinite(values).all():
        return
    grid = _grid_for(values, own, like, target)
    if _is_norm_bias(node, index):
        grid = _bias_grid(node, values)
    moved = float(np.abs(grid.round(values).astype(np.float64) - values).max())
    error = moved and moved * _gain(node, index)
    slack = downstream_tolerance(node.outputs[0]).slack / 2 if is_float(node.outputs[0]) else 0.0
    allow = "weights" if own is None else "regrid"
    if (grid.stable or grid.storage == INT32) and (
        edit := job.editor.cheapest("grid-constant", node, grid, error=error, slack=slack, allow=allow)
    ):
        stored = Stored.rounding(ir.Tensor(values), grid)
        edit.set_constant(node, index, stored)


def _is_norm_bias(node: ir.Node, index: int) -> bool:
    return index == 2 and rule_of(node).kind == Kind.NORMALIZE


def _bias_grid(node: ir.Node, values: Array) -> Grid:
    """Like a layer's: int32, in the product of the other two scales unless that overflows."""
    unit = math.prod(grid.step for value in node.inputs[:2] if (grid := grid_of(value)))
    return Grid.of(INT32, np.asarray(max(unit, float(np.abs(values).max()) / 2**30), values.dtype))


def _clipped(node: ir.Node, index: int, values: Array) -> Array:
    """An addend without the part that only saturates the sum, as a mask's minus infinity does."""
    other = grid_of(node.inputs[1 - index]) if op_of(node) == "Add" else None
    window = downstream_tolerance(node.outputs[0]).window if other is not None else Interval()
    if other is None or not window.finite:
        return values
    low, high = window.low - other.bounds[1], window.high - other.bounds[0]
    return np.asarray(np.clip(values, min(low, 0.0), max(high, 0.0))).astype(values.dtype)


def _grid_for(values: Array, own: Grid | None, like: Grid, target: Target) -> Grid:
    """A grid that holds the values exactly, if one is easily found. The scale has no floor, since an epsilon must
    survive."""
    storage = target.activation_storage(like.storage) or like.storage
    symmetric, span = target.symmetric(storage), Interval(float(values.min()), float(values.max()))
    fitted = grid_for_range(span, storage, symmetric=symmetric, real=values.dtype)
    exact = [Grid.of(storage, np.asarray(span.magnitude / 2 ** (storage.bits - 2), values.dtype), middle_code(storage))]
    if span.magnitude:  # whole numbers, and other multiples of a power of two
        exact.append(fitted.but(scale=2.0 ** math.ceil(math.log2(fitted.step))))
    if own is not None and own.per_tensor and own.storage.bits < storage.bits:
        exact.append(widened(own, storage, target))
    return next((grid for grid in exact if grid.stable and grid.holds(values)), fitted)


def _gain(node: ir.Node, index: int) -> float:
    """The most that the output moves when this input moves by 1."""
    if op_of(node) in ("Mul", "PRelu"):
        other = grid_of(node.inputs[1 - index])
        return math.inf if other is None else Interval(*other.bounds).magnitude
    return rule_of(node).gain or math.inf
