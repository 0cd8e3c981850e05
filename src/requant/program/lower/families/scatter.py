"""Ops that address single elements or rows. Their indices become positions in a flattened tensor."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute, op_of, operand
from requant.program.ir import INDEX, Tensor
from requant.program.lower.translation import Translation, Translator
from requant.program.ops import SEGMENTS, Kind
from requant.program.sizes import Size, product

_REDUCTIONS = {"add": Kind.ADD, "mul": Kind.MUL, "max": Kind.MAXIMUM, "min": Kind.MINIMUM}


def _indices(t: Translation, node: ir.Node) -> Tensor:
    return t.cast(t.place(t.view(node.inputs[1])), INDEX)


def _along(t: Translation, x: Tensor, axis: int, rank: int) -> Tensor:
    """The positions on one axis of `x`, shaped to broadcast against `rank` axes."""
    return t.reshape(t.positions(x, axis), (x.shape[axis], *[1] * (rank - axis - 1)))


def _flat(t: Translation, data: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """From a coordinate on each leading axis, to the position once those axes are one."""

    def join(total: Tensor, axis: int) -> Tensor:
        return t.binary(Kind.ADD, t.binary(Kind.MUL, total, t.size(data, axis)), coordinates[axis])

    return reduce(join, range(1, len(coordinates)), coordinates[0])


def element_places(t: Translation, data: Tensor, indices: Tensor, axis: int) -> Tensor:
    rank, given = len(data.shape), t.binary(Kind.FLOOR_MOD, indices, t.size(data, axis))
    return _flat(t, data, [given if at == axis else _along(t, indices, at, rank) for at in range(rank)])


def _row_places(t: Translation, data: Tensor, indices: Tensor, batch: int) -> tuple[Tensor, int]:
    """The rows that the indices address, and how many axes of the data they span."""
    (depth,), rank = t.fixed(indices.shape[-1:]), len(indices.shape) - 1
    coordinates = [_along(t, indices, axis, rank) for axis in range(batch)]
    for at in range(depth):
        column = t.slice(indices, [*[slice(None)] * rank, slice(at, at + 1)]) if depth > 1 else indices
        coordinates.append(t.binary(Kind.FLOOR_MOD, t.reshape(column, indices.shape[:-1]), t.size(data, batch + at)))
    return _flat(t, data, coordinates), batch + depth


def _places(t: Translation, node: ir.Node, data: Tensor) -> tuple[Tensor, int]:
    if op_of(node).endswith("ND"):
        return _row_places(t, data, _indices(t, node), attribute(node, "batch_dims", 0))
    return element_places(t, data, _indices(t, node), attribute(node, "axis", 0) % len(data.shape)), len(data.shape)


def rows(t: Translation, x: Tensor, count: int) -> Tensor:
    """With the first `count` axes as one."""
    return t.reshape(x, (product(x.shape[:count]), *x.shape[count:]))


def _gather(t: Translation, node: ir.Node) -> None:
    data = t.place(t.shared(Kind.GATHER, operand(node))[0])
    places, count = _places(t, node, data)
    t.give(node, t.gather(rows(t, data, count), places, 0), None)


def _scatter(t: Translation, node: ir.Node) -> None:
    kind, values = _REDUCTIONS.get(attribute(node, "reduction", "none")), (operand(node), operand(node, 2))
    views = t.shared(Kind.GATHER, *values) if kind is None else [t.operand(value, None) for value in values]
    data, updates = map(t.place, views)
    places, count = _places(t, node, data)
    old, new = rows(t, data, count), rows(t, updates, len(places.shape))
    places, total = rows(t, places, len(places.shape)), t.size(old, 0)
    if kind is not None:
        old, new = (x if x.is_float else t.cast(x, INDEX) for x in (old, new))
        result = t.binary(kind, old, t.add(SEGMENTS[kind], [new, places, total], old.shape))
        return t.give(node, t.reshape(t.cast(result, data.dtype), data.shape), None)
    # Each row is picked from the old ones followed by the new ones, and so stays on codes.
    sources, fresh = t.positions(old, 0), t.binary(Kind.ADD, t.positions(new, 0), total)
    if sources.is_constant and fresh.is_constant and places.is_constant:
        np.put(picks := sources.data.copy(), places.data, fresh.data)
        sources = t.indices(picks)
    else:
        sources = t.binary(Kind.MAXIMUM, sources, t.add(SEGMENTS[Kind.MAXIMUM], [fresh, places, total], sources.shape))
    t.give(node, t.reshape(t.gather(t.concat([old, new], 0), sources, 0), data.shape), None)


def _one_hot(t: Translation, node: ir.Node) -> None:
    """An index that is out of range matches no position."""
    view, depth = t.operand(operand(node), None), int(np.asarray(t.literal(node, 1)).item())
    axis, x = attribute(node, "axis", -1) % (view.rank + 1), t.cast(t.place(view), INDEX)
    x = t.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
    ramp = np.arange(depth).reshape(-1, *[1] * (view.rank - axis))
    from_end = t.binary(Kind.MUL, t.cast(t.binary(Kind.LESS, x, [0]), INDEX), [depth])
    hot = t.binary(Kind.EQUAL, t.binary(Kind.ADD, x, from_end), ramp)
    values = t.place(t.shared(Kind.GATHER, operand(node, 2))[0])
    t.give(node, t.gather(values, t.cast(hot, INDEX), 0), None)


def true_places(t: Translation, mask: Tensor, count: Size) -> Tensor:
    """The coordinates of the elements that are true, one row each."""
    return t.add(Kind.NON_ZERO, [mask], (count, len(mask.shape)), np.dtype(np.int64))


def _non_zero(t: Translation, node: ir.Node) -> None:
    x = t.place(t.operand(operand(node), None))
    if not x.shape:
        raise t.unsupported("its input is a scalar")
    found = true_places(t, t.cast(x, np.dtype(bool)), t.shape_of(node.outputs[0])[1])
    t.give(node, found, (1, 0))


def _compress(t: Translation, node: ir.Node) -> None:
    x, axis = t.place(t.shared(Kind.GATHER, operand(node))[0]), attribute(node, "axis")
    x, axis = (rows(t, x, len(x.shape)), 0) if axis is None else (x, axis % len(x.shape))
    mask, count = t.place(t.view(node.inputs[1])), t.shape_of(node.outputs[0])[axis]
    kept = (
        t.reshape(true_places(t, mask, count), (count,))
        if not mask.is_constant
        else t.indices(np.flatnonzero(mask.data))
    )
    t.give(node, t.gather(x, kept, axis), None)


TABLE: dict[str, Translator] = {
    **dict.fromkeys(("GatherElements", "GatherND"), _gather),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    "OneHot": _one_hot,
    "NonZero": _non_zero,
    "Compress": _compress,
}
