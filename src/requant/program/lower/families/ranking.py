"""TopK and NonMaxSuppression. Codes often tie, and as in ONNX the lower index then comes first."""

import itertools

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute, operand
from requant.program.ir import FLOAT, INDEX, Tensor
from requant.program.lower.families.reduction import innermost
from requant.program.lower.families.scatter import element_places, rows, true_places
from requant.program.lower.translation import Translation
from requant.program.ops import Kind
from requant.program.sizes import Size, smaller

_LONG = np.dtype(np.int64)


def _best(t: Translation, x: Tensor, count: Tensor, size: Size) -> list[Tensor]:
    """The largest values along the last axis, and their indices."""
    shape = (*x.shape[:-1], size)
    values, indices = t.add_many(Kind.TOP_K, [x, count], [shape, shape], x.grid or x.dtype)
    indices.dtype, indices.grid = INDEX, None
    return [values, indices]


def _top_k(t: Translation, node: ir.Node) -> None:
    view, axis = t.view(operand(node)), attribute(node, "axis", -1)
    # Its own grid, whatever follows: rounding first would make ties.
    x, order = innermost(t, view, axis)
    count, size = t.reshape(t.cast(t.place(t.view(node.inputs[1])), INDEX), ()), t.shape_of(node.outputs[0])[axis]
    if attribute(node, "largest", 1):
        values, indices = _best(t, x, count, size)
    else:
        keys = t.unary(Kind.NEG, x if x.is_float or x.dtype == _LONG else t.cast(x, INDEX))
        indices = _best(t, keys, count, size)[1]
        values = t.gather(rows(t, x, view.rank), element_places(t, x, indices, view.rank - 1), 0)
    t.give(node, values, order)
    t.give(node, t.cast(indices, _LONG), order, 1)


def _halves(t: Translation, boxes: Tensor) -> list[Tensor]:
    return [t.slice(boxes, [slice(None), slice(None), slice(at, at + 2)]) for at in (0, 2)]


def _with_areas(t: Translation, boxes: Tensor) -> Tensor:
    """The kernel keeps a box again and again unless it overlaps itself. One with no area overlaps no other, and so
    it may as well lie far from them all."""
    corner, opposite = _halves(t, boxes)
    area = t.reduce(Kind.REDUCE_PROD, t.binary(Kind.SUB, corner, opposite), [2])
    unit = t.binary(Kind.ADD, t.reduce(Kind.REDUCE_MAX, t.unary(Kind.ABS, boxes), [0, 1, 2]), 1)
    places = t.cast(t.reshape(t.positions(boxes, 1), (1, boxes.shape[1], 1)), FLOAT)
    apart = t.binary(Kind.MUL, t.binary(Kind.ADD, t.binary(Kind.MUL, places, (2, 0, 2, 0)), (2, 0, 3, 1)), unit)
    return t.select(t.binary(Kind.EQUAL, area, 0), apart, boxes)


def _non_max_suppression(t: Translation, node: ir.Node) -> None:
    """The kernel takes one class of one image, and breaks ties in no fixed order. So it gets the boxes best first,
    with ranks for scores."""
    boxes, scores = (t.place(t.operand(value, None)) for value in node.inputs[:2])
    images, classes = t.fixed(scores.shape[:2])
    most, overlap, least = (None if (a := t.literal(node, index)) is None else a.item() for index in (2, 3, 4))
    size, found = scores.shape[2], t.shape_of(node.outputs[0])[0]
    most = min(most or 0, size if isinstance(size, int) else np.iinfo(INDEX).max)
    if most <= 0:
        return t.give(node, t.constant(np.empty((0, 3), _LONG)), None)
    if attribute(node, "center_point_box"):
        centers, extents = _halves(t, boxes)
        halves = t.binary(Kind.MUL, extents, 0.5)
        boxes = t.concat([t.binary(Kind.SUB, centers, halves), t.binary(Kind.ADD, centers, halves)], 2)
    boxes = _with_areas(t, boxes)
    best, indices = _best(t, rows(t, scores, 2), t.size(scores, 2), size)
    ranks = t.cast(t.binary(Kind.SUB, t.size(scores, 2), t.positions(scores, 2)), FLOAT)
    passing = t.binary(Kind.GREATER, best, -np.inf if least is None else least)
    ranks = t.select(passing, ranks, t.like(0, ranks))
    # The kernel also drops a box whose overlap equals its limit, and takes no limit above 1.
    limit = t.constant(np.nextafter(np.float32(overlap or np.finfo(FLOAT).tiny), np.float32(1)))
    found_rows = []
    for row, (image, label) in enumerate(itertools.product(range(images), range(classes))):
        order, rank, own = (t.gather(x, t.indices(at), 0) for x, at in ((indices, row), (ranks, row), (boxes, image)))
        room = t.indices(most) if isinstance(size, int) else t.binary(Kind.MINIMUM, t.size(scores, 2), most)
        inputs = [t.gather(own, order, 0), rank, room, limit, t.like(0.5, rank)]
        slots = most if isinstance(size, int) else smaller(size, most)
        kept, count = t.add_many(Kind.NON_MAX_SUPPRESSION, inputs, [(slots,), ()], INDEX)
        # It fills the rest with zeros. Each row is the image, the class, the box, and whether the row counts.
        valid = t.cast(t.binary(Kind.LESS, t.positions(kept, 0), count), INDEX)
        columns = [(t.gather(order, kept, 0), (0, 0, 1, 0)), (valid, (0, 0, 0, 1))]
        box, flag = (t.binary(Kind.MUL, t.reshape(x, (slots, 1)), unit) for x, unit in columns)
        found_rows.append(t.binary(Kind.ADD, t.binary(Kind.ADD, box, flag), (image, label, 0, 0)))
    table = t.concat(found_rows, 0)
    counted = t.binary(Kind.EQUAL, t.gather(table, t.indices(3), 1), 1)
    places = t.reshape(true_places(t, counted, found), (found,))
    t.give(node, t.cast(t.gather(t.slice(table, [slice(None), slice(0, 3)]), places, 0), _LONG), None)


TABLE = {"TopK": _top_k, "NonMaxSuppression": _non_max_suppression}
