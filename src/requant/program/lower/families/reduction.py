"""Ops that run along axes: reductions, global pools and Softmax."""

from functools import partial

import numpy as np
import onnx_ir as ir

from requant.decoders.mask_ranges import is_masked
from requant.graph.nodes import attribute, name_of, op_of, operand
from requant.grid import INT8, Grid
from requant.ops.geometry import reduced_axes
from requant.program.capabilities import FINE_SOFTMAX
from requant.program.ir import FLOAT, Tensor
from requant.program.layout import Order, View, ordered
from requant.program.lower.translation import Translation, Translator
from requant.program.ops import KEEP_GRID, CumSum, Kind, OnAxis
from requant.program.sizes import Formula, product
from requant.record import Finding, Severity

_LEAK_PER_SLOT = 6e-5
"""The least weight that the 16-bit Softmax kernel gives a slot, as a share of the best slot's."""
_HARMLESS_LEAK = 0.03
"""About 30 dB, which verification counts as no loss."""


def _axes(t: Translation, node: ir.Node) -> list[int]:
    t.literal(node, 1)
    axes = reduced_axes(node, t.view(operand(node)).rank)
    if axes is None:
        raise t.unsupported("its axes are not known")
    return axes


def _left(order: Order, axes: list[int], keep: bool) -> Order:
    """The order of the result's axes."""
    return order if keep else tuple(axis - sum(gone < axis for gone in axes) for axis in order if axis not in axes)


def _reduce(kind: Kind, t: Translation, node: ir.Node) -> None:
    grid = t.plan(kind, operand(node)) if kind in (Kind.MEAN, Kind.SUM) else None
    view = t.shared(kind, operand(node))[0] if kind in KEEP_GRID else t.operand(operand(node), grid)
    axes, keep = _axes(t, node), bool(attribute(node, "keepdims", 1))
    if not axes:
        return t.give(node, view.tensor, view)
    order = view.order
    x, places = t.place(view, order), [order.index(axis) for axis in axes]
    if kind == Kind.SUM and grid is not None and grid.storage.bits == 8 and not t.capabilities.sums_saturate:
        y = _saturating_sum(t, x, places, grid, keep)
    else:
        y = t.reduce(kind, x, places, grid, keep)
    t.give(node, y, _left(order, axes, keep))


def _saturating_sum(t: Translation, x: Tensor, axes: list[int], grid: Grid, keep: bool) -> Tensor:
    """Where the kernel could wrap round: a MEAN that writes the same codes, times the count."""
    assert x.grid is not None
    count = product(ordered(x.shape, axes))
    if isinstance(count, Formula):
        return t.reduce(Kind.SUM, t.on_grid(x, None), axes, keep=keep)
    if grid.bounds[0] <= count * x.grid.bounds[0] and count * x.grid.bounds[1] <= grid.bounds[1]:
        return t.reduce(Kind.SUM, x, axes, grid, keep)
    mean = t.reduce(Kind.MEAN, x, axes, grid.times(1 / count), keep)
    return t.binary(Kind.MUL, mean, t.typed(t.constant(np.full([1] * len(mean.shape), count, FLOAT)), grid), grid)


def _norm(t: Translation, node: ir.Node) -> None:
    view, op = t.operand(operand(node), None), op_of(node)
    axes, keep, x = _axes(t, node), bool(attribute(node, "keepdims", 1)), t.place(view, view.order)
    y = t.unary(Kind.ABS, x) if op == "ReduceL1" else t.binary(Kind.MUL, x, x)
    y = t.reduce(Kind.SUM, y, [view.order.index(axis) for axis in axes], keep=keep) if axes else y
    t.give(node, t.unary(Kind.SQRT, y) if op == "ReduceL2" else y, _left(view.order, axes, keep))


def _arg(kind: Kind, t: Translation, node: ir.Node) -> None:
    view = t.view(operand(node))
    axis, grid, order = attribute(node, "axis", 0) % view.rank, view.tensor.grid, view.order
    x, order = innermost(t, view, axis) if t.capabilities.for_npu else (t.place(view, order), order)
    x = x if grid is None or t.capabilities.has_kernel(kind, grid.storage) else t.on_grid(x, None)
    at, dtype = order.index(axis), t.plain_type(np.dtype(np.int64))
    shape = x.shape[:at] + x.shape[at + 1 :]
    if backwards := attribute(node, "select_last_index"):  # the kernel gives the first index of equal values
        x = t.gather(x, t.binary(Kind.SUB, last := t.binary(Kind.ADD, t.size(x, at), -1), t.positions(x, at)), at)
    y = t.add(OnAxis(kind, at), [x], shape, dtype)
    y = t.binary(Kind.SUB, t.cast(last, dtype), y) if backwards else y
    t.give(node, y, _left(order, [axis], keep=False))
    t.regroup(node, t.view(node.outputs[0]))


def _cumsum(t: Translation, node: ir.Node) -> None:
    view = t.operand(operand(node), None)
    x, axis = t.place(view, view.order), view.order.index(np.asarray(t.literal(node, 1)).item() % view.rank)
    op = CumSum(axis, bool(attribute(node, "exclusive")), bool(attribute(node, "reverse")))
    t.give(node, t.unary(op, x), view.order)


def innermost(t: Translation, view: View, axis: int) -> tuple[Tensor, Order]:
    order = (*(other for other in view.order if other != axis % view.rank), axis % view.rank)
    return t.place(view, order), order


def _softmax(kind: Kind, t: Translation, node: ir.Node) -> None:
    grid, view, wanted = t.plan(kind, operand(node)), t.view(operand(node)), t.wanted
    if grid is not None and grid.storage.bits == 16 and t.capabilities.leaky_softmax and is_masked(operand(node)):
        grid = _without_leak(t, node, grid)
    on_bytes = kind == Kind.SOFTMAX and view.tensor.grid is not None and view.tensor.grid.storage == INT8
    if (
        on_bytes
        and t.capabilities.fine_softmax
        and wanted
        and wanted.storage == INT8
        and FINE_SOFTMAX.step * 2 <= wanted.step < 2**-8
    ):
        grid = FINE_SOFTMAX
    else:
        view = t.operand(operand(node), grid)
    x, order = innermost(t, view, attribute(node, "axis", -1))
    t.give(node, t.unary(kind, x, grid), order)


def _without_leak(t: Translation, node: ir.Node, grid: Grid) -> Grid | None:
    """The 16-bit kernel gives masked slots some weight, so a masked Softmax runs in float where there are floats."""
    if not t.capabilities.integer_only:
        return None
    leak = int(t.shape_of(operand(node))[attribute(node, "axis", -1)]) * _LEAK_PER_SLOT
    if leak > _HARMLESS_LEAK:
        message = (
            f"the 16-bit Softmax of {t.job.target.name} can give masked slots {leak:.0%} of the best slot's weight"
        )
        remedy = f"keep rows of scores under {_HARMLESS_LEAK / _LEAK_PER_SLOT:.0f}, or accept that with `--allow loss`"
        severity: Severity = "warning" if t.job.editor.options.accepts_loss else "error"
        t.job.editor.find(Finding("target-limit", severity, message, name_of(node), help=remedy))
    return grid


_REDUCTIONS = {
    "GlobalAveragePool": Kind.MEAN,
    "GlobalMaxPool": Kind.REDUCE_MAX,
    "ReduceMean": Kind.MEAN,
    "ReduceSum": Kind.SUM,
    "ReduceProd": Kind.REDUCE_PROD,
    "ReduceMax": Kind.REDUCE_MAX,
    "ReduceMin": Kind.REDUCE_MIN,
}

TABLE: dict[str, Translator] = {
    **{op: partial(_reduce, kind) for op, kind in _REDUCTIONS.items()},
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _norm),
    "ArgMax": partial(_arg, Kind.ARG_MAX),
    "ArgMin": partial(_arg, Kind.ARG_MIN),
    "CumSum": _cumsum,
    "Softmax": partial(_softmax, Kind.SOFTMAX),
    "LogSoftmax": partial(_softmax, Kind.LOG_SOFTMAX),
}
