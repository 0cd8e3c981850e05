"""Ops that a few simpler ones spell, and for which the standard has no function body that suits float32."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored
from requant.graph.nodes import attribute, dims, is_read, op_of, operand, rank, static_shape
from requant.grid import INT8, Grid
from requant.ops import rule_of
from requant.ops.depthwise import averaging_weights
from requant.ops.geometry import Window, as_conv_attributes, reduced_axes
from requant.ops.sampling import resize_places
from requant.passes.decompose.expansion import Expansion, Recipe, Results, sizes


def _positions(at: Expansion, x: ir.Value, axis: int) -> ir.Value:
    made = at.Range(np.int64(0), at.Squeeze(at.size(x, axis), [0]), np.int64(1))
    made.shape = ir.Shape([sizes(x)[axis]])
    return made


def _along(at: Expansion, vector: ir.Value, axis: int, count: int) -> ir.Value:
    return at.Unsqueeze(vector, list(range(1, count - axis))) if axis < count - 1 else vector


def _hardmax(node: ir.Node) -> Recipe | None:
    x, count = operand(node), rank(operand(node)) or 1
    axis = attribute(node, "axis", -1) % count

    def spell(at: Expansion) -> Results:
        best = at.Equal(at.ArgMax(x, axis=axis), _along(at, _positions(at, x, axis), axis, count))
        return [at.Cast(best, to=x.dtype)]

    return spell if x.shape is not None else None


def _triangle(node: ir.Node) -> Recipe | None:
    x = operand(node)

    def spell(at: Expansion) -> Results:
        distance = at.Sub(_positions(at, x, -1), at.Unsqueeze(_positions(at, x, -2), [1]))
        limit = node.inputs[1] if len(node.inputs) > 1 and node.inputs[1] is not None else 0
        inside = at["GreaterOrEqual" if attribute(node, "upper", 1) else "LessOrEqual"](distance, limit)
        return [at.Where(inside, x, at.number(0, x))]

    return spell if x.shape is not None else None


def _reverse_sequence(node: ir.Node) -> Recipe | None:
    x, count = operand(node), rank(operand(node)) or 0
    batch_first = [attribute(node, "batch_axis", 1), attribute(node, "time_axis", 0), *range(2, count)]

    def spell(at: Expansion) -> Results:
        lengths, steps = at.Unsqueeze(operand(node, 1), [1]), _positions(at, x, batch_first[1])
        sources = at.Where(at.Less(steps, lengths), at.Sub(at.Sub(lengths, 1), steps), steps)
        rows = at.transposed(x, batch_first)
        picked = at.GatherND(rows, at.Unsqueeze(sources, [2]), batch_dims=1)
        picked.shape = ir.Shape(sizes(rows))
        return [at.transposed(picked, batch_first)]

    return spell if count else None


def _log_sum(node: ir.Node) -> Recipe | None:
    x, axes, keep = operand(node), reduced_axes(node), attribute(node, "keepdims", 1)

    def spell(at: Expansion) -> Results:
        assert axes is not None
        if op_of(node) == "ReduceLogSum":
            return [at.Log(at.ReduceSum(x, axes, keepdims=keep) if axes else x)]
        if not axes:
            return [x]
        # The largest term is taken out, so that none overflows. It may itself be infinite.
        assert x.dtype is not None
        limit = x.dtype.max
        largest = at.Clip(at.reduce("ReduceMax", x, axes), -limit, limit)
        total = at.Add(at.Log(at.ReduceSum(at.Exp(at.Sub(x, largest)), axes)), largest)
        return [total if keep else at.Squeeze(total, axes)]

    return spell if axes is not None and 0 not in (dims(x) or ()) else None


def _lp_pool(node: ir.Node) -> Recipe | None:
    x, power, shape = operand(node), attribute(node, "p", 2), dims(operand(node)) or [None] * 2

    def spell(at: Expansion) -> Results:
        assert x.dtype is not None and shape[1] is not None
        terms = at.Mul(x, x) if power == 2 else at.Pow(at.Abs(x), power)
        if op_of(node) == "GlobalLpPool":
            total = at.ReduceSum(terms, list(range(2, len(shape))))
        else:
            ones = np.ones((shape[1], 1, *Window.of(node).kernel), x.dtype.numpy())
            window = {name: attr for name, attr in as_conv_attributes(node).items() if name != "p"}
            total = at.Conv(terms, ones, group=shape[1], **window)
        return [at.Sqrt(total) if power == 2 else at.Pow(total, 1 / power)]

    return spell if shape[1] is not None and not attribute(node, "ceil_mode") else None


def cropped_average(node: ir.Node) -> Recipe | None:
    """An AveragePool whose padding is negative, as one on the part of the input that it reads."""
    x, window = operand(node), Window.of(node)
    spatial = enumerate((dims(x) or ())[2:])
    skips = {axis: (skip, size) for axis, size in spatial if size and (skip := window.skipped(axis, size))}

    def spell(at: Expansion) -> Results:
        part = x
        for axis, (skip, size) in skips.items():
            last = (size - 1) // window.strides[axis] * window.strides[axis]
            part = at.cut(part, axis + 2, skip, skip + last + window.reaches[axis])
        return [at.AveragePool(part, **node.attributes)]

    return spell if skips else None


def max_of_taps(node: ir.Node) -> Recipe | None:
    """Along each axis in turn, the Max of a Slice for each tap. A tap in the padding reads another of its window."""
    x, window = operand(node), Window.of(node)
    before, after = dims(x), dims(node.outputs[0])
    if any(map(is_read, node.outputs[1:])) or not before or not after or None in before[2:] + after[2:]:
        return None
    taps = []
    for axis, (size, count) in enumerate(zip(before[2:], after[2:], strict=True)):
        assert size is not None and count is not None
        starts = np.arange(count) * window.strides[axis] - window.padding(axis, size)[0]
        places = np.add.outer(np.arange(window.kernel[axis]) * window.dilations[axis], starts)
        inside = (places >= 0) & (places < size)
        if not inside.any(0).all():
            return None
        taps.append(np.where(inside, places, places[inside.argmax(0), np.arange(count)]))

    def spell(at: Expansion) -> Results:
        y = x
        for axis, places in enumerate(taps, 2):
            y = reduce(at.Max, [picked(at, y, axis, row) for row in places])
        return [y]

    return spell


def _average_of_taps(node: ir.Node) -> Recipe | None:
    """A depthwise Conv, and a factor for the windows that count fewer elements."""
    x, window, before, after = (
        operand(node),
        Window.of(node),
        static_shape(operand(node)),
        static_shape(node.outputs[0]),
    )
    if before is None or after is None or x.dtype is None:
        return None
    spans, real = list(enumerate(zip(before[2:], after[2:], strict=True))), x.dtype.numpy()
    divisors = reduce(np.multiply.outer, [window.divisors(axis, *span) for axis, span in spans])
    fronts = [window.padding(axis, size)[0] for axis, (size, _) in spans]
    backs = [
        max((count - 1) * window.strides[axis] + window.reaches[axis] - size - fronts[axis], 0)
        for axis, (size, count) in spans
    ]

    def spell(at: Expansion) -> Results:
        ones = Stored(
            ir.Tensor(averaging_weights(before[1], window)[0] * 64), Grid.of(INT8, real.type(1 / 64 / divisors.max()))
        )
        weight, steps = at.edit.stored(ones, node, f"{at.hint}_ones"), {"strides": window.strides}
        y = at.Conv(x, weight, group=before[1], pads=[*fronts, *backs], dilations=window.dilations, **steps)
        return [y if divisors.min() == divisors.max() else at.Mul(y, (divisors.max() / divisors).astype(real))]

    return spell if divisors.min() else None


def _resampled(node: ir.Node) -> Recipe | None:
    """A nearest or linear Resize, along one axis after another."""
    x, places = operand(node), resize_places(node)

    def spell(at: Expansion) -> Results:
        assert places is not None and x.dtype is not None
        y = x
        for axis, row in places.items():
            below, shares = (
                np.floor(row),
                (row % 1).astype(x.dtype.numpy()).reshape(-1, *[1] * (len(sizes(x)) - axis - 1)),
            )
            lower = picked(at, y, axis, below)
            y = (
                at.Add(at.Mul(lower, 1 - shares), at.Mul(picked(at, y, axis, np.ceil(row)), shares))
                if shares.any()
                else lower
            )
        return [y]

    return spell if places is not None and attribute(node, "mode", "nearest") != "cubic" else None


def norm_of_rows(node: ir.Node) -> Recipe | None:
    """With the axes that it normalizes as one."""
    x, shape = operand(node), static_shape(operand(node))
    first = attribute(node, "axis", -1) % len(shape or [1])
    parameters = [value for value in node.inputs[1:] if value is not None]

    def spell(at: Expansion) -> Results:
        assert shape is not None
        rows, flat = at.Reshape(x, [*shape[:first], -1]), (at.Reshape(value, [-1]) for value in parameters)
        return [at.Reshape(at[op_of(node)](rows, *flat, **{**node.attributes, "axis": -1}), list(shape))]

    whole = shape is not None and all(static_shape(value) == shape[first:] for value in parameters)
    return spell if whole and not any(map(is_read, node.outputs[1:])) else None


def picked(at: Expansion, x: ir.Value, axis: int, places: np.ndarray) -> ir.Value:
    """A Slice where the places are evenly spaced, and else a Gather."""
    steps = np.unique(np.diff(places))
    if steps.size > 1 or (steps <= 0).any():
        return at.Gather(x, places.astype(np.int64), axis=axis)
    return at.cut(x, axis, int(places[0]), int(places[-1]) + 1, int(steps.max(initial=1)))


def _dropout(node: ir.Node) -> Recipe | None:
    """Outside training, its mask is all true."""
    x, shape = operand(node), static_shape(operand(node))

    def spell(at: Expansion) -> Results:
        mask = at.Expand(np.array(True), at.Shape(x))
        mask.shape = mask.shape if shape is not None else x.shape
        return [x, mask]

    return spell if rule_of(node).commutes and any(map(is_read, node.outputs[1:])) else None


def _size(node: ir.Node) -> Recipe | None:
    x, count = operand(node), rank(operand(node))

    def spell(at: Expansion) -> Results:
        return [at.Squeeze(reduce(at.Mul, [at.size(x, axis) for axis in range(count or 0)]), [0])]

    return spell if count else None


FORMULAS: dict[str, Callable[[ir.Node], Recipe | None]] = {
    "AveragePool": lambda node: cropped_average(node) or _average_of_taps(node),
    "Dropout": _dropout,
    "GlobalLpPool": _lp_pool,
    "Hardmax": _hardmax,
    "LpPool": _lp_pool,
    "MaxPool": max_of_taps,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum,
    "Resize": _resampled,
    "ReverseSequence": _reverse_sequence,
    "Size": _size,
    "Trilu": _triangle,
}
