"""Write an operator that a microcontroller lacks, or that its NPU leaves to the CPU, in others with the same result."""

import math
from collections.abc import Callable

import numpy as np

from requant.backends.tflite.builder import Builder
from requant.backends.tflite.kernels import Padding
from requant.backends.tflite.layout import View
from requant.backends.tflite.model import INDEX, Operator, Tensor
from requant.backends.tflite.ops.resize import kernel_picks, npu_resizes
from requant.grid import Array

_MOST_JOINED = 10
"""TFLite Micro's limit on the inputs of a CONCATENATION."""
_MOST_AXES = 4
_MOST_SLICES = 256
_LONGEST_MEAN = 4096


def substitute_operators(t: Builder) -> None:
    pending, kept = t.model.operators[::-1], []
    while pending:
        operator = pending.pop()
        others = substituted(t, operator, _SUBSTITUTES[operator.kind]) if operator.kind in _SUBSTITUTES else None
        if others is None:
            kept.append(operator)
        else:
            pending += others[::-1]
    t.model.operators = kept
    t.model.prune()


def substituted(
    t: Builder, operator: Operator, substitute: Callable[[Builder, Operator], Tensor | None]
) -> list[Operator] | None:
    """The operators that `substitute` writes, ending in this one's result. The caller sets the model's list again."""
    t.model.operators = []
    t.node, t.op, t.hint = operator.node, operator.op, operator.outputs[0].name
    t.forget()
    if (result := substitute(t, operator)) is None:
        return None
    if not t.model.operators or t.model.operators[-1].outputs != [result]:
        t.copy(result, result.shape)
    t.model.operators[-1].outputs = operator.outputs
    return t.model.operators


def _is_slow(t: Builder, operator: Operator) -> bool:
    return t.dialect.for_npu or not t.dialect.takes(operator)


def _cut(t: Builder, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return x if (start, stop) == (0, x.shape[axis]) else t.slice(x, [*[slice(None)] * axis, slice(start, stop)])


def _as_blocks(t: Builder, x: Tensor, axis: int) -> Tensor:
    """With three axes: all before this one, itself, and all after it."""
    sizes = t.fixed(x.shape)
    return t.reshape(x, (math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])))


def _concatenation(t: Builder, operator: Operator) -> Tensor | None:
    parts, axis = operator.sources, operator.options["axis"]
    groups = [parts[start : start + _MOST_JOINED] for start in range(0, len(parts), _MOST_JOINED)]
    return t.concat([t.concat(group, axis) for group in groups], axis) if len(groups) > 1 else None


def _repeat(t: Builder, operator: Operator) -> Tensor | None:
    if not _is_slow(t, operator):
        return None
    x = operator.sources[0]
    for axis, (size, wanted) in enumerate(zip(t.fixed(x.shape), t.fixed(operator.outputs[0].shape), strict=True)):
        while size < wanted:
            more = min(size, wanted - size)
            x, size = t.concat([x, _cut(t, x, axis, 0, more)], axis), size + more
    return x


def _pad(t: Builder, operator: Operator) -> Tensor | None:
    """The kernel takes four axes."""
    x, widths, *fill = operator.sources
    if len(x.shape) <= _MOST_AXES:
        return None
    for axis, (front, back) in enumerate(np.asarray(widths.data).tolist()):
        if front or back:
            blocks, size = _as_blocks(t, x, axis), t.fixed(x.shape)[axis] + front + back
            inputs = [blocks, t.indices([(0, 0), (front, back), (0, 0)]), *fill]
            padded = t.add(operator.kind, inputs, (blocks.shape[0], size, blocks.shape[2]))
            x = t.reshape(padded, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return x


def _mirror_pad(t: Builder, operator: Operator) -> Tensor | None:
    if t.dialect.takes(operator):
        return None
    x, widths = operator.sources
    for axis, (size, width) in enumerate(zip(t.fixed(x.shape), np.asarray(widths.data), strict=True)):
        x = t.gather(x, t.indices(np.pad(np.arange(size), width, "reflect")), axis) if width.any() else x
    return x


def _gather(t: Builder, operator: Operator) -> Tensor | None:
    (x, indices), axis = operator.sources, operator.options["axis"]
    if indices.data is not None and _is_slow(t, operator) and (y := _picked(t, x, indices.data.ravel(), axis)):
        return t.reshape(y, operator.outputs[0].shape)
    if x.data is None or x.dtype != np.int16:
        return None
    # Only bytes can be looked up, so each entry is put together from two.
    high, low = (x.data >> 8).astype(np.int8), ((x.data & 255) - 128).astype(np.int8)
    upper, lower = (t.cast(t.gather(t.constant(part, role="table"), indices, axis), INDEX) for part in (high, low))
    total = t.binary("ADD", t.binary("ADD", t.binary("MUL", upper, [256]), lower), [128])
    return t.add("CAST", [total], total.shape, x.grid or x.dtype)


def _picked(t: Builder, x: Tensor, picks: Array, axis: int) -> Tensor | None:
    size = t.fixed(x.shape)[axis]
    if not picks.size:
        return None
    if picks.size > size and np.array_equal(picks, np.arange(size).repeat(picks.size // size)):
        blocks = _as_blocks(t, x, axis)
        return t.concat([blocks] * (picks.size // size), 2)
    runs = np.split(picks, np.flatnonzero(np.diff(picks) != 1) + 1)
    if len(runs) > _MOST_SLICES:
        return None
    ends = [(int(run[0]), int(run[-1]) + 1) for run in runs]
    parts = {each: _cut(t, x, axis, *each) for each in dict.fromkeys(ends)}
    return t.concat([parts[each] for each in ends], axis)


def _extreme(t: Builder, operator: Operator) -> Tensor | None:
    """Of two halves again and again. They overlap where the size is odd."""
    if t.dialect.takes(operator):
        return None
    x, kind = operator.sources[0], "MAXIMUM" if operator.kind == "REDUCE_MAX" else "MINIMUM"
    for axis in np.asarray(operator.sources[1].data).tolist():
        while (size := t.fixed(x.shape)[axis]) > 1:
            x = t.binary(kind, _cut(t, x, axis, 0, size - size // 2), _cut(t, x, axis, size // 2, size))
    return t.reshape(x, operator.outputs[0].shape)


def _mean(t: Builder, operator: Operator) -> Tensor | None:
    """The NPU takes that of height and width, in a batch of one."""
    x, y, axes = operator.sources[0], operator.outputs[0], np.asarray(operator.sources[1].data).tolist()
    sizes, last = t.fixed(x.shape), len(x.shape) - 1
    if not t.dialect.for_npu or (last == 3 and sizes[0] == 1 and last not in axes and 0 not in axes):
        return None
    count, kept = math.prod(sizes[axis] for axis in axes), [axis for axis in range(last + 1) if axis not in axes]
    if axes == list(range(axes[0], axes[-1] + 1)) and count < _LONGEST_MEAN:
        image, places = t.reshape(x, (1, math.prod(sizes[: axes[0]]), count, math.prod(sizes[axes[-1] + 1 :]))), [2]
    else:
        shape = 1, count // sizes[axes[-1]], sizes[axes[-1]], math.prod(sizes) // count
        image, places = t.place(View.of(x), [*axes, *kept], shape), [1, 2]
    return t.reshape(t.reduce("MEAN", image, places, y.grid), y.shape)


def _strided_slice(t: Builder, operator: Operator) -> Tensor | None:
    """The NPU steps forward, along height and width. The kernel takes four axes."""
    x, (starts, stops, steps) = operator.sources[0], (np.asarray(each.data).tolist() for each in operator.sources[1:])
    on_image = len(steps) == 4 and min(steps) > 0 and steps[0] == steps[3] == 1
    if on_image or not (t.dialect.for_npu or len(steps) > _MOST_AXES):
        return None
    for axis, (size, step) in enumerate(zip(t.fixed(x.shape), steps, strict=True)):
        start, stop = (
            None if operator.options[mask] >> axis & 1 else ends[axis]
            for mask, ends in (("beginMask", starts), ("endMask", stops))
        )
        picks = range(size)[start:stop:step]
        if step < 2:
            x = x if picks == range(size) else t.gather(x, t.indices(picks), axis)
        else:
            blocks = _as_blocks(t, x, axis)
            image = t.slice(t.reshape(blocks, (1, *blocks.shape)), [slice(None), slice(None), slice(start, stop, step)])
            x = t.reshape(image, (*x.shape[:axis], len(picks), *x.shape[axis + 1 :]))
    return x


def _depth_and_space(t: Builder, operator: Operator) -> Tensor | None:
    if not _is_slow(t, operator):
        return None
    x, y, block = operator.sources[0], operator.outputs[0], operator.options["blockSize"]
    images, rows, columns, depth = t.fixed((x if operator.kind == "DEPTH_TO_SPACE" else y).shape)
    middle = (columns, block) if operator.kind == "DEPTH_TO_SPACE" else (block, columns)
    return t.reshape(t.transpose(t.reshape(x, (images * rows, *middle, depth // block)), (0, 2, 1, 3)), y.shape)


def _nearest(t: Builder, operator: Operator) -> Tensor | None:
    x, y, options = operator.sources[0], operator.outputs[0], operator.options
    placing = "align_corners" if "alignCorners" in options else "half_pixel" if options else "asymmetric"
    if not t.dialect.for_npu or npu_resizes(operator.kind, t.fixed(x.shape[1:3]), t.fixed(y.shape[1:3]), placing):
        return None
    for axis in (1, 2):
        x = t.gather(x, t.indices(kernel_picks(placing, *t.fixed([x.shape[axis], y.shape[axis]]))), axis)
    return x


def _transposed_conv(t: Builder, operator: Operator) -> Tensor | None:
    """The NPU takes strides of 1 and 2. Any other is a convolution of the input with zeros between its elements."""
    _, weight, x, bias = operator.sources
    y, options, strides = (
        operator.outputs[0],
        operator.options,
        (operator.options["strideH"], operator.options["strideW"]),
    )
    sizes, kernel, counts = (t.fixed(each.shape[1:3]) for each in (x, weight, y))
    same = options["padding"] == Padding.SAME
    usual = strides in ((1, 1), (2, 2)) or (strides == (1, 2) and sizes[0] == kernel[0] == 1)
    whole = [(size - 1) * stride + reach for size, stride, reach in zip(sizes, strides, kernel, strict=True)]
    covers = all(reach >= stride for reach, stride in zip(kernel, strides, strict=True))
    if not t.dialect.for_npu or x.grid is None or (usual and (same or (counts == whole and covers))):
        return None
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
        t.constant(np.flip(np.asarray(weight.data), (1, 2)), weight.grid, "weight"),
        bias,
    ]
    options = options | {"padding": int(Padding.VALID), "strideH": 1, "strideW": 1}
    return t.add("CONV_2D", inputs, y.shape, y.grid, **options)


_SUBSTITUTES: dict[str, Callable[[Builder, Operator], Tensor | None]] = {
    **dict.fromkeys(("BROADCAST_TO", "TILE"), _repeat),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), _depth_and_space),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), _extreme),
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    "CONCATENATION": _concatenation,
    "GATHER": _gather,
    "MEAN": _mean,
    "STRIDED_SLICE": _strided_slice,
    "MIRROR_PAD": _mirror_pad,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
    "TRANSPOSE_CONV": _transposed_conv,
}
