"""Resize. The kernels know three ways to place samples, so ONNX's positions are computed and compared with theirs."""

from typing import get_args

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute, operand
from requant.grid import Array
from requant.ops.sampling import ROUNDINGS, resize_factors, sample_places
from requant.program.interpret import nearest_picks
from requant.program.ir import Tensor
from requant.program.layout import View, ordered
from requant.program.lower.families.run_time_resize import resize_at_run_time
from requant.program.lower.translation import Translation
from requant.program.ops import Kind, Placing, Resize
from requant.program.sizes import Formula, Size, is_fixed

_STAND_IN = 13
_PLACINGS: tuple[Placing, ...] = get_args(Placing)


def _resize(t: Translation, node: ir.Node) -> None:
    mode, source, shape = attribute(node, "mode", "nearest"), operand(node), t.shape_of(node.outputs[0])
    placing = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if mode == "cubic" or attribute(node, "antialias") or placing == "tf_crop_and_resize":
        raise t.unsupported("kernels neither crop nor filter, and are nearest or linear")
    sizes, factors = t.view(source).shape, resize_factors(node)
    if factors is None:
        return resize_at_run_time(t, node)
    moved = [
        axis for axis, size in enumerate(sizes) if factors.get(axis, 1) != 1 or (not factors and size != shape[axis])
    ]
    symbolic = [axis for axis in moved if isinstance(sizes[axis], Formula) or isinstance(shape[axis], Formula)]
    if t.capabilities.size_formulas:  # a size that is given may be a whole multiple of the input's
        ratios = {axis: shape[axis] // sizes[axis] for axis in symbolic if axis not in factors}
        factors |= {a: n for a, n in ratios.items() if isinstance(n, int) and n and n * sizes[a] == shape[a]}
    in_steps = t.capabilities.size_formulas and symbolic and (mode != "nearest" or placing == "align_corners")
    if in_steps or any(factors.get(axis, 0.5) % 1 for axis in symbolic):
        return resize_at_run_time(t, node)
    spans = {axis: _span(t, sizes[axis], shape[axis], factors.get(axis)) for axis in moved}
    places = {axis: sample_places(placing, *span, factors.get(axis)) for axis, span in spans.items()}
    if not moved:
        t.views[node.outputs[0]] = t.view(source)
    elif mode == "nearest":
        rounding = ROUNDINGS[attribute(node, "nearest_mode", "round_prefer_floor")]
        _nearest(t, node, {axis: rounding(at).clip(0, spans[axis][0] - 1) for axis, at in places.items()})
    else:
        _linear(t, node, places)


def _span(t: Translation, size: Size, count: Size, factor: float | None) -> tuple[int, int]:
    """The sizes before and after. A whole factor places samples alike at every size, so any stands in for a symbol."""
    if isinstance(size, Formula) and factor is not None and factor == int(factor):
        return _STAND_IN, _STAND_IN * int(factor)
    before, after = t.fixed([size, count])
    return before, after


def _size(view: View, axis: int) -> int:
    return size if isinstance(size := view.shape[axis], int) else _STAND_IN


def _nearest(t: Translation, node: ir.Node, picks: dict[int, Array]) -> None:
    (view,) = t.shared(Kind.RESIZE_NEAREST, operand(node))
    for placing in _PLACINGS if _is_image(view, picks) else ():
        if all(np.array_equal(at, nearest_picks(placing, _size(view, a), len(at))) for a, at in picks.items()):
            return _give_resized(t, node, Kind.RESIZE_NEAREST, view, picks, placing)
    if t.capabilities.size_formulas and not is_fixed(ordered(view.shape, list(picks))):
        return resize_at_run_time(t, node)
    t.fixed(ordered(view.shape, list(picks)))
    x = t.place(view, view.order)
    for axis, at in picks.items():
        x = t.gather(x, t.indices(at), view.order.index(axis))
    t.give(node, x, view.order)


def _linear(t: Translation, node: ir.Node, places: dict[int, Array]) -> None:
    view = t.view(operand(node))
    for placing in _PLACINGS if _is_image(view, places) else ():
        sizes = {axis: _size(view, axis) for axis in places}
        if all(np.allclose(at, sample_places(placing, sizes[a], len(at)), 0, 1e-4) for a, at in places.items()):
            spans = [(sizes[axis], len(at)) for axis, at in places.items()]
            grid = t.plan(Kind.RESIZE_LINEAR, operand(node)) if _suits_codes(t, view, spans, placing) else None
            if grid is not None or not t.capabilities.integer_only:
                return _give_resized(t, node, Kind.RESIZE_LINEAR, t.operand(operand(node), grid), places, placing)
    x = t.place(view, view.order)
    x = t.finer(x) or t.on_grid(x, None)
    for axis, at in places.items():
        x = _blended(t, x, at.clip(0, t.fixed([view.shape[axis]])[0] - 1), view.order.index(axis))
    t.give(node, x, view.order)


def _suits_codes(t: Translation, view: View, spans: list[tuple[int, int]], placing: Placing) -> bool:
    """The built-in kernel holds the ratio of sizes in 10 bits, and drifts. XNNPACK's needs fixed sizes."""
    before, after = map(list, zip(*spans, strict=True))
    if t.capabilities.for_npu and not (
        len(spans) == view.rank - 2 and npu_resizes(Kind.RESIZE_LINEAR, before, after, placing)
    ):
        return False
    corners = placing == "align_corners"
    exact = all(1024 * (size - corners) % max(count - corners, 1) == 0 for size, count in spans)
    return exact or not (t.capabilities.integer_only or any(isinstance(size, Formula) for size in view.shape[1:]))


def npu_resizes(kind: Kind, before: list[int], after: list[int], placing: Placing) -> bool:
    """Whether an Ethos-U55 does. The sizes are those of the spatial axes."""
    corners = placing == "align_corners"
    spans = [(size - corners, count - corners) for size, count in zip(before, after, strict=True) if count > 1]
    factors = (2,) if kind == Kind.RESIZE_LINEAR and placing == "half_pixel" else (2, 4, 8)
    return set(before) == {1} or any(all(count == size * factor for size, count in spans) for factor in factors)


def _blended(t: Translation, x: Tensor, places: Array, axis: int) -> Tensor:
    below, above = (t.gather(x, t.indices(side(places)), axis) for side in (np.floor, np.ceil))
    shares = (places - np.floor(places)).reshape([-1 if at == axis else 1 for at in range(len(x.shape))])
    if x.grid is not None:
        return t.binary(Kind.ADD, t.weighted(below, 1 - shares, x.grid), t.weighted(above, shares, x.grid), x.grid)
    return t.binary(Kind.ADD, below, t.binary(Kind.MUL, t.binary(Kind.SUB, above, below), shares))


def _is_image(view: View, moved: dict[int, Array]) -> bool:
    return view.rank in (3, 4) and 0 not in moved and len(moved) <= view.rank - 2


def _give_resized(
    t: Translation, node: ir.Node, kind: Kind, view: View, moved: dict[int, Array], placing: Placing
) -> None:
    """The axis that stays, and is innermost, serves as the channels."""
    channels = next(axis for axis in view.order[::-1] if axis and axis not in moved)
    order = (0, *(axis for axis in view.order if axis not in (0, channels)), channels)
    before, after = ordered(view.shape, order), ordered(t.shape_of(node.outputs[0]), order)
    factors = [len(moved[axis]) // _size(view, axis) if axis in moved else 1 for axis in order[1:-1]]
    if view.rank == 3:
        before, after = (before[0], 1, *before[1:]), (after[0], 1, *after[1:])
    x = t.place(view, order, before)
    sizes = t.indices([size if isinstance(size, int) else 0 for size in after[1:3]])
    if any(isinstance(size, Formula) for size in after[1:3]):
        gains = [
            factor * isinstance(size, Formula) for factor, size in zip([1, *factors][-2:], after[1:3], strict=True)
        ]
        sizes = t.binary(Kind.ADD, t.binary(Kind.MUL, t.slice(t.shape(x), [slice(1, 3)]), gains), sizes)
    y = t.add(Resize(kind, placing), [x, sizes], after)
    t.give(node, y, order if view.rank == 4 else (0, None, *order[1:]))


TABLE = {"Resize": _resize}
