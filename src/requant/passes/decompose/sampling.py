"""Ops that read an image at places which are computed at run time: Gathers of pixels, and their weighted sum."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import attribute, dims, operand, optional_operand
from requant.ops.geometry import Window
from requant.passes.decompose.expansion import Expansion, Recipe, Results

_Tap = tuple[ir.Value, ir.Value | None]
"""Whole places along an axis, and their weights unless those are 1."""
_CUBIC = -0.75


def grid_sample(node: ir.Node) -> Recipe | None:
    x, grid = operand(node), operand(node, 1)
    image, points = dims(x) or [None] * 2, dims(grid) or [None] * 2
    if None in image[1:] or None in points[1:]:
        return None
    (channels, *extents), counts = (int(n or 0) for n in image[1:]), [int(n or 0) for n in points[1:-1]]
    mode, padding = attribute(node, "mode", "linear").removeprefix("bi"), attribute(node, "padding_mode", "zeros")
    corners = bool(attribute(node, "align_corners"))

    def taps_along(at: Expansion, share: ir.Value, size: int) -> list[_Tap]:
        doubled = at.Mul(at.Add(share, 1), size - corners)
        taps = _taps(at, at.Mul(doubled if corners else at.Sub(doubled, 1), 0.5), mode)
        if padding == "zeros":
            return [_zero_outside(at, tap, size) for tap in taps]
        moved = (_reflected(at, place, size, corners) if padding == "reflection" else place for place, _ in taps)
        return [(at.Clip(place, 0, size - 1), weight) for place, (_, weight) in zip(moved, taps, strict=True)]

    def spell(at: Expansion) -> Results:
        flat, last = at.Reshape(grid, [0, math.prod(counts), len(extents)]), len(extents) - 1
        taps = [taps_along(at, at.cut(flat, 2, last - axis, last - axis + 1), n) for axis, n in enumerate(extents)]
        y = at.Transpose(_sampled(at, x, channels, extents, taps), perm=[0, 2, 1])
        return [at.Reshape(y, [0, channels, *counts])]

    return spell


def deformable_conv(node: ir.Node) -> Recipe | None:
    """Each tap of each window is sampled into a channel, which a 1x1 Conv reads."""
    x, offsets, mask = operand(node), operand(node, 2), optional_operand(node, 4)
    before, after, weight = dims(x) or [None] * 2, dims(offsets) or [None] * 3, values_of(operand(node, 1))
    if None in before[1:] or None in after[2:] or weight is None:
        return None
    (channels, *extents), counts = (int(n or 0) for n in before[1:]), [int(n or 0) for n in after[2:]]
    window, groups, rank = Window.of(node), attribute(node, "offset_group", 1), len(extents)
    taps, windows = math.prod(window.kernel), math.prod(counts)
    places = np.indices((*window.kernel, *counts)).reshape(2, rank, -1, 1)

    def spell(at: Expansion) -> Results:
        shifts, axes = at.Reshape(offsets, [-1, taps, rank, windows]), []
        for axis, size in enumerate(extents):
            usual = (
                places[0, axis] * window.dilations[axis] + places[1, axis] * window.strides[axis] - window.pads[axis]
            )
            shift = at.Reshape(at.cut(shifts, 2, axis, axis + 1), [-1, taps * windows, 1])
            axes.append([_zero_outside(at, tap, size) for tap in _taps(at, at.Add(shift, usual.astype(weight.dtype)))])
        images = at.Reshape(x, [-1, channels // groups, *extents])
        read = _sampled(at, images, channels // groups, extents, axes)
        read = read if mask is None else at.Mul(read, at.Reshape(mask, [-1, taps * windows, 1]))
        columns = at.Reshape(at.Transpose(read, perm=[0, 2, 1]), [-1, channels * taps, windows])
        flat = weight.reshape(len(weight), -1, 1)
        y = at.Conv(columns, flat, optional_operand(node, 3), group=attribute(node, "group", 1))
        return [at.Reshape(y, [-1, len(weight), *counts])]

    return spell


def _taps(at: Expansion, place: ir.Value, mode: str = "linear") -> list[_Tap]:
    if mode == "nearest":
        return [(at.Round(place), None)]
    below = at.Floor(place)
    past = at.Sub(place, below)
    rest = at.Sub(at.number(1, place), past)
    if mode == "linear":
        return [(below, rest), (at.Add(below, 1), past)]

    def near(gap: ir.Value) -> ir.Value:
        return at.Add(at.Mul(at.Mul(at.Sub(at.Mul(gap, _CUBIC + 2), _CUBIC + 3), gap), gap), 1)

    both = at.Mul(at.Mul(past, rest), _CUBIC)
    weights = at.Mul(both, rest), near(past), near(rest), at.Mul(both, past)
    return [(at.Add(below, step) if step else below, weight) for step, weight in enumerate(weights, -1)]


def _zero_outside(at: Expansion, tap: _Tap, size: int) -> _Tap:
    place, weight = tap
    held = at.Clip(place, 0, size - 1)
    inside = at.Cast(at.Equal(place, held), to=place.dtype)
    return held, inside if weight is None else at.Mul(weight, inside)


def _reflected(at: Expansion, place: ir.Value, size: int, corners: bool) -> ir.Value:
    """The mirrors stand on the outer pixels if those are the corners, and else half a pixel beyond them."""
    period = max(2 * (size - corners), 1)
    turns = at.Floor(at.Div(at.Add(place, 0.5), period))
    within = at.Sub(place, at.Mul(turns, period))
    return at.Min(within, at.Sub(at.number(period - (not corners), place), within))


def _sampled(at: Expansion, x: ir.Value, channels: int, extents: list[int], axes: Sequence[list[_Tap]]) -> ir.Value:
    """From places of the shape [batch, points, 1], values of the shape [batch, points, channels]."""
    pixels = at.Transpose(at.Reshape(x, [0, channels, math.prod(extents)]), perm=[0, 2, 1])
    offsets = [
        [
            (at.Mul(at.Cast(place, to=ir.DataType.INT32), math.prod(extents[axis + 1 :])), weight)
            for place, weight in taps
        ]
        for axis, taps in enumerate(axes)
    ]
    terms = []
    for corner in itertools.product(*offsets):
        index = at.Cast(reduce(at.Add, [offset for offset, _ in corner]), to=ir.DataType.INT64)
        read, weights = at.GatherND(pixels, index, batch_dims=1), [each for _, each in corner if each is not None]
        terms.append(at.Mul(read, reduce(at.Mul, weights)) if weights else read)
    return reduce(at.Add, terms)
