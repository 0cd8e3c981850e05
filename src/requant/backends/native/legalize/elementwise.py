"""Elementwise operators, in the few that have stages: on floats, on int64, on masks and on codes."""

import math
from collections.abc import Callable

import numpy as np

from requant.program.builder import Builder
from requant.program.ir import FLOAT, Operator, Tensor
from requant.program.ops import CLAMPS, COMPARISONS, ELEMENTWISE, Gelu, Kind, LeakyRelu
from requant.program.sizes import Shape, product
from requant.program.substitute import Substitute, op_as

LONG = np.dtype(np.int64)
_KEEP_TYPES = (Kind.CAST, Kind.QUANTIZE, Kind.DEQUANTIZE, Kind.SELECT, Kind.LOOK_UP, Kind.AND, Kind.OR, Kind.NOT)


def _elementwise(t: Builder, operator: Operator) -> Tensor | None:
    x, result = operator.inputs[0], operator.outputs[0]
    if operator.kind == Kind.QUANTIZE and x.grid is not None:
        return t.unary(Kind.QUANTIZE, t.on_grid(x, None), result.grid)
    formula = _FORMULAS.get(operator.kind) or (None if x.is_float else _ON_INTEGERS.get(operator.kind))
    if formula and (made := formula(t, operator, *operator.inputs)):
        return made
    if not _has_stage_type(operator):
        made = t.add(operator.op, [t.cast(each, LONG) for each in operator.inputs], result.shape, _holds(operator))
        return t.cast(made, result.dtype)
    if operator.kind == Kind.LOOK_UP or image_axes(operator) is not None:
        return None
    inputs = [each if _repeats(each, result, 0) else broadcast(t, each, result.shape) for each in operator.inputs]
    return t.add(operator.op, inputs, result.shape, result.grid or result.dtype)


def _holds(operator: Operator) -> np.dtype[np.generic]:
    return np.dtype(bool) if operator.kind in COMPARISONS else LONG


def _has_stage_type(operator: Operator) -> bool:
    x, on_codes = operator.inputs[0], all(each.grid for each in (*operator.inputs, *operator.outputs))
    if operator.kind in (Kind.MAXIMUM, Kind.MINIMUM) and x.dtype in (np.uint8, np.uint16):
        return True
    return x.dtype in (FLOAT, LONG) or operator.kind in _KEEP_TYPES or (on_codes and x.dtype == np.uint8)


def image_axes(operator: Operator) -> int | None:
    """How many leading axes a stage must count as images, or None if no number will do."""
    result = operator.outputs[0]
    if operator.kind not in ELEMENTWISE - {Kind.LOOK_UP} or not result.count:
        return 0
    choices = range(max(len(result.shape) - 1, 1))
    return next((n for n in choices if all(_repeats(x, result, n) for x in operator.inputs)), None)


def _repeats(x: Tensor, result: Tensor, images: int) -> bool:
    """A stage can repeat one image, one row of each image, one value of each row, or several of these."""
    shape = (1,) * (len(result.shape) - len(x.shape)) + x.shape
    return all(product(shape[axes]) in (1, product(result.shape[axes])) for axes in (slice(images), slice(images, -1)))


def broadcast(t: Builder, x: Tensor, sizes: Shape) -> Tensor:
    x = t.reshape(x, (1,) * (len(sizes) - len(x.shape)) + x.shape)
    return x if x.shape == sizes else t.add(Kind.BROADCAST, [x, t.sizes(sizes, x)], sizes)


def _clamp(t: Builder, operator: Operator, x: Tensor) -> Tensor:
    low, high = CLAMPS[operator.kind]
    y = t.binary(Kind.MAXIMUM, x, low)
    return y if high == math.inf else t.binary(Kind.MINIMUM, y, high)


def _hard_swish(t: Builder, operator: Operator, x: Tensor) -> Tensor:
    line = t.binary(Kind.ADD, t.binary(Kind.MUL, x, 1 / 6), 0.5)
    return t.binary(Kind.MUL, x, t.clamp(line, 0.0, 1.0))


def _gelu(t: Builder, operator: Operator, x: Tensor) -> Tensor | None:
    """(1 + tanh(z)) / 2 is sigmoid(2z)."""
    if not op_as(operator, Gelu).approximate:
        return None
    gain = 2 * math.sqrt(2 / math.pi)
    slope = t.binary(Kind.ADD, t.binary(Kind.MUL, t.binary(Kind.MUL, x, x), 0.044715 * gain), gain)
    return t.binary(Kind.MUL, x, t.unary(Kind.SIGMOID, t.binary(Kind.MUL, x, slope)))


def _negative(t: Builder, operator: Operator, x: Tensor) -> Tensor:
    return t.binary(Kind.MUL, x, -1) if x.is_float else t.binary(Kind.SUB, 0, x)


_Formula = Callable[..., Tensor | None]
_FORMULAS: dict[Kind, _Formula] = {
    **dict.fromkeys(CLAMPS, _clamp),
    Kind.HARD_SWISH: _hard_swish,
    Kind.GELU: _gelu,
    Kind.NEG: _negative,
    Kind.LEAKY_RELU: lambda t, operator, x: t.binary(Kind.PRELU, x, op_as(operator, LeakyRelu).slope),
    Kind.RSQRT: lambda t, operator, x: t.binary(Kind.DIV, 1, t.unary(Kind.SQRT, x)),
    Kind.GREATER: lambda t, operator, x, y: t.binary(Kind.LESS, y, x),
    Kind.GREATER_EQUAL: lambda t, operator, x, y: t.binary(Kind.LESS_EQUAL, y, x),
    Kind.NOT_EQUAL: lambda t, operator, x, y: t.unary(Kind.NOT, t.binary(Kind.EQUAL, x, y)),
}
_ON_INTEGERS: dict[Kind, _Formula] = {
    Kind.ABS: lambda t, operator, x: t.select(t.binary(Kind.LESS, x, 0), t.unary(Kind.NEG, x), x),
    Kind.SIGN: lambda t, operator, x: t.cast(t.clamp(t.cast(x, LONG), -1, 1), x.dtype),
    Kind.PRELU: lambda t, operator, x, y: t.select(t.binary(Kind.LESS, x, 0), t.binary(Kind.MUL, x, y), x),
}
SUBSTITUTES: dict[Kind, Substitute] = dict.fromkeys(ELEMENTWISE, _elementwise)
