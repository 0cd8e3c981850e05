"""Functions of one element: on codes by a kernel, else on codes by a table, else in float."""

import math

import numpy as np
import onnx_ir as ir

from requant.execution.tabulate import tabulate
from requant.graph.constants import is_constant, values_of
from requant.graph.nodes import CONTRIB, attribute, is_float, op_of, operand
from requant.kernels.table import Table
from requant.ops import clamp_limits
from requant.program.ir import FLOAT, INDEX
from requant.program.lower.families.formulas import FORMULAS
from requant.program.lower.families.gates import without_table
from requant.program.lower.translation import Translation, Translator
from requant.program.ops import Gelu, Kind, LeakyRelu, Op, kind_of


def look_up(t: Translation, node: ir.Node) -> bool:
    """Write a node whose other inputs are single numbers as a table, if it has grids."""
    moving = {value for value in node.inputs if value is not None and not is_constant(value)}
    numbers = all(array is None or array.size == 1 for array in map(values_of, node.inputs))
    return len(moving) == 1 and numbers and is_float(node.outputs[0]) and _write_table(t, Table(moving.pop(), [node]))


def look_up_chain(t: Translation, table: Table) -> bool:
    """Write a chain as one table, where its last node would otherwise read floats. The others then go unread."""
    last = table.nodes[-1]
    reads_floats = any(t.view(value).tensor.grid is None for value in last.inputs if value and not is_constant(value))
    if len(table.nodes) < 2 or not reads_floats:
        return False
    return t.view(table.source).tensor.dtype.name not in t.capabilities.weak_tables and _write_table(t, table)


def _write_table(t: Translation, table: Table) -> bool:
    """Write a lookup table that holds the result for each code of its source. False if there can be none."""
    view, dtype = t.view(table.source), table.source.dtype
    x, grid = view.tensor, view.tensor.grid
    if t.wanted is None or grid is None or dtype is None or view.rank != len(t.shape_of(table.output)):
        return False
    if grid.storage.bits > t.capabilities.table_bits:
        return False
    real = grid.dequantize(np.arange(grid.qmin, grid.qmax + 1)).astype(dtype.numpy())
    if (results := tabulate(t.job.model, table, real)) is None:
        return False
    entries, places = t.constant(t.wanted.quantize(results), t.wanted, "table"), t.cast(x, INDEX)
    places = t.binary(Kind.ADD, places, [-grid.qmin]) if grid.qmin else places
    t.give(table.nodes[-1], t.gather(entries, places, 0), view)
    return True


def _own_op(node: ir.Node) -> Op | None:
    if op_of(node) == "LeakyRelu":
        return LeakyRelu(attribute(node, "alpha", 0.01))
    if node.op_type == "Gelu":
        return Gelu(attribute(node, "approximate") == "tanh")
    if op_of(node) == "Elu":
        return Kind.ELU if attribute(node, "alpha", 1.0) == 1 else None
    return _KINDS.get(op_of(node))


def _function(t: Translation, node: ir.Node) -> None:
    op = _own_op(node)
    grid = t.plan(kind_of(op), operand(node)) if op else None
    if grid is None and ((t.capabilities.integer_only and without_table(t, node)) or look_up(t, node)):
        return
    view = t.operand(operand(node), grid)
    t.give(node, t.unary(op, view.tensor, grid) if op else FORMULAS[op_of(node)](t, node, view.tensor), view)


def _clamp(t: Translation, node: ir.Node) -> None:
    limits = clamp_limits(node)
    if limits is not None:
        grid = t.view(operand(node)).tensor.grid
        low, high = (-math.inf, math.inf) if grid is None else grid.bounds
        binding = [limit for limit, binds in zip(limits, (limits.low > low, limits.high < high), strict=True) if binds]
        (view,) = t.shared(Kind.MAXIMUM, operand(node), literals=binding)
        return t.give(node, t.clamp(view.tensor, *limits), view)
    view = t.operand(operand(node), None)
    y = view.tensor
    for kind, limit in zip((Kind.MAXIMUM, Kind.MINIMUM), node.inputs[1:], strict=False):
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
    "Sigmoid": Kind.SIGMOID,
    "HardSwish": Kind.HARD_SWISH,
    "Not": Kind.NOT,
    **{op: Kind[op.upper()] for op in "Abs Ceil Cos Exp Floor Log Round Sign Sin Sqrt Tanh".split()},
}

TABLE: dict[str, Translator] = {
    **dict.fromkeys([*_KINDS, *FORMULAS, "LeakyRelu", "Gelu", f"{CONTRIB}.Gelu"], _function),
    "Relu": _clamp,
    "Clip": _clamp,
    "Cast": _cast,
    "CastLike": _cast,
}
