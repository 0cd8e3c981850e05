"""The small tensors in which a graph computes with sizes, as arrays of ints and formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of, tensor_of
from requant.graph.nodes import SIZE_OPS, attribute, is_float, op_of, operand
from requant.grid import Array
from requant.program.lower.size_rules import slice_cuts
from requant.program.sizes import NeedsFixedSize, Size, larger, product, smaller

if TYPE_CHECKING:
    from requant.program.lower.translation import Translation

MOST_NUMBERS = 8


def _truncated(a: Size, b: Size) -> Size:
    if isinstance(b, int) and b <= 0:
        raise NeedsFixedSize
    return larger(a, 0) // b - larger(-a, 0) // b


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Max": larger,
    "Min": smaller,
    "Equal": lambda a, b: int(a >= b and a <= b),
}
_UNCHANGED = ("Cast", "Ceil", "Floor", "Identity")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_OPS = {*_BINARY, *_UNCHANGED, *_RESHAPES, "Concat", "ConstantOfShape", "Gather", "Neg", "Slice", "Where"}


def compute_numbers(t: Translation, value: ir.Value) -> Array | None:
    """None unless it holds whole numbers that follow from sizes and constants alone."""
    if (tensor := tensor_of(value)) is not None:
        array = array_of(value) if tensor.size <= MOST_NUMBERS and len(tensor.shape) <= 1 else None
        if array is None or array.dtype.kind not in "bif" or not (np.isfinite(array) & (array == np.rint(array))).all():
            return None
        return _objects([int(n) for n in array.flat]).reshape(array.shape)
    if (node := value.producer()) is None or op_of(node) not in (*_OPS, *SIZE_OPS):
        return None
    if op_of(node) in SIZE_OPS:
        sizes = t.shape_of(operand(node))[attribute(node, "start", 0) : attribute(node, "end")]
        return _objects(sizes if op_of(node) == "Shape" else product(sizes))
    # Data has more axes or another type, and a walk up through all of it would be too deep.
    if len(value.shape or ()) > 1 or value.dtype not in (
        ir.DataType.INT64,
        ir.DataType.INT32,
        ir.DataType.BOOL,
        ir.DataType.FLOAT,
    ):
        return None
    arrays = []
    for each in filter(None, node.inputs):
        if (array := t.numbers(each)) is None:
            return None
        arrays.append(array)
    try:
        result = _apply(t, node, *arrays)
    except (NeedsFixedSize, IndexError, ValueError):  # the op is then translated as any other, or fails as any other
        return None
    return result if result is not None and result.size <= MOST_NUMBERS and result.ndim <= 1 else None


def _objects(values: Any) -> Array:
    return np.array(values, object)


def _apply(t: Translation, node: ir.Node, x: Array, *others: Array) -> Array | None:
    op, result = op_of(node), node.outputs[0]
    if op in _UNCHANGED:
        return None if result.dtype == ir.DataType.BOOL or (result.dtype == ir.DataType.INT32 and _is_vast(x)) else x
    if op in _BINARY:
        exact = len(others) == 1 and not (is_float(result) and (op == "Div" or _is_vast(x, *others)))
        return _objects(np.frompyfunc(_BINARY[op], 2, 1)(x, *others)) if exact else None
    if op in _RESHAPES:
        return x.reshape(t.fixed(t.shape_of(result)))
    if op == "Gather":
        return _objects(x[others[0].astype(np.int64)])
    if op == "Slice":
        return _objects(x[tuple(slice_cuts(t, node, x.shape))])
    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        whole = fill is not None and fill.dtype.is_integer() and x.size == 1 and x.item() <= MOST_NUMBERS
        return _objects([int(fill.numpy().item())] * int(x.item())) if whole else None
    if op == "Where":
        return np.where(x.astype(np.int64), *others)
    return np.concatenate([x, *others]) if op == "Concat" else _objects(-x)


def _is_vast(*arrays: Array) -> bool:
    """Whether a number is too large for float32 to hold each whole one near it."""
    return any(isinstance(n, int) and abs(n) >= 2**12 for array in arrays for n in array.flat)
