"""Pairs become the grids of tensors. One that no tensor can carry is computed in float."""

import numpy as np
import onnx_ir as ir

from requant.graph.lifted import BARRIER, DEQUANTIZE, PAIR, QUANTIZE, node_grid
from requant.graph.nodes import operand
from requant.grid import INT8, INT16, UINT8, Array, Grid
from requant.program.ir import FLOAT, Tensor
from requant.program.layout import View
from requant.program.lower.ports import output_order
from requant.program.lower.translation import Translation, recoded
from requant.program.ops import Kind


def _pair(t: Translation, node: ir.Node) -> None:
    view, grid = t.view(operand(node)), node_grid(node)
    if (carrier := t.carrier(grid)) is not None:
        return t.give(node, _codes(t, view.tensor, carrier), view)
    steps = _steps(t, view, grid)
    t.give(node, t.binary(Kind.MUL, steps, _spread(t, grid, grid.scale, view)), view if grid.per_tensor else None)


def _quantize(t: Translation, node: ir.Node) -> None:
    view, grid = t.view(operand(node)), node_grid(node)
    if (held := _as_stated(grid)) is not None:
        if t.capabilities.integer_only and grid.storage == UINT8 and node.outputs[0].is_graph_output():
            order = output_order(t, node.outputs[0])  # nothing moves uint8 there
            view = View.of(t.place(view, order), order)
        return t.give(node, _codes(t, view.tensor, held), view)
    codes = t.binary(Kind.ADD, _steps(t, view, grid), _spread(t, grid, grid.zero_point, view))
    dtype = grid.storage.dtype if grid.storage.bits >= 8 else INT8.dtype
    t.give(node, t.cast(codes, dtype), view if grid.per_tensor else None)


def _dequantize(t: Translation, node: ir.Node) -> None:
    view, grid = t.view(operand(node)), node_grid(node).full
    x, held = view.tensor, _as_stated(grid)
    if x.grid is None and x in t.program.inputs and x not in t.program.readers():
        x.grid = held
    if held is not None and x.grid == held:
        return t.give(node, x, view)
    steps = t.cast(x if grid.per_tensor else t.place(view), FLOAT)
    steps = t.binary(Kind.SUB, steps, _spread(t, grid, grid.zero_point, view)) if grid.zero_point.any() else steps
    t.give(node, t.binary(Kind.MUL, steps, _spread(t, grid, grid.scale, view)), view if grid.per_tensor else None)


def _as_stated(grid: Grid) -> Grid | None:
    """The grid, if a tensor can carry it without a change of codes."""
    held = recoded(grid, grid.storage) if grid.storage in (INT8, UINT8, INT16) else None
    return held if held is not None and held.zero_point == grid.zero_point else None


def _codes(t: Translation, x: Tensor, grid: Grid) -> Tensor:
    codes = t.on_grid(x, grid.full)
    return t.clamp(codes, *grid.bounds) if grid.narrowed else codes


def _steps(t: Translation, view: View, grid: Grid) -> Tensor:
    """Codes less their zero points, as floats."""
    x = t.on_grid(view.tensor if grid.per_tensor else t.place(view), None)
    steps = t.unary(Kind.ROUND, t.binary(Kind.DIV, x, _spread(t, grid, grid.scale, view)))
    low, high = (_spread(t, grid, code - grid.zero_point.astype(np.int64), view) for code in (grid.qmin, grid.qmax))
    return t.binary(Kind.MINIMUM, t.binary(Kind.MAXIMUM, steps, low), high)


def _spread(t: Translation, grid: Grid, entries: Array, view: View) -> Array:
    return grid.spread(np.asarray(entries, FLOAT), t.fixed(view.shape) if grid.block_size else [1] * view.rank)


def _barrier(t: Translation, node: ir.Node) -> None:
    view = t.operand(operand(node), None)
    t.give(node, view.tensor, view)


TABLE = {BARRIER: _barrier, PAIR: _pair, QUANTIZE: _quantize, DEQUANTIZE: _dequantize}
