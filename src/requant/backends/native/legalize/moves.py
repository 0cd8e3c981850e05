"""Data movement, as reshapes, gathers and copies with strides."""

import itertools
from dataclasses import replace

import numpy as np

from requant.backends.native.legalize.elementwise import LONG, broadcast
from requant.grid import Array
from requant.program.builder import Builder
from requant.program.interpret import nearest_picks
from requant.program.ir import INDEX, Operator, Program, Tensor
from requant.program.ops import Blocks, Kind, OnAxis, Pad, Resize, Slice
from requant.program.substitute import Substitute, op_as

SHUFFLES = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.SLICE)


def _split(t: Builder, operator: Operator) -> list[Tensor]:
    x, axis = operator.inputs[0], op_as(operator, OnAxis).axis
    ends = itertools.accumulate((part.sizes[axis] for part in operator.outputs), initial=0)
    return [_sliced(t, x, axis, slice(*bounds)) for bounds in itertools.pairwise(ends)]


def _pad(t: Builder, operator: Operator) -> Tensor:
    """As a concatenation, so that the producer can often write straight into the result."""
    x = operator.inputs[0]
    fill = t.reshape(operator.inputs[1] if operator.inputs[1:] else t.like(0, x), ())
    for axis, widths in reversed(list(enumerate(op_as(operator, Pad).widths))):
        front, back = ([broadcast(t, fill, (*x.sizes[:axis], n, *x.sizes[axis + 1 :]))] if n else [] for n in widths)
        x = t.concat([*front, x, *back], axis)
    return x


def _picked(t: Builder, x: Tensor, picks: dict[int, Array]) -> Tensor:
    """The inner axes go first, while the tensor is smallest."""
    for axis, places in sorted(picks.items(), reverse=True):
        if not np.array_equal(places, np.arange(x.sizes[axis])):
            x = t.gather(x, t.indices(places), axis)
    return x


def _reflect(t: Builder, operator: Operator) -> Tensor:
    x, widths = operator.inputs[0], op_as(operator, Pad).widths
    return _picked(t, x, {axis: np.pad(np.arange(n), widths[axis], "reflect") for axis, n in enumerate(x.sizes)})


def _tile(t: Builder, operator: Operator) -> Tensor:
    x = operator.inputs[0]
    for axis, size in enumerate(operator.outputs[0].sizes):
        if size != x.shape[axis]:
            before, length, after = (rows := t.around(x, axis)).sizes
            repeated = broadcast(
                t, t.reshape(rows, (before, 1, length, after)), (before, size // length, length, after)
            )
            x = t.reshape(repeated, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return x


def _blocks(t: Builder, operator: Operator) -> Tensor:
    x, result, size = operator.inputs[0], operator.outputs[0], op_as(operator, Blocks).size
    to_space = operator.kind == Kind.DEPTH_TO_SPACE
    images, rows, columns, _ = (x if to_space else result).sizes
    middle = (columns, size) if to_space else (size, columns)
    parts = t.reshape(x, (images, rows, *middle, size, (result if to_space else x).sizes[3]))
    return t.reshape(t.transpose(parts, (0, 1, 3, 2, 4, 5)), result.shape)


def _nearest(t: Builder, operator: Operator) -> Tensor:
    x, result, placing = operator.inputs[0], operator.outputs[0], op_as(operator, Resize).placing
    picks = {axis: nearest_picks(placing, x.sizes[axis], result.sizes[axis]) for axis in (1, 2)}
    factors = [len(places) // x.sizes[axis] for axis, places in picks.items()]
    if not all(np.array_equal(picks[a], np.arange(x.sizes[a]).repeat(n)) for a, n in zip(picks, factors, strict=True)):
        return _picked(t, x, picks)
    images, rows, columns, depth = x.sizes
    spread = t.reshape(x, (images, rows, 1, columns, 1, depth))
    return t.reshape(broadcast(t, spread, (images, rows, factors[0], columns, factors[1], depth)), result.shape)


def _linear(t: Builder, operator: Operator) -> Tensor | None:
    """The kernel blends along one axis."""
    x, result = operator.inputs[0], operator.outputs[0]
    if x.shape[1] == result.shape[1] or x.shape[2] == result.shape[2]:
        return None
    for shape in ((*x.shape[:2], *result.shape[2:]), result.shape):
        x = t.add(operator.op, [x, t.indices(shape[1:3])], shape)
    return x


def _gather(t: Builder, operator: Operator) -> Tensor | None:
    (x, indices), axis = operator.inputs, op_as(operator, OnAxis).axis
    if indices.is_constant and (cut := _as_slice(indices.data.ravel(), x.sizes[axis])) is not None:
        return t.reshape(_sliced(t, x, axis, cut), operator.outputs[0].shape)
    return None if indices.dtype in (INDEX, LONG) else t.gather(x, t.cast(indices, LONG), axis)


def _as_slice(picks: Array, length: int) -> slice | None:
    """Evenly spaced picks need no table, and no check at run time."""
    steps = np.unique(np.diff(picks.astype(np.int64)))
    if not picks.size or steps.size > 1 or (steps <= 0).any() or picks[0] < 0 or picks[-1] >= length:
        return None
    return slice(int(picks[0]), int(picks[-1]) + 1, int(steps[0]) if steps.size else 1)


def _sliced(t: Builder, x: Tensor, axis: int, cut: slice) -> Tensor:
    cuts = tuple(cut if at == axis else slice(None) for at in range(len(x.shape)))
    return t.add(Slice(cuts), [x], tuple(len(range(size)[each]) for size, each in zip(x.sizes, cuts, strict=True)))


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
}
