"""Write an operator that a microcontroller lacks, or that its NPU leaves to the CPU, in others with the same result."""

import math

import numpy as np

from requant.backends.tflite.cmsis import FAULTY_KINDS, avoid_fault
from requant.backends.tflite.encoding import crops_to_same, is_block
from requant.grid import Array
from requant.program.builder import Builder
from requant.program.interpret import nearest_picks
from requant.program.ir import INDEX, Operator, Tensor
from requant.program.layout import View
from requant.program.lower.families.resize import npu_resizes
from requant.program.ops import Blocks, Conv, Kind, OnAxis, Pad, Reduce, Resize, Slice, TransposedConv, Window
from requant.program.substitute import Substitute, op_as, substitute_all

_MOST_JOINED = 10
"""TFLite Micro's limit on the inputs of a CONCATENATION."""
_MOST_AXES = 4
_MOST_SLICES = 256
_LONGEST_MEAN = 4096


def substitute_operators(t: Builder) -> None:
    substitute_all(t, _SUBSTITUTES)


def _is_slow(t: Builder, operator: Operator) -> bool:
    return t.capabilities.for_npu or not t.capabilities.takes(operator)


def _cut(t: Builder, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return x if (start, stop) == (0, x.shape[axis]) else t.slice(x, [*[slice(None)] * axis, slice(start, stop)])


def _concatenation(t: Builder, operator: Operator) -> Tensor | None:
    parts, axis = operator.inputs, op_as(operator, OnAxis).axis
    groups = [parts[start : start + _MOST_JOINED] for start in range(0, len(parts), _MOST_JOINED)]
    return t.concat([t.concat(group, axis) for group in groups], axis) if len(groups) > 1 else None


def _repeat(t: Builder, operator: Operator) -> Tensor | None:
    if not _is_slow(t, operator):
        return None
    x = operator.inputs[0]
    for axis, (size, wanted) in enumerate(zip(t.fixed(x.shape), t.fixed(operator.outputs[0].shape), strict=True)):
        while size < wanted:
            more = min(size, wanted - size)
            x, size = t.concat([x, _cut(t, x, axis, 0, more)], axis), size + more
    return x


def _pad(t: Builder, operator: Operator) -> Tensor | None:
    """The kernel takes four axes."""
    x, *fill = operator.inputs
    if len(x.shape) <= _MOST_AXES:
        return None
    for axis, (front, back) in enumerate(op_as(operator, Pad).widths):
        if front or back:
            blocks, size = t.around(x, axis), t.fixed(x.shape)[axis] + front + back
            op = Pad(Kind.PAD, ((0, 0), (front, back), (0, 0)))
            padded = t.add(op, [blocks, *fill], (blocks.shape[0], size, blocks.shape[2]))
            x = t.reshape(padded, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return x


def _mirror_pad(t: Builder, operator: Operator) -> Tensor | None:
    if t.capabilities.takes(operator):
        return None
    x, widths = operator.inputs[0], op_as(operator, Pad).widths
    for axis, (size, width) in enumerate(zip(t.fixed(x.shape), widths, strict=True)):
        x = t.gather(x, t.indices(np.pad(np.arange(size), width, "reflect")), axis) if any(width) else x
    return x


def _gather(t: Builder, operator: Operator) -> Tensor | None:
    (x, indices), axis = operator.inputs, op_as(operator, OnAxis).axis
    if indices.is_constant and _is_slow(t, operator) and (y := _picked(t, x, indices.data.ravel(), axis)):
        return t.reshape(y, operator.outputs[0].shape)
    if not x.is_constant or x.dtype != np.int16:
        return None
    # Only bytes can be looked up, so each entry is put together from two.
    high, low = (x.data >> 8).astype(np.int8), ((x.data & 255) - 128).astype(np.int8)
    upper, lower = (t.cast(t.gather(t.constant(part, role="table"), indices, axis), INDEX) for part in (high, low))
    total = t.binary(Kind.ADD, t.binary(Kind.ADD, t.binary(Kind.MUL, upper, [256]), lower), [128])
    return t.add(Kind.CAST, [total], total.shape, x.grid or x.dtype)


def _picked(t: Builder, x: Tensor, picks: Array, axis: int) -> Tensor | None:
    size = t.fixed(x.shape)[axis]
    if not picks.size:
        return None
    if picks.size > size and np.array_equal(picks, np.arange(size).repeat(picks.size // size)):
        blocks = t.around(x, axis)
        return t.concat([blocks] * (picks.size // size), 2)
    runs = np.split(picks, np.flatnonzero(np.diff(picks) != 1) + 1)
    if len(runs) > _MOST_SLICES:
        return None
    ends = [(int(run[0]), int(run[-1]) + 1) for run in runs]
    parts = {each: _cut(t, x, axis, *each) for each in dict.fromkeys(ends)}
    return t.concat([parts[each] for each in ends], axis)


def _extreme(t: Builder, operator: Operator) -> Tensor | None:
    """Reduce by taking the maximum or minimum of two halves again and again. The halves overlap where the size is
    odd."""
    if t.capabilities.takes(operator):
        return None
    x, kind = operator.inputs[0], Kind.MAXIMUM if operator.kind == Kind.REDUCE_MAX else Kind.MINIMUM
    for axis in op_as(operator, Reduce).axes:
        while (size := t.fixed(x.shape)[axis]) > 1:
            x = t.binary(kind, _cut(t, x, axis, 0, size - size // 2), _cut(t, x, axis, size // 2, size))
    return t.reshape(x, operator.outputs[0].shape)


def _mean(t: Builder, operator: Operator) -> Tensor | None:
    """The NPU takes that of height and width, in a batch of one."""
    x, y, axes = operator.inputs[0], operator.outputs[0], list(op_as(operator, Reduce).axes)
    sizes, last = t.fixed(x.shape), len(x.shape) - 1
    if not t.capabilities.for_npu or (last == 3 and sizes[0] == 1 and last not in axes and 0 not in axes):
        return None
    count, kept = math.prod(sizes[axis] for axis in axes), [axis for axis in range(last + 1) if axis not in axes]
    if axes == list(range(axes[0], axes[-1] + 1)) and count < _LONGEST_MEAN:
        image, places = t.reshape(x, (1, math.prod(sizes[: axes[0]]), count, math.prod(sizes[axes[-1] + 1 :]))), [2]
    else:
        shape = 1, count // sizes[axes[-1]], sizes[axes[-1]], math.prod(sizes) // count
        image, places = t.place(View.of(x), [*axes, *kept], shape), [1, 2]
    return t.reshape(t.reduce(Kind.MEAN, image, places, y.grid), y.shape)


def _strided_slice(t: Builder, operator: Operator) -> Tensor | None:
    """The NPU steps forward, along height and width. The kernel takes four axes."""
    x, op = operator.inputs[0], op_as(operator, Slice)
    steps = [cut.step or 1 for cut in op.cuts]
    on_image = len(steps) == 4 and min(steps) > 0 and steps[0] == steps[3] == 1
    if is_block(op, x.shape) or on_image or not (t.capabilities.for_npu or len(steps) > _MOST_AXES):
        return None
    for axis, (size, cut, step) in enumerate(zip(t.fixed(x.shape), op.cuts, steps, strict=True)):
        picks = range(size)[cut]
        if step < 2:
            x = x if picks == range(size) else t.gather(x, t.indices(picks), axis)
        else:
            blocks = t.around(x, axis)
            image = t.slice(t.reshape(blocks, (1, *blocks.shape)), [slice(None), slice(None), cut])
            x = t.reshape(image, (*x.shape[:axis], len(picks), *x.shape[axis + 1 :]))
    return x


def _depth_and_space(t: Builder, operator: Operator) -> Tensor | None:
    if not _is_slow(t, operator):
        return None
    x, y, block = operator.inputs[0], operator.outputs[0], op_as(operator, Blocks).size
    images, rows, columns, depth = t.fixed((x if operator.kind == Kind.DEPTH_TO_SPACE else y).shape)
    middle = (columns, block) if operator.kind == Kind.DEPTH_TO_SPACE else (block, columns)
    return t.reshape(t.transpose(t.reshape(x, (images * rows, *middle, depth // block)), (0, 2, 1, 3)), y.shape)


def _nearest(t: Builder, operator: Operator) -> Tensor | None:
    x, y, placing = operator.inputs[0], operator.outputs[0], op_as(operator, Resize).placing
    if not t.capabilities.for_npu or npu_resizes(operator.kind, t.fixed(x.shape[1:3]), t.fixed(y.shape[1:3]), placing):
        return None
    for axis in (1, 2):
        x = t.gather(x, t.indices(nearest_picks(placing, *t.fixed([x.shape[axis], y.shape[axis]]))), axis)
    return x


def _transposed_conv(t: Builder, operator: Operator) -> Tensor | list[Tensor] | None:
    """The NPU takes strides of 1 and 2. Any other is a convolution of the input with zeros between its elements."""
    (x, weight, bias, _), y, op = operator.inputs, operator.outputs[0], op_as(operator, TransposedConv)
    strides = op.strides
    sizes, kernel, counts = (t.fixed(each.shape[1:3]) for each in (x, weight, y))
    same = crops_to_same(op, weight.shape)
    usual = strides in ((1, 1), (2, 2)) or (strides == (1, 2) and sizes[0] == kernel[0] == 1)
    whole = [(size - 1) * stride + reach for size, stride, reach in zip(sizes, strides, kernel, strict=True)]
    covers = all(reach >= stride for reach, stride in zip(kernel, strides, strict=True))
    if not t.capabilities.for_npu or x.grid is None or (usual and (same or (counts == whole and covers))):
        return avoid_fault(t, operator)
    widths = [(0, 0)]
    for axis, stride, reach, full, count in zip((1, 2), strides, kernel, whole, counts, strict=True):
        shape = t.fixed(x.shape)
        rows = t.reshape(x, (math.prod(shape[: axis + 1]), 1, math.prod(shape[axis + 1 :])))
        shape[axis] *= stride
        x = t.reshape(t.pad(rows, [(0, 0), (0, stride - 1), (0, 0)]), shape)
        front = reach - 1 - max(full - count, 0) // 2 * same
        x = _cut(t, x, axis, 0, min(shape[axis], count + reach - 1 - front))
        widths.append((front, count + reach - 1 - front - t.fixed(x.shape)[axis]))
    inputs = [
        t.pad(x, [*widths, (0, 0)]),
        t.constant(np.flip(weight.data, (1, 2)), weight.grid, "weight"),
        bias,
    ]
    return t.add(Conv(Kind.CONV, Window()), inputs, y.shape, y.grid)


_SUBSTITUTES: dict[Kind, Substitute] = {
    **dict.fromkeys(FAULTY_KINDS, avoid_fault),
    **dict.fromkeys((Kind.BROADCAST, Kind.TILE), _repeat),
    **dict.fromkeys((Kind.DEPTH_TO_SPACE, Kind.SPACE_TO_DEPTH), _depth_and_space),
    **dict.fromkeys((Kind.REDUCE_MAX, Kind.REDUCE_MIN), _extreme),
    Kind.PAD: _pad,
    Kind.CONCAT: _concatenation,
    Kind.GATHER: _gather,
    Kind.MEAN: _mean,
    Kind.SLICE: _strided_slice,
    Kind.REFLECT_PAD: _mirror_pad,
    Kind.RESIZE_NEAREST: _nearest,
    Kind.TRANSPOSED_CONV: _transposed_conv,
}
