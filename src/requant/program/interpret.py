"""What each operator means, in NumPy. It is the oracle for every kernel.

Layers sum integers exactly. All else on codes is computed in float64, and each result is rounded once, ties to even.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from requant.grid import Array, Grid
from requant.ops.sampling import sample_places
from requant.program import sliding, transformers
from requant.program.ir import Operator, Program, Tensor
from requant.program.ops import (
    CLAMPS,
    LAYERS,
    Attention,
    Blocks,
    Conv,
    CumSum,
    Gelu,
    Kind,
    LeakyRelu,
    LocalResponseNorm,
    MatMul,
    Norm,
    OnAxis,
    Op,
    Pad,
    Placing,
    Pool,
    Reduce,
    Resize,
    RoundBlocks,
    Slice,
    Standardize,
    Transpose,
    TransposedConv,
)
from requant.support.errors import RunError

_ON_STORED_NUMBERS = (Kind.CAST, Kind.SHAPE)


def interpret(program: Program, inputs: Sequence[Array]) -> list[Array]:
    """Inputs and outputs are what the program stores: codes, where a tensor has a grid."""
    arrays = dict(zip(program.inputs, inputs, strict=True))
    last_reader = {tensor: operator for operator in program.operators for tensor in operator.inputs}
    for operator in program.operators:
        results = run_operator(operator, [x.data if x.is_constant else arrays[x] for x in operator.inputs])
        arrays.update(zip(operator.outputs, results, strict=True))
        for tensor in set(operator.inputs).difference(program.outputs):
            if last_reader[tensor] is operator:
                arrays.pop(tensor, None)
    return [arrays[tensor] for tensor in program.outputs]


def run_operator(operator: Operator, inputs: Sequence[Array]) -> list[Array]:
    source, result = operator.inputs[0], operator.outputs[0]
    with np.errstate(all="ignore"):
        if operator.kind == Kind.QUANTIZE and result.grid is not None:  # in float32, as ONNX multiplies and divides
            return [result.grid.quantize(inputs[0] if source.grid is None else source.grid.dequantize(inputs[0]))]
        if operator.kind == Kind.LOOK_UP:
            return [np.asarray(inputs[1][inputs[0].view(np.uint8)])]
        if operator.kind in _ON_STORED_NUMBERS:
            return [np.asarray(inputs[0] if operator.kind == Kind.CAST else inputs[0].shape).astype(result.dtype)]
        if operator.kind in LAYERS:
            reals = [_layer(operator, inputs)]
        else:
            made = _compute(operator, *(_real(*each) for each in zip(operator.inputs, inputs, strict=True)))
            reals = made if isinstance(made, list) else [made]
        if operator.clamp is not None:
            reals = [np.clip(reals[0], *CLAMPS[operator.clamp])]
        return [_stored(*each) for each in zip(operator.outputs, reals, strict=True)]


def _centered(grid: Grid | None, array: Array) -> Array:
    return array if grid is None else array.astype(np.float64) - grid.spread(grid.zero_point, array.shape)


def _real(tensor: Tensor, array: Array) -> Array:
    grid = tensor.grid
    return array if grid is None else _centered(grid, array) * grid.spread(grid.scale.astype(np.float64), array.shape)


def _stored(tensor: Tensor, real: Any) -> Array:
    if (grid := tensor.grid) is None:
        return np.asarray(real).astype(tensor.dtype)
    codes = np.rint(np.asarray(real, np.float64) / grid.step) + grid.zero_point
    return np.asarray(np.nan_to_num(codes, nan=grid.qmin).clip(grid.qmin, grid.qmax)).astype(tensor.dtype)


def _layer(operator: Operator, inputs: Sequence[Array]) -> Array:
    """Products of centered codes are whole numbers far under 2^53, so float64 sums them exactly."""
    op, grids = operator.op, [tensor.grid for tensor in operator.inputs[:3]]
    x, weight, bias = map(_centered, grids, inputs[:3])
    step = grids[0].step if grids[0] else 1.0
    if isinstance(op, Conv | Kind) and inputs[3:]:
        step, x = float(inputs[3][0]), x - inputs[3][1]
    weight = _real(operator.inputs[1], inputs[1]) if grids[0] is None else weight
    first = op.window.channels_first if isinstance(op, Conv) else isinstance(op, TransposedConv) and op.channels_first
    x = np.moveaxis(x, 1, -1) if first else x
    if isinstance(op, Conv):
        sums = sliding.convolve(x, weight, op)
    elif isinstance(op, TransposedConv):
        sums = sliding.convolve_transposed(x, weight, op, inputs[3][2:] if first else inputs[3][1:3])
    else:
        sums = x @ weight.T
    unit = grids[1].scale.astype(np.float64) * step if grids[0] and grids[1] else 1
    real = sums * unit + bias if operator.inputs[2].is_float else (sums + bias) * unit
    return np.asarray(np.moveaxis(real, -1, 1) if first else real)


def _compute(operator: Operator, x: Array, *others: Array) -> Any:
    """From real values to a real result, or to a list of them."""
    op: Op = operator.op
    match op:
        case Kind():
            return _FUNCTIONS[op](x, *others)
        case Pool(window=window):
            pooled = sliding.pool(np.moveaxis(x, 1, -1) if window.channels_first else x, op)
            return np.moveaxis(pooled, -1, 1) if window.channels_first else pooled
        case MatMul(transposes):
            return np.matmul(
                *(m.swapaxes(-1, -2) if flip else m for m, flip in zip((x, *others), transposes, strict=True))
            )
        case LeakyRelu(slope):
            return np.where(x < 0, x * np.float32(slope), x)
        case Gelu(approximate):
            cubic = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
            return x / 2 * (1 + (cubic if approximate else _erf(x / math.sqrt(2))))
        case Reduce(kind, axes, keep):
            return _REDUCTIONS[kind](x, axes, keepdims=keep)
        case OnAxis(kind, axis):
            return _on_axis(kind, axis, [x, *others], len(operator.outputs))
        case CumSum(axis, exclusive, reverse):
            terms = np.flip(x, axis) if reverse else x
            sums = np.cumsum(terms, axis) - (terms if exclusive else 0)
            return np.flip(sums, axis) if reverse else sums
        case Standardize(epsilon, centered):
            x = x - x.mean(-1, keepdims=True) if centered else x
            return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)
        case Attention():
            return transformers.attend(op, x, *others)
        case RoundBlocks(size):
            return transformers.round_blocks(x, size)
        case Norm(Kind.RMS_NORM, epsilon):
            return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * others[0]
        case Norm(_, epsilon):
            deviations = x - x.mean((1, 2), keepdims=True)
            return deviations / np.sqrt(x.var((1, 2), keepdims=True) + epsilon) * others[0] + others[1]
        case LocalResponseNorm(radius, bias, alpha, beta):
            squares = np.pad(np.square(x), [(0, 0)] * (x.ndim - 1) + [(radius, radius)])
            return (
                x
                / (bias + alpha * np.lib.stride_tricks.sliding_window_view(squares, 2 * radius + 1, -1).sum(-1)) ** beta
            )
        case Transpose(perm):
            return x.transpose(perm)
        case Slice(cuts):
            return x[cuts]
        case Pad(Kind.REFLECT_PAD, widths):
            return np.pad(x, widths, "reflect")
        case Pad(_, widths):
            return np.pad(x, widths, constant_values=others[0].item() if others else 0)
        case Blocks(kind, size):
            return _move_blocks(x, size, to_space=kind == Kind.DEPTH_TO_SPACE)
        case Resize(kind, placing):
            for axis, count in enumerate(others[0].tolist(), 1):
                x = (_nearest if kind == Kind.RESIZE_NEAREST else _linear)(x, axis, count, placing)
            return x
    raise AssertionError(op)


def _on_axis(kind: Kind, axis: int, arrays: list[Array], count: int) -> Any:
    x = arrays[0]
    if kind == Kind.GATHER:
        if arrays[1].size and not 0 <= arrays[1].min() <= arrays[1].max() < x.shape[axis]:
            raise RunError("an index of a GATHER is out of range")
        return x.take(arrays[1], axis)
    if kind in (Kind.CONCAT, Kind.SPLIT):
        return np.concatenate(arrays, axis) if kind == Kind.CONCAT else list(np.split(x, count, axis))
    return x.argmax(axis) if kind == Kind.ARG_MAX else x.argmin(axis)


def _move_blocks(x: Array, size: int, *, to_space: bool) -> Array:
    images, rows, columns, depth = x.shape
    if to_space:
        blocks = x.reshape(images, rows, columns, size, size, -1)
        return blocks.swapaxes(2, 3).reshape(images, rows * size, columns * size, depth // size**2)
    blocks = x.reshape(images, rows // size, size, columns // size, size, depth)
    return blocks.swapaxes(2, 3).reshape(images, rows // size, columns // size, depth * size**2)


def nearest_picks(placing: Placing, size: int, count: int) -> Array:
    """The input position that RESIZE_NEAREST takes for each output."""
    steps, corners = np.arange(count, dtype=np.float32), placing == "align_corners" and count > 1
    places = (steps + 0.5 * (placing == "half_pixel")) * (np.float32(size - corners) / np.float32(count - corners))
    return np.asarray(np.floor(places + 0.5 * (placing == "align_corners")).clip(0, size - 1))


def _nearest(x: Array, axis: int, count: int, placing: Placing) -> Array:
    return x.take(nearest_picks(placing, x.shape[axis], count).astype(int), axis)


def _linear(x: Array, axis: int, count: int, placing: Placing) -> Array:
    places = sample_places(placing, x.shape[axis], count).clip(0, x.shape[axis] - 1)
    below, above = (x.take(side(places).astype(int), axis) for side in (np.floor, np.ceil))
    return np.asarray(below + (above - below) * (places % 1).reshape([-1] + [1] * (x.ndim - axis - 1)))


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _divide(x: Array, y: Array) -> Array:
    """Integers round toward zero."""
    return np.asarray(x / y if x.dtype.kind == "f" else np.sign(x) * np.sign(y) * (np.abs(x) // np.abs(y)))


def _top_k(x: Array, count: Array) -> list[Array]:
    """Among equal values, the lower index comes first."""
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1][..., : count.item()]
    return [np.take_along_axis(x, order, -1), order]


def _segments(combine: np.ufunc) -> Callable[[Array, Array, Array], Array]:
    def run(rows: Array, places: Array, count: Array) -> Array:
        limits = np.finfo(rows.dtype) if rows.dtype.kind == "f" else np.iinfo(rows.dtype)
        start = {np.maximum: limits.min, np.minimum: limits.max}.get(combine, combine.identity)  # type: ignore[call-overload]
        totals = np.full((count.item(), *rows.shape[1:]), start, rows.dtype)
        combine.at(totals, places, rows)
        return totals

    return run


def _suppress(boxes: Array, scores: Array, most: Array, overlap: Array, least: Array) -> list[Array]:
    """The kept indices, padded with zeros, and their count. A box goes if its overlap reaches the limit."""
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas, kept = (high - low).prod(1), list[int]()
    left = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > least)]
    while left.size and len(kept) < most:
        kept.append(best := left[0])
        shared = (np.minimum(high[best], high[left[1:]]) - np.maximum(low[best], low[left[1:]])).clip(0).prod(1)
        left = left[1:][~(shared / (areas[best] + areas[left[1:]] - shared) >= overlap)]
    return [np.pad(np.array(kept, int), (0, most.item() - len(kept))), np.array(len(kept))]


_erf = np.vectorize(math.erf, otypes=[np.float64])
_REDUCTIONS: dict[Kind, Callable[..., Any]] = {
    Kind.MEAN: np.mean,
    Kind.SUM: np.sum,
    Kind.REDUCE_PROD: np.prod,
    Kind.REDUCE_MAX: np.max,
    Kind.REDUCE_MIN: np.min,
}
_FUNCTIONS: dict[Kind, Callable[..., Any]] = {
    Kind.ADD: np.add,
    Kind.SUB: np.subtract,
    Kind.MUL: np.multiply,
    Kind.DIV: _divide,
    Kind.POW: np.power,
    Kind.PRELU: lambda x, slopes: np.where(x < 0, x * slopes, x),
    Kind.MAXIMUM: np.maximum,
    Kind.MINIMUM: np.minimum,
    Kind.FLOOR_MOD: np.mod,
    Kind.ATAN2: np.arctan2,
    Kind.AND: np.logical_and,
    Kind.OR: np.logical_or,
    Kind.EQUAL: np.equal,
    Kind.NOT_EQUAL: np.not_equal,
    Kind.LESS: np.less,
    Kind.LESS_EQUAL: np.less_equal,
    Kind.GREATER: np.greater,
    Kind.GREATER_EQUAL: np.greater_equal,
    **{kind: lambda x, limits=limits: np.clip(x, *limits) for kind, limits in CLAMPS.items()},
    Kind.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Kind.TANH: np.tanh,
    Kind.HARD_SWISH: lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    Kind.ELU: lambda x: np.where(x < 0, np.expm1(x), x),
    Kind.ABS: np.abs,
    Kind.NEG: np.negative,
    Kind.EXP: np.exp,
    Kind.LOG: np.log,
    Kind.SQRT: np.sqrt,
    Kind.RSQRT: lambda x: 1 / np.sqrt(x),
    Kind.SIN: np.sin,
    Kind.COS: np.cos,
    Kind.FLOOR: np.floor,
    Kind.CEIL: np.ceil,
    Kind.ROUND: np.rint,
    Kind.SIGN: np.sign,
    Kind.NOT: np.logical_not,
    Kind.SOFTMAX: lambda x: np.exp(_log_softmax(x)),
    Kind.LOG_SOFTMAX: _log_softmax,
    Kind.TOP_K: _top_k,
    Kind.RESHAPE: np.reshape,
    Kind.BROADCAST: np.broadcast_to,
    Kind.TILE: np.tile,
    Kind.SELECT: np.where,
    Kind.QUANTIZE: np.asarray,
    Kind.DEQUANTIZE: np.asarray,
    Kind.FREE_PRODUCT: np.matmul,
    Kind.MEASURE: transformers.measure,
    Kind.QUANTIZE_MEASURED: transformers.quantize_measured,
    Kind.BLOCK_PRODUCT: transformers.block_product,
    Kind.FILL: np.full,
    Kind.RANGE: np.arange,
    Kind.NON_ZERO: np.argwhere,
    Kind.NON_MAX_SUPPRESSION: _suppress,
    Kind.SEGMENT_SUM: _segments(np.add),
    Kind.SEGMENT_PROD: _segments(np.multiply),
    Kind.SEGMENT_MAX: _segments(np.maximum),
    Kind.SEGMENT_MIN: _segments(np.minimum),
}
