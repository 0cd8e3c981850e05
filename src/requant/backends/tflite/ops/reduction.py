"""Ops that run along axes: reductions, global pools and Softmax."""

from functools import partial

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.layout import Order, View
from requant.backends.tflite.model import Tensor
from requant.backends.tflite.serialize import type_code
from requant.backends.tflite.translation import Translation, Translator
from requant.graph.nodes import attribute, op_of, operand
from requant.ops.geometry import reduced_axes


def _axes(t: Translation, node: ir.Node) -> list[int]:
    t.literal(node, 1)
    axes = reduced_axes(node, t.view(operand(node)).rank)
    if axes is None:
        raise t.unsupported("its axes are not known")
    return axes


def _left(order: Order, axes: list[int], keep: bool) -> Order:
    """The order of the result's axes."""
    return order if keep else tuple(axis - sum(gone < axis for gone in axes) for axis in order if axis not in axes)


def _reduce(kind: str, t: Translation, node: ir.Node) -> None:
    grid = t.plan(kind, operand(node)) if kind in ("MEAN", "SUM") else None
    view = t.shared(kind, operand(node))[0] if kind.startswith("REDUCE_M") else t.operand(operand(node), grid)
    axes, keep = _axes(t, node), bool(attribute(node, "keepdims", 1))
    if not axes:
        return t.give(node, view.tensor, view)
    order = view.order
    y = t.reduce(kind, t.place(view, order), [order.index(axis) for axis in axes], grid, keep)
    t.give(node, y, _left(order, axes, keep))


def _norm(t: Translation, node: ir.Node) -> None:
    view, op = t.operand(operand(node), None), op_of(node)
    axes, keep, x = _axes(t, node), bool(attribute(node, "keepdims", 1)), t.place(view, view.order)
    y = t.unary("ABS", x) if op == "ReduceL1" else t.binary("MUL", x, x)
    y = t.reduce("SUM", y, [view.order.index(axis) for axis in axes], keep=keep) if axes else y
    t.give(node, t.unary("SQRT", y) if op == "ReduceL2" else y, _left(view.order, axes, keep))


def _arg(kind: str, t: Translation, node: ir.Node) -> None:
    if attribute(node, "select_last_index"):
        raise t.unsupported("the kernel gives the first index of equal values")
    view = t.view(operand(node))
    axis, grid, order = attribute(node, "axis", 0) % view.rank, view.tensor.grid, view.order
    x = t.place(view, order)
    x = x if grid is None or t.dialect.has_kernel(kind, grid.storage) else t.on_grid(x, None)
    at, dtype = order.index(axis), np.dtype(np.int64)
    shape = x.shape[:at] + x.shape[at + 1 :]
    y = t.add(kind, [x, t.indices(at)], shape, dtype, outputType=type_code(t.dialect, dtype))
    t.give(node, y, _left(order, [axis], keep=False))
    t.regroup(node, t.view(node.outputs[0]))


def _cumsum(t: Translation, node: ir.Node) -> None:
    view = t.operand(operand(node), None)
    x, axis = t.place(view, view.order), view.order.index(np.asarray(t.literal(node, 1)).item() % view.rank)
    options = {name: bool(attribute(node, name)) for name in ("exclusive", "reverse")}
    t.give(node, t.add("CUMSUM", [x, t.indices(axis)], x.shape, None, **options), view.order)


def innermost(t: Translation, view: View, axis: int) -> tuple[Tensor, Order]:
    order = (*(other for other in view.order if other != axis % view.rank), axis % view.rank)
    return t.place(view, order), order


def _softmax(kind: str, t: Translation, node: ir.Node) -> None:
    grid = t.plan(kind, operand(node))
    x, order = innermost(t, t.operand(operand(node), grid), attribute(node, "axis", -1))
    t.give(node, t.unary(kind, x, grid, **({"beta": 1.0} if kind == "SOFTMAX" else {})), order)


_REDUCTIONS = {
    "GlobalAveragePool": "MEAN",
    "GlobalMaxPool": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceSum": "SUM",
    "ReduceProd": "REDUCE_PROD",
    "ReduceMax": "REDUCE_MAX",
    "ReduceMin": "REDUCE_MIN",
}

TABLE: dict[str, Translator] = {
    **{op: partial(_reduce, kind) for op, kind in _REDUCTIONS.items()},
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _norm),
    "ArgMax": partial(_arg, "ARG_MAX"),
    "ArgMin": partial(_arg, "ARG_MIN"),
    "CumSum": _cumsum,
    "Softmax": partial(_softmax, "SOFTMAX"),
    "LogSoftmax": partial(_softmax, "LOG_SOFTMAX"),
}
