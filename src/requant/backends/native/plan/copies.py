"""Reshapes, transposes, slices, broadcasts and concatenations, as copies with strides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from requant.backends.native.plan.groups import Group, keeps_bytes
from requant.backends.native.plan.places import Places
from requant.backends.native.plan.steps import Operand, Step, Struct
from requant.program.ir import Operator, Tensor
from requant.program.ops import OnAxis, Slice, Transpose

_PART_BYTES = 1 << 15


class _Axis(NamedTuple):
    size: int
    source: int
    target: int
    """The two strides, in bytes."""


def copy_steps(group: Group, places: Places) -> Iterator[Step]:
    operator, op = group.first, group.first.op
    result, target = operator.outputs[0], places.operand(operator.outputs[0])
    to = _strides(result, target)
    for position, x in enumerate(operator.inputs if isinstance(op, OnAxis) else operator.inputs[:1]):
        source, sizes = places.operand(x), result.sizes
        strides = _strides(x, source)
        if isinstance(op, OnAxis):
            sizes = x.sizes
        elif isinstance(op, Transpose):
            strides = [strides[axis] for axis in op.perm]
        elif isinstance(op, Slice):
            ranges = [(range(size)[cut], stride) for size, cut, stride in zip(x.sizes, op.cuts, strides, strict=True)]
            source = replace(source, offset=source.offset + sum(kept.start * stride for kept, stride in ranges))
            strides = [kept.step * stride for kept, stride in ranges]
        elif keeps_bytes(operator):
            strides = to
        else:
            strides = [0 if size == 1 else stride for size, stride in zip(x.sizes, strides, strict=True)]
        if x.size and not places.is_view(group, position):
            yield _copy(operator, source, target, list(map(_Axis, sizes, strides, to)))
        if isinstance(op, OnAxis):
            target = replace(target, offset=target.offset + x.sizes[op.axis] * to[op.axis])


def _strides(x: Tensor, operand: Operand) -> list[int]:
    outer = [math.prod(x.sizes[axis + 1 : -1]) * operand.pitch for axis in range(len(x.shape) - 1)]
    return [*outer, operand.step][: len(x.shape)]


def _copy(operator: Operator, source: Operand, target: Operand, given: Sequence[_Axis]) -> Step:
    axes, size = list[_Axis](), target.step
    for axis in (axis for axis in given if axis.size > 1):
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
    row_bytes = math.prod(sizes[1:]) * size
    band = max(_PART_BYTES // row_bytes, 64 if len(axes) == 2 else 1)
    return Step(operator.node, operator.node_type, "copy", settings, [source], target, rows=sizes[0], band=band)
