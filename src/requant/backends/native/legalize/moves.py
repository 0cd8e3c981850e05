"""Data movement, as reshapes, gathers and copies with strides."""

import itertools
from dataclasses import replace

import numpy as np

from requant.backends.native.legalize.elementwise import LONG, broadcast
from requant.grid import Array
from requant.program.builder import Builder
from requant.program.interpret import nearest_picks
from requant.program.ir import INDEX, Operator, Program, Tensor
from requant.program.ops import Blocks, CumSum, Kind, OnAxis, Pad, Resize, Slice
from requant.program.sizes import Size
from requant.program.substitute import Substitute, op_as

SHUFFLES = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.SLICE)


def _split(t: Builder, operator: Operator) -> list[Tensor]:
    x, axis = operator.inputs[0], op_as(operator, OnAxis).axis
    ends = itertools.accumulate((part.shape[axis] for part in operator.outputs), initial=0)
    parts = zip(itertools.pairwise(ends), operator.outputs, strict=True)
    return [_sliced(t, x, axis, slice(*bounds), part.shape[axis]) for bounds, part in parts]


def _pad(t: Builder, operator: Operator) -> Tensor:
    """As a concatenation, so that the producer can often write straight into the result."""
    x = operator.inputs[0]
    fill = t.reshape(operator.inputs[1] if operator.inputs[1:] else t.like(0, x), ())
    for axis, widths in reversed(list(enumerate(op_as(operator, Pad).widths))):
        front, back = ([broadcast(t, fill, (*x.shape[:axis], n, *x.shape[axis + 1 :]))] if n else [] for n in widths)
        x = t.concat([*front, x, *back], axis)
    return x


def _picked(t: Builder, x: Tensor, picks: dict[int, Array]) -> Tensor:
    """The inner axes go first, while the tensor is smallest."""
    for axis, places in sorted(picks.items(), reverse=True):
        if not np.array_equal(places, np.arange(int(x.shape[axis]))):
            x = t.gather(x, t.indices(places), axis)
    return x


def _reflect(t: Builder, operator: Operator) -> Tensor:
    x, widths = operator.inputs[0], op_as(operator, Pad).widths
    padded = [(axis, n) for axis, n in enumerate(x.shape) if any(widths[axis])]
    for axis, size in padded[::-1]:
        front, back = widths[axis]
        if isinstance(size, int):
            x = _picked(t, x, {axis: np.pad(np.arange(size), (front, back), "reflect")})
        else:  # each place is its distance from the nearer mirror image of the first
            t.require(size - 1 - max(front, back))
            last = t.binary(Kind.ADD, t.size(x, axis), -1)
            bounds = [t.indices(-front), t.binary(Kind.ADD, last, back + 1), t.indices(1)]
            places = t.unary(Kind.ABS, t.add(Kind.RANGE, bounds, [size + front + back]))
            x = t.gather(x, t.binary(Kind.SUB, last, t.unary(Kind.ABS, t.binary(Kind.SUB, last, places))), axis)
    return x


def _tile(t: Builder, operator: Operator) -> Tensor:
    x = operator.inputs[0]
    for axis, size in enumerate(operator.outputs[0].shape):
        if size != x.shape[axis]:
            before, length, after = (rows := t.around(x, axis)).shape
            repeated = broadcast(
                t, t.reshape(rows, (before, 1, length, after)), (before, size // length, length, after)
            )
            x = t.reshape(repeated, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return x


def _blocks(t: Builder, operator: Operator) -> Tensor:
    x, result, size = operator.inputs[0], operator.outputs[0], op_as(operator, Blocks).size
    to_space = operator.kind == Kind.DEPTH_TO_SPACE
    images, rows, columns, _ = (x if to_space else result).shape
    middle = (columns, size) if to_space else (size, columns)
    parts = t.reshape(x, (images, rows, *middle, size, (result if to_space else x).shape[3]))
    return t.reshape(t.transpose(parts, (0, 1, 3, 2, 4, 5)), result.shape)


def _nearest(t: Builder, operator: Operator) -> Tensor:
    x, result, placing = operator.inputs[0], operator.outputs[0], op_as(operator, Resize).placing
    factors = {axis: result.shape[axis] // x.shape[axis] for axis in (1, 2)}
    # A free size is resized here only by a whole factor, which repeats each pixel.
    fixed = {axis: size for axis in factors if isinstance(size := x.shape[axis], int)}
    picks = {axis: nearest_picks(placing, size, int(result.shape[axis])) for axis, size in fixed.items()}
    if not all(np.array_equal(picks[axis], np.arange(size).repeat(int(factors[axis]))) for axis, size in fixed.items()):
        x, factors = _picked(t, x, picks), factors | dict.fromkeys(picks, 1)
    images, rows, columns, depth = x.shape
    if set(factors.values()) == {1}:
        return x
    spread = t.reshape(x, (images, rows, 1, columns, 1, depth))
    return t.reshape(broadcast(t, spread, (images, rows, factors[1], columns, factors[2], depth)), result.shape)


def _linear(t: Builder, operator: Operator) -> Tensor | None:
    """The kernel blends along one axis."""
    x, result = operator.inputs[0], operator.outputs[0]
    t.fixed([n for axis in (1, 2) if x.shape[axis] != result.shape[axis] for n in (x.shape[axis], result.shape[axis])])
    if x.shape[1] == result.shape[1] or x.shape[2] == result.shape[2]:
        return None
    for shape in ((*x.shape[:2], *result.shape[2:]), result.shape):
        x = t.add(operator.op, [x, t.sizes(shape[1:3], x)], shape)
    return x


def _gather(t: Builder, operator: Operator) -> Tensor | None:
    (x, indices), axis = operator.inputs, op_as(operator, OnAxis).axis
    size = x.shape[axis]
    if indices.is_constant and isinstance(size, int) and (cut := _as_slice(indices.data.ravel(), size)) is not None:
        return t.reshape(_sliced(t, x, axis, cut, indices.size), operator.outputs[0].shape)
    return None if indices.dtype in (INDEX, LONG) else t.gather(x, t.cast(indices, LONG), axis)


def _as_slice(picks: Array, length: int) -> slice | None:
    """Evenly spaced picks need no table, and no check at run time."""
    steps = np.unique(np.diff(picks.astype(np.int64)))
    if not picks.size or steps.size > 1 or (steps <= 0).any() or picks[0] < 0 or picks[-1] >= length:
        return None
    return slice(int(picks[0]), int(picks[-1]) + 1, int(steps[0]) if steps.size else 1)


def _sliced(t: Builder, x: Tensor, axis: int, cut: slice, count: Size) -> Tensor:
    cuts = tuple(cut if at == axis else slice(None) for at in range(len(x.shape)))
    return t.add(Slice(cuts), [x], (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _fill(t: Builder, operator: Operator) -> Tensor:
    return broadcast(t, operator.inputs[1], operator.outputs[0].shape)


def _range(t: Builder, operator: Operator) -> Tensor:
    (start, _, step), result = operator.inputs, operator.outputs[0]
    ones = broadcast(t, t.constant(np.ones((), LONG)), result.shape)
    counts = t.cast(t.unary(CumSum(0, exclusive=True, reverse=False), ones), result.dtype)
    return t.binary(Kind.ADD, t.binary(Kind.MUL, counts, step), start)


def drop_size_operands(program: Program) -> None:
    """Kernels have their sizes in their steps, so none need be computed as data."""
    for operator in program.operators:
        if operator.kind in (Kind.RESHAPE, Kind.BROADCAST, Kind.RESIZE_LINEAR) and not operator.inputs[1].is_constant:
            del operator.inputs[1]
    program.prune()


def dequantize_after_moving(program: Program) -> None:
    """Codes are a quarter of the size, and the conversion can then join the stages that read it."""
    producers, operators = program.producers(), list[Operator]()
    for operator in program.operators:
        before, result = producers.get(operator.inputs[0]), operator.outputs[0]
        if operator.kind in SHUFFLES and before and before.kind == Kind.DEQUANTIZE:
            codes = replace(before.inputs[0], name=result.name, shape=result.shape)
            operators.append(replace(operator, inputs=[*before.inputs, *operator.inputs[1:]], outputs=[codes]))
            operator = producers[result] = replace(before, inputs=[codes], outputs=[result])
        operators.append(operator)
    program.operators = operators
    program.prune()


SUBSTITUTES: dict[Kind, Substitute] = {
    Kind.SPLIT: _split,
    Kind.PAD: _pad,
    Kind.REFLECT_PAD: _reflect,
    Kind.TILE: _tile,
    Kind.DEPTH_TO_SPACE: _blocks,
    Kind.SPACE_TO_DEPTH: _blocks,
    Kind.RESIZE_NEAREST: _nearest,
    Kind.RESIZE_LINEAR: _linear,
    Kind.GATHER: _gather,
    Kind.FILL: _fill,
    Kind.RANGE: _range,
}
