"""The forms that CMSIS-NN computes wrongly or refuses, and others with the same result.

On a Cortex-M, its kernels take the place of the reference kernels that verification runs.
"""

import math

import numpy as np

from requant.backends.tflite.encoding import crops_to_same
from requant.program.builder import Builder
from requant.program.ir import Operator, Tensor
from requant.program.layout import ordered
from requant.program.ops import Conv, Kind, Transpose, TransposedConv, Window
from requant.program.substitute import Substitute, op_as

MOST_AXES = 4
_FEW_CHANNELS = 16
"""Up to here, or with a stride over 2, the int8 TRANSPOSE_CONV sums its rows in a ring buffer."""
_ON_PAIRS = (Kind.ADD, Kind.SUB, Kind.MUL, Kind.MAXIMUM, Kind.MINIMUM)


def fault_of(operator: Operator) -> str:
    """What CMSIS-NN lacks for the operator, or nothing."""
    kind, x, count = operator.kind, operator.inputs[0], len(operator.outputs[0].shape)
    if kind == Kind.TRANSPOSED_CONV:
        return "kernel that is right with this padding" if x.dtype == np.int8 and _misplaces_rows(operator) else ""
    if kind == Kind.CONV:
        return "groups at 16 bits" if x.dtype == np.int16 and x.shape[3] != operator.inputs[1].shape[3] else ""
    if kind == Kind.DENSE and _has_wide_channels(operator):
        return "scale for each channel at 16 bits"
    if kind == Kind.DENSE and count < 2:
        return "kernel for one axis"
    limited = kind in (Kind.DENSE, Kind.MATMUL, Kind.TRANSPOSE, *_ON_PAIRS)
    return f"kernel for {count} axes" if limited and count > MOST_AXES else ""


def _has_wide_channels(layer: Operator) -> bool:
    grid = layer.inputs[1].grid
    return layer.inputs[0].dtype == np.int16 and grid is not None and not grid.per_tensor


def _misplaces_rows(operator: Operator) -> bool:
    """The ring buffer drops whole strides at the top. With no padding, it writes as many rows as its taps reach."""
    (x, weight, *_), op = operator.inputs, op_as(operator, TransposedConv)
    if crops_to_same(op, weight.shape):
        return (x.sizes[3] <= _FEW_CHANNELS or max(op.strides) > 2) and op.crops[0][0] % op.strides[0] != 0
    spans = zip(x.sizes[1:3], weight.sizes[1:3], op.strides, strict=True)
    return operator.outputs[0].sizes[1:3] != tuple((size - 1) * step + max(taps, step) for size, taps, step in spans)


def _uncropped(t: Builder, operator: Operator) -> Tensor:
    """The whole result, and a slice of it. Taps of zero reach the rows that hold only the bias."""
    (x, weight, bias, _), y, op = operator.inputs, operator.outputs[0], op_as(operator, TransposedConv)
    fronts, starts = np.array(op.crops)[:, 0], (np.array(x.sizes[1:3]) - 1) * op.strides
    taps = np.max([weight.sizes[1:3], op.strides, fronts + y.sizes[1:3] - starts], axis=0)
    more = [(0, 0), *((0, int(count)) for count in taps - weight.sizes[1:3]), (0, 0)]
    shape = (y.sizes[0], *(starts + taps).tolist(), y.sizes[3])
    inputs = [x, t.constant(np.pad(weight.data, more), weight.grid, "weight"), bias, t.indices(shape)]
    whole = t.add(TransposedConv(op.strides, ((0, 0), (0, 0))), inputs, shape, y.grid)
    cuts = (slice(front, front + count) for front, count in zip(fronts.tolist(), y.sizes[1:3], strict=True))
    return t.slice(whole, [slice(None), *cuts])


def _by_group(t: Builder, operator: Operator) -> Tensor:
    (x, weight, bias), y = operator.inputs, operator.outputs[0]
    width = weight.sizes[3]
    count, parts = y.sizes[3] * width // x.sizes[3], []
    for group in range(x.sizes[3] // width):
        source = t.slice(x, [*[slice(None)] * 3, slice(group * width, (group + 1) * width)])
        own = [_channels(t, each, slice(group * count, (group + 1) * count)) for each in (weight, bias)]
        parts.append(t.add(operator.op, [source, *own], (*y.shape[:3], count), y.grid))
    return t.concat(parts, 3)


def _channels(t: Builder, constant: Tensor, cut: slice) -> Tensor:
    grid = constant.grid and constant.grid.of_channels(cut)
    return t.constant(constant.data[cut], grid, "weight" if constant.shape[1:] else "bias")


def _dense(t: Builder, operator: Operator) -> Tensor:
    """On rows. A 1x1 convolution has a scale for each channel at both widths."""
    (x, weight, bias), y = operator.inputs, operator.outputs[0]
    (outputs, inputs), rows = weight.sizes, math.prod(x.sizes[:-1])
    if not _has_wide_channels(operator):
        made = t.add(Kind.DENSE, [t.reshape(x, (rows, inputs)), weight, bias], (rows, outputs), y.grid)
    else:
        operands = [t.reshape(x, (1, rows, 1, inputs)), t.reshape(weight, (outputs, 1, 1, inputs)), bias]
        made = t.add(Conv(Kind.CONV, Window()), operands, (1, rows, 1, outputs), y.grid)
    return t.reshape(made, y.shape)


def _leading_axes_merged(t: Builder, operator: Operator) -> Tensor:
    """An operand that is broadcast along only some of them is repeated first."""
    y = operator.outputs[0]
    count, operands = len(y.shape) - MOST_AXES + 1, []
    for x in operator.inputs:
        sizes = (1,) * (len(y.shape) - len(x.shape)) + x.sizes
        x, wanted = t.reshape(x, sizes), (*y.sizes[:count], *sizes[count:])
        if math.prod(sizes[:count]) > 1 and sizes != wanted:
            repeated = np.broadcast_to(x.data, wanted) if x.is_constant else None
            x = (
                t.add(Kind.BROADCAST, [x, t.indices(wanted)], wanted)
                if repeated is None
                else t.constant(repeated, x.grid)
            )
        operands.append(t.reshape(x, (math.prod(x.sizes[:count]), *sizes[count:])))
    merged = t.add(operator.op, operands, (math.prod(y.sizes[:count]), *y.sizes[count:]), y.grid or y.dtype)
    return t.reshape(merged, y.shape)


def _in_swaps(t: Builder, operator: Operator) -> Tensor:
    """Each step brings one run of axes to its place, in front of those that it passes."""
    x, perm = operator.inputs[0], op_as(operator, Transpose).perm
    sizes, order = x.sizes, list(range(len(perm)))
    for place, axis in enumerate(perm):
        start = stop = order.index(axis)
        while stop < len(order) and order[stop] == perm[place + stop - start]:
            stop += 1
        blocks = order[:place], order[place:start], order[start:stop], order[stop:]
        shape = [math.prod(map(int, ordered(sizes, block))) for block in blocks]
        if min(shape[1:3]) > 1:
            x = t.transpose(t.reshape(x, shape), (0, 2, 1, 3))
        order = [*blocks[0], *blocks[2], *blocks[1], *blocks[3]]
    return t.reshape(x, operator.outputs[0].shape)


_REMEDIES: dict[Kind, Substitute] = {
    **dict.fromkeys((Kind.MATMUL, *_ON_PAIRS), _leading_axes_merged),
    Kind.CONV: _by_group,
    Kind.DENSE: _dense,
    Kind.TRANSPOSE: _in_swaps,
    Kind.TRANSPOSED_CONV: _uncropped,
}
FAULTY_KINDS = tuple(_REMEDIES)


def avoid_fault(t: Builder, operator: Operator) -> Tensor | list[Tensor] | None:
    return _REMEDIES[operator.kind](t, operator) if fault_of(operator) else None
