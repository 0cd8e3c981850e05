"""A Resize whose sizes are known only at run time. It computes the places that `ops/sampling.py` does."""

from typing import get_args

import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import attribute, dims, operand, optional_operand
from requant.program.ir import FLOAT, INDEX, Tensor
from requant.program.layout import channels_last, ordered
from requant.program.lower.translation import Translation
from requant.program.ops import Kind, Placing, Resize
from requant.program.sizes import Size


def resize_at_run_time(t: Translation, node: ir.Node) -> None:
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise t.needs_sizes()
    source, scales, after = operand(node), optional_operand(node, 2), t.shape_of(node.outputs[0])
    before, scales = t.view(source).shape, None if scales is None or dims(scales) == [0] else scales
    axes = [axis % len(before) for axis in attribute(node, "axes", range(len(before)))]
    given, known = t.place(t.operand(scales or operand(node, 3), None)), values_of(scales)
    given = given if scales else t.cast(given, INDEX)
    moved = [a for at, a in enumerate(axes) if (before[a] != after[a] if known is None else known[at] != 1)]
    placing = attribute(node, "coordinate_transformation_mode", "half_pixel")
    linear = attribute(node, "mode", "nearest") == "linear"
    has_kernel = linear and not t.capabilities.size_formulas
    if has_kernel and not scales and len(before) == 4 and moved == axes[-2:] == [2, 3] and placing in get_args(Placing):
        order = channels_last(4)
        inputs = [t.place(t.operand(source, None), order), t.slice(given, [slice(len(axes) - 2, len(axes))])]
        return t.give(node, t.add(Resize(Kind.RESIZE_LINEAR, placing), inputs, ordered(after, order)), order)
    view = t.operand(source, None) if linear else t.shared(Kind.GATHER, source)[0]
    order = view.order if t.capabilities.size_formulas else tuple(range(view.rank))
    x = t.place(view, order)
    for moving in moved:
        axis = order.index(moving)
        size, entry = (
            t.cast(t.sizes([x.shape[axis]], x), FLOAT),
            t.slice(given, [slice(at := axes.index(moving), at + 1)]),
        )
        count = t.unary(Kind.FLOOR, t.binary(Kind.MUL, size, entry)) if scales else t.cast(entry, FLOAT)
        scale = entry if scales else t.binary(Kind.DIV, count, size)
        places = _places(t, placing, size, count, scale, after[moving])
        places = t.binary(Kind.MINIMUM, t.binary(Kind.MAXIMUM, places, [0]), t.binary(Kind.SUB, size, [1]))
        if linear:
            x = _blended(t, x, places, axis)
        else:
            picks = _rounded(t, places, attribute(node, "nearest_mode", "round_prefer_floor"))
            x = t.gather(x, t.cast(picks, INDEX), axis)
    t.give(node, x, order)


def _places(t: Translation, placing: str, size: Tensor, count: Tensor, scale: Tensor, length: Size) -> Tensor:
    bounds = [t.indices(0), t.reshape(t.cast(count, INDEX), ()), t.indices(1)]
    steps, gaps = t.cast(t.add(Kind.RANGE, bounds, [length]), FLOAT), t.binary(Kind.SUB, count, [1])
    if placing == "align_corners":
        spread = t.binary(Kind.MUL, steps, t.binary(Kind.SUB, size, [1]))
        return t.binary(Kind.DIV, spread, t.binary(Kind.MAXIMUM, gaps, [1]))
    places = t.binary(Kind.DIV, steps if placing == "asymmetric" else t.binary(Kind.ADD, steps, [0.5]), scale)
    if placing in ("asymmetric", "tf_half_pixel_for_nn"):
        return places
    if placing == "half_pixel_symmetric":
        spare = t.binary(Kind.SUB, size, t.binary(Kind.DIV, count, scale))
        places = t.binary(Kind.ADD, t.binary(Kind.MUL, spare, [0.5]), places)
    places = t.binary(Kind.SUB, places, [0.5])
    return t.binary(Kind.MUL, places, t.binary(Kind.MINIMUM, gaps, [1])) if placing == "pytorch_half_pixel" else places


def _rounded(t: Translation, places: Tensor, how: str) -> Tensor:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(how)
    kind = Kind.CEIL if how in ("ceil", "round_prefer_floor") else Kind.FLOOR
    return t.unary(kind, places if shift is None else t.binary(Kind.ADD, places, [shift]))


def _blended(t: Translation, x: Tensor, places: Tensor, axis: int) -> Tensor:
    sides = [t.unary(kind, places) for kind in (Kind.FLOOR, Kind.CEIL)]
    below, above = (t.gather(x, t.cast(side, INDEX), axis) for side in sides)
    shares = t.reshape(t.binary(Kind.SUB, places, sides[0]), (*places.shape, *[1] * (len(x.shape) - axis - 1)))
    return t.binary(Kind.ADD, below, t.binary(Kind.MUL, t.binary(Kind.SUB, above, below), shares))
