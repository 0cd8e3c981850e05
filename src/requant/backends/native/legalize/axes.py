"""Pools, and operators that run along axes. Their kernels take neighbouring axes, of floats or of int64."""

import math
from functools import partial, reduce

import numpy as np

from requant.backends.native.legalize.elementwise import LONG
from requant.grid import INT32
from requant.program.builder import Builder, around
from requant.program.ir import FLOAT, Operator, Program, Tensor
from requant.program.ops import SEGMENTS, Kind, LocalResponseNorm, Pool, Reduce, Window
from requant.program.sizes import Formula, is_fixed, product
from requant.program.substitute import Substitute, op_as

_POOLED_CODES = (np.uint8, np.uint16)
_EXTREMES = (Kind.REDUCE_MAX, Kind.REDUCE_MIN, Kind.SEGMENT_MAX, Kind.SEGMENT_MIN)


def average_codes(program: Program) -> None:
    """An average with no grid after it still reads codes."""
    producers = program.producers()
    for operator in program.operators:
        before = producers.get(operator.inputs[0]) if operator.kind in (Kind.AVERAGE_POOL, Kind.MEAN) else None
        if before is not None and before.kind == Kind.DEQUANTIZE:
            operator.inputs = before.inputs
    program.prune()


def _sums_fit(x: Tensor, count: int) -> bool:
    return x.grid is not None and x.dtype in _POOLED_CODES and 0 < count * np.iinfo(x.dtype).max <= INT32.highest


def _average_pool(t: Builder, operator: Operator) -> Tensor | None:
    x, result = operator.inputs[0], operator.outputs[0]
    size = op_as(operator, Pool).size
    source = x if not is_fixed(size) or _sums_fit(x, math.prod(size)) else t.on_grid(x, None)
    if source is x and result.is_float:
        return None
    return t.on_grid(t.add(operator.op, [source], result.shape, FLOAT), result.grid)


def _max_pool(t: Builder, operator: Operator) -> Tensor | None:
    x, result = operator.inputs[0], operator.outputs[0]
    if x.is_float or x.dtype in _POOLED_CODES:
        return None
    return t.cast(t.add(operator.op, [t.cast(x, FLOAT)], result.shape), x.dtype)


def _mean(t: Builder, operator: Operator) -> Tensor:
    x, result, op = operator.inputs[0], operator.outputs[0], op_as(operator, Reduce)
    count = product(x.shape[axis] for axis in op.axes)
    before, _, after = around(x.shape, op.axes[0], op.axes[-1])
    if _are_neighbours(op.axes) and isinstance(count, int) and _sums_fit(x, count) and after not in (0, 1):
        pool, image = Pool(Kind.AVERAGE_POOL, Window(), (1, count)), t.reshape(x, (before, 1, count, after))
        return t.reshape(t.add(pool, [image], (before, 1, 1, after), result.grid or FLOAT), result.shape)
    if (
        _are_neighbours(op.axes)
        and isinstance(count, Formula)
        and x.dtype == np.uint8
        and x.grid
        and after not in (0, 1)
    ):
        # The sum of a whole image may pass int32, so only that along its last axis is made of codes.
        before, length, _ = around(x.shape, op.axes[-1], op.axes[-1])
        t.require(INT32.highest // 255 - length)
        pool = Pool(Kind.AVERAGE_POOL, Window(), (1, length))  # type: ignore[arg-type]
        means = t.add(pool, [t.reshape(x, (before, 1, length, after))], (before, 1, 1, after), FLOAT)
        means = t.reshape(means, tuple(1 if axis == op.axes[-1] else size for axis, size in enumerate(x.shape)))
        means = t.reduce(Kind.MEAN, means, op.axes[:-1]) if op.axes[1:] else means
        return t.on_grid(t.reshape(means, result.shape), result.grid)
    real = t.on_grid(x, None)
    total = t.reduce(Kind.SUM, real if real.is_float else t.cast(real, LONG), op.axes, keep=op.keep)
    mean = t.binary(Kind.DIV, total, t.cast(t.reshape(t.size_vector([count]), ()), total.dtype))
    return t.on_grid(mean, result.grid) if mean.is_float else t.cast(mean, result.dtype)


def _are_neighbours(axes: tuple[int, ...]) -> bool:
    return axes[-1] - axes[0] == len(axes) - 1


def _reduce(t: Builder, operator: Operator) -> Tensor | None:
    op, x = op_as(operator, Reduce), operator.inputs[0]
    if _are_neighbours(op.axes):
        return _on_wide_types(t, operator)
    return t.reshape(reduce(lambda y, axis: t.reduce(op.kind, y, [axis]), op.axes, x), operator.outputs[0].shape)


def _on_wide_types(t: Builder, operator: Operator) -> Tensor | None:
    x, result = operator.inputs[0], operator.outputs[0]
    if x.dtype in (FLOAT, LONG):
        return None
    y = t.add(operator.op, [t.cast(x, LONG), *operator.inputs[1:]], result.shape, LONG)
    if operator.kind in _EXTREMES and x.dtype != np.uint64:  # that of no values is the end of the type's range
        y = t.clamp(y, *((0, 1) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)))
    return t.cast(y, result.dtype)


def _top_k(t: Builder, operator: Operator) -> list[Tensor] | None:
    (x, count), shape = operator.inputs, operator.outputs[0].shape
    if x.dtype in (FLOAT, LONG):
        return None
    # Floats hold 16 bits exactly, and codes have a fast way to them.
    keys = t.cast(x, FLOAT if x.dtype.itemsize <= 2 else LONG)
    values, indices = t.add_many(Kind.TOP_K, [keys, count], [shape, shape], keys.dtype)
    indices.dtype = operator.outputs[1].dtype
    return [t.cast(values, x.dtype), indices]


def _log_softmax(t: Builder, operator: Operator) -> Tensor:
    x, last = operator.inputs[0], [len(operator.inputs[0].shape) - 1]
    shifted = t.binary(Kind.SUB, x, t.reduce(Kind.REDUCE_MAX, x, last))
    return t.binary(Kind.SUB, shifted, t.unary(Kind.LOG, t.reduce(Kind.SUM, t.unary(Kind.EXP, shifted), last)))


def _local_response(t: Builder, operator: Operator) -> Tensor:
    x, op = operator.inputs[0], op_as(operator, LocalResponseNorm)
    squares = t.pad(t.binary(Kind.MUL, x, x), [(0, 0)] * 3 + [(op.radius, op.radius)])
    parts = [t.slice(squares, [*[slice(None)] * 3, slice(at, at + x.sizes[3])]) for at in range(2 * op.radius + 1)]
    total = t.binary(Kind.ADD, t.binary(Kind.MUL, reduce(partial(t.binary, Kind.ADD), parts), op.alpha), op.bias)
    return t.binary(Kind.DIV, x, t.binary(Kind.POW, total, op.beta))


SUBSTITUTES: dict[Kind, Substitute] = {
    **dict.fromkeys((Kind.SUM, Kind.REDUCE_PROD, Kind.REDUCE_MAX, Kind.REDUCE_MIN), _reduce),
    **dict.fromkeys((Kind.CUMSUM, Kind.ARG_MAX, Kind.ARG_MIN, *SEGMENTS.values()), _on_wide_types),
    Kind.AVERAGE_POOL: _average_pool,
    Kind.MAX_POOL: _max_pool,
    Kind.MEAN: _mean,
    Kind.TOP_K: _top_k,
    Kind.LOG_SOFTMAX: _log_softmax,
    Kind.LOCAL_RESPONSE_NORM: _local_response,
}
