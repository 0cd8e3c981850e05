"""Functions of one element: on codes by a kernel, else on codes by a table, else in float."""

import math

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.model import FLOAT, INDEX
from requant.backends.tflite.ops.formulas import FORMULAS
from requant.backends.tflite.ops.gates import without_table
from requant.backends.tflite.translation import Translation, Translator
from requant.execution.tabulate import tabulate
from requant.graph.constants import is_constant, values_of
from requant.graph.nodes import CONTRIB, attribute, is_float, op_of, operand
from requant.kernels.table import Table
from requant.ops import clamp_limits


def look_up(t: Translation, node: ir.Node) -> bool:
    """Write a node whose other inputs are single numbers as a table of its result for each code, if it has grids."""
    moving = [value for value in node.inputs if value is not None and not is_constant(value)]
    arrays = [values_of(value) for value in node.inputs]
    if (
        len(set(moving)) != 1
        or not is_float(node.outputs[0])
        or t.wanted is None
        or any(array is not None and array.size != 1 for array in arrays)
    ):
        return False
    view = t.view(moving[0])
    x, grid = view.tensor, view.tensor.grid
    if grid is None or moving[0].dtype is None or view.rank != len(t.shape_of(node.outputs[0])):
        return False
    real = grid.dequantize(np.arange(grid.qmin, grid.qmax + 1)).astype(moving[0].dtype.numpy())
    if (results := tabulate(t.job.model, Table(moving[0], [node]), real)) is None:
        return False
    table = t.constant(t.wanted.quantize(results), t.wanted, "table")
    places = t.cast(x, INDEX)
    t.give(node, t.gather(table, t.binary("ADD", places, [-grid.qmin]) if grid.qmin else places, 0), view)
    return True


def _kernel(node: ir.Node) -> tuple[str, dict[str, object]] | None:
    op = op_of(node)
    if op == "LeakyRelu":
        return "LEAKY_RELU", {"alpha": attribute(node, "alpha", 0.01)}
    if node.op_type == "Gelu":
        return "GELU", {"approximate": attribute(node, "approximate") == "tanh"}
    if op == "Elu":
        return ("ELU", {}) if attribute(node, "alpha", 1.0) == 1 else None
    return (_KINDS[op], {}) if op in _KINDS else None


def _function(t: Translation, node: ir.Node) -> None:
    kind, options = _kernel(node) or ("", {})
    grid = t.plan(kind, operand(node)) if kind else None
    if grid is None and ((t.dialect.integer_only and without_table(t, node)) or look_up(t, node)):
        return
    view = t.operand(operand(node), grid)
    y = t.unary(kind, view.tensor, grid, **options) if kind else FORMULAS[op_of(node)](t, node, view.tensor)
    t.give(node, y, view)


def _clamp(t: Translation, node: ir.Node) -> None:
    limits = clamp_limits(node)
    if limits is not None:
        grid = t.view(operand(node)).tensor.grid
        low, high = (-math.inf, math.inf) if grid is None else grid.bounds
        binding = [limit for limit, binds in zip(limits, (limits.low > low, limits.high < high), strict=True) if binds]
        (view,) = t.shared("MAXIMUM", operand(node), literals=binding)
        return t.give(node, t.clamp(view.tensor, *limits), view)
    view = t.operand(operand(node), None)
    y = view.tensor
    for kind, limit in zip(("MAXIMUM", "MINIMUM"), node.inputs[1:], strict=False):
        y = y if limit is None else t.binary(kind, y, t.operand(limit, None).tensor)
    t.give(node, y, view)


def _cast(t: Translation, node: ir.Node) -> None:
    source, dtype = operand(node), node.outputs[0].dtype
    if dtype is None or dtype == ir.DataType.STRING or dtype.itemsize < 1 or "FLOAT8" in dtype.name:
        raise t.unsupported(f"it casts to {dtype}")
    view = t.view(source)
    x = view.tensor
    if source.dtype is not None and source.dtype.is_floating_point():
        x = x if dtype.is_floating_point() else t.on_grid(x, None)
        t.give(node, x if dtype.is_floating_point() else t.cast(x, dtype.numpy()), view)
    else:
        t.give(node, t.cast(x, FLOAT if dtype.is_floating_point() else dtype.numpy()), view)


_KINDS = {
    "Sigmoid": "LOGISTIC",
    "HardSwish": "HARD_SWISH",
    "Not": "LOGICAL_NOT",
    **{op: op.upper() for op in "Abs Ceil Cos Exp Floor Log Round Sign Sin Sqrt Tanh".split()},
}

TABLE: dict[str, Translator] = {
    **dict.fromkeys([*_KINDS, *FORMULAS, "LeakyRelu", "Gelu", f"{CONTRIB}.Gelu"], _function),
    "Relu": _clamp,
    "Clip": _clamp,
    "Cast": _cast,
    "CastLike": _cast,
}
