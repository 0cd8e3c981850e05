"""Reshapes, transposes, slices, broadcasts and concatenations, as copies with strides."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from requant.backends.native.plan.groups import Group, keeps_bytes
from requant.backends.native.plan.places import Places, slice_starts
from requant.backends.native.plan.steps import Operand, Step, Struct
from requant.program.ir import Operator, Tensor
from requant.program.ops import OnAxis, Slice, Transpose
from requant.program.sizes import Size, flag, larger, product

_PART_BYTES = 1 << 15


class _Axis(NamedTuple):
    size: Size
    source: Size
    target: Size
    """The two strides, in bytes."""


def copy_steps(group: Group, places: Places) -> Iterator[Step]:
    operator, op = group.first, group.first.op
    result, target = operator.outputs[0], places.operand(operator.outputs[0])
    to = strides_of(result, target)
    for position, x in enumerate(operator.inputs if isinstance(op, OnAxis) else operator.inputs[:1]):
        source, sizes = places.operand(x), result.shape
        strides = strides_of(x, source)
        if isinstance(op, OnAxis):
            sizes = x.shape
        elif isinstance(op, Transpose):
            strides = [strides[axis] for axis in op.perm]
        elif isinstance(op, Slice):
            ways = list(zip(slice_starts(operator), strides, strict=True))
            source = replace(source, offset=source.offset + sum(start * stride for (start, _), stride in ways))
            strides = [step * stride for (_, step), stride in ways]
        elif keeps_bytes(operator):
            strides = to
        else:
            spans = zip(x.shape, sizes, strides, strict=True)
            strides = [stride if size == full != 1 else stride * flag(size - 1) for size, full, stride in spans]
        if x.count and not places.is_view(group, position):
            yield _copy(operator, source, target, list(map(_Axis, sizes, strides, to)))
        if isinstance(op, OnAxis):
            target = replace(target, offset=target.offset + x.shape[op.axis] * to[op.axis])


def strides_of(x: Tensor, operand: Operand) -> list[Size]:
    outer = [product(x.shape[axis + 1 : -1]) * operand.pitch for axis in range(len(x.shape) - 1)]
    return [*outer, operand.step][: len(x.shape)]


def _copy(operator: Operator, source: Operand, target: Operand, given: Sequence[_Axis]) -> Step:
    axes = list[_Axis]()
    size: Size = target.step
    for axis in (axis for axis in given if axis.size != 1):
        if axes and axes[-1][1:] == (axis.size * axis.source, axis.size * axis.target):
            axis = axis._replace(size=axes.pop().size * axis.size)
        axes.append(axis)
    if axes and axes[-1][1:] == (size, size):
        size *= axes.pop().size
    # The last two axes are those along which the source and the target are dense, as a transpose wants them.
    axes[:-1] = sorted(axes[:-1], key=lambda axis: axis.source == size)
    if len(axes) == 1 and axes[0][1:] == (2, 1):  # the kernel for every second byte runs along the last axis
        axes.insert(0, _Axis(1, 0, 0))
    axes = [*axes, _Axis(1, 0, 0), _Axis(1, 0, 0)][: max(len(axes), 2)]
    sizes, sources, targets = map(list, zip(*axes, strict=True))
    settings = Struct("rq_strides", {"rank": len(axes), "bytes": size, "sizes": sizes, "from": sources, "to": targets})
    row_bytes = product(sizes[1:]) * size
    band = larger(_PART_BYTES // larger(row_bytes, 1), 64 if len(axes) == 2 else 1)
    return Step(
        operator.node,
        operator.node_type,
        "copy",
        settings,
        [source],
        target,
        images=flag(row_bytes),
        rows=sizes[0],
        band=band,
    )
