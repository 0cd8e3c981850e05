"""Resize. The kernels know three ways to place samples, so ONNX's positions are computed and compared with theirs."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.layout import View, ordered
from requant.backends.tflite.model import Size, Tensor
from requant.backends.tflite.translation import Translation
from requant.graph.nodes import attribute, operand
from requant.grid import Array

_STAND_IN = 13
_PLACINGS = {"asymmetric": {}, "half_pixel": {"halfPixelCenters": True}, "align_corners": {"alignCorners": True}}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _resize(t: Translation, node: ir.Node) -> None:
    mode, source, shape = attribute(node, "mode", "nearest"), operand(node), t.shape_of(node.outputs[0])
    placing = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if mode == "cubic" or attribute(node, "antialias") or placing == "tf_crop_and_resize":
        raise t.unsupported("kernels neither crop nor filter, and are nearest or linear")
    sizes, factors = t.view(source).shape, _factors(t, node)
    moved = [
        axis for axis, size in enumerate(sizes) if factors.get(axis, 1) != 1 or (not factors and size != shape[axis])
    ]
    spans = {axis: _span(t, sizes[axis], shape[axis], factors.get(axis)) for axis in moved}
    places = {axis: _places(placing, *span, factors.get(axis)) for axis, span in spans.items()}
    if not moved:
        t.views[node.outputs[0]] = t.view(source)
    elif mode == "nearest":
        rounding = _ROUNDINGS[attribute(node, "nearest_mode", "round_prefer_floor")]
        _nearest(t, node, {axis: rounding(at).clip(0, spans[axis][0] - 1) for axis, at in places.items()})
    else:
        _linear(t, node, places)


def _factors(t: Translation, node: ir.Node) -> dict[int, float]:
    scales = t.literal(node, 2)
    if scales is None or not scales.size:
        return {}
    rank = t.view(operand(node)).rank
    return {axis % rank: scale for axis, scale in zip(attribute(node, "axes", range(rank)), scales, strict=True)}


def _span(t: Translation, size: Size, count: Size, factor: float | None) -> tuple[int, int]:
    """The sizes before and after. A whole factor places samples alike at every size, so any stands in for a symbol."""
    if isinstance(size, str) and factor is not None and factor == int(factor):
        return _STAND_IN, _STAND_IN * int(factor)
    before, after = t.fixed([size, count])
    return before, after


def _size(view: View, axis: int) -> int:
    return size if isinstance(size := view.shape[axis], int) else _STAND_IN


def _places(placing: str, size: int, count: int, factor: float | None = None) -> Array:
    """Where in the input each output sample lies, in float32 as runtimes compute it."""
    steps, scale = np.arange(count, dtype=np.float32), np.float32(count / size if factor is None else factor)
    if placing == "align_corners":
        return steps * (size - 1) / max(count - 1, 1)
    if placing == "asymmetric" or (placing == "pytorch_half_pixel" and count == 1):
        return np.asarray(steps / scale)
    if placing == "tf_half_pixel_for_nn":
        return np.asarray((steps + 0.5) / scale)
    shift = (size - count / scale) / 2 if placing == "half_pixel_symmetric" else 0
    return np.asarray(shift + (steps + 0.5) / scale - 0.5)


def _kernel_picks(placing: str, size: int, count: int) -> Array:
    steps, corners = np.arange(count, dtype=np.float32), placing == "align_corners" and count > 1
    places = (steps + 0.5 * (placing == "half_pixel")) * (np.float32(size - corners) / np.float32(count - corners))
    return np.asarray(np.floor(places + 0.5 * (placing == "align_corners")).clip(0, size - 1))


def _nearest(t: Translation, node: ir.Node, picks: dict[int, Array]) -> None:
    (view,) = t.shared("RESIZE_NEAREST_NEIGHBOR", operand(node))
    for placing in _PLACINGS if _is_image(view, picks) else ():
        if all(np.array_equal(at, _kernel_picks(placing, _size(view, a), len(at))) for a, at in picks.items()):
            return _give_resized(t, node, "RESIZE_NEAREST_NEIGHBOR", view, picks, placing)
    t.fixed(ordered(view.shape, list(picks)))
    x = t.place(view, view.order)
    for axis, at in picks.items():
        x = t.gather(x, t.indices(at), view.order.index(axis))
    t.give(node, x, view.order)


def _linear(t: Translation, node: ir.Node, places: dict[int, Array]) -> None:
    view = t.view(operand(node))
    for placing in _PLACINGS if _is_image(view, places) else ():
        sizes = {axis: _size(view, axis) for axis in places}
        if all(np.allclose(at, _places(placing, sizes[a], len(at)), 0, 1e-4) for a, at in places.items()):
            view = t.operand(operand(node), t.plan("RESIZE_BILINEAR", operand(node)))
            return _give_resized(t, node, "RESIZE_BILINEAR", view, places, placing)
    x = t.place(t.operand(operand(node), None), view.order)
    for axis, at in places.items():
        x = _blended(t, x, at.clip(0, t.fixed([view.shape[axis]])[0] - 1), view.order.index(axis))
    t.give(node, x, view.order)


def _blended(t: Translation, x: Tensor, places: Array, axis: int) -> Tensor:
    below, above = (t.gather(x, t.indices(side(places)), axis) for side in (np.floor, np.ceil))
    shares = (places - np.floor(places)).reshape([-1 if at == axis else 1 for at in range(len(x.shape))])
    return t.binary("ADD", below, t.binary("MUL", t.binary("SUB", above, below), shares))


def _is_image(view: View, moved: dict[int, Array]) -> bool:
    return view.rank in (3, 4) and 0 not in moved and len(moved) <= view.rank - 2


def _give_resized(t: Translation, node: ir.Node, kind: str, view: View, moved: dict[int, Array], placing: str) -> None:
    """The axis that stays, and is innermost, serves as the channels."""
    channels = next(axis for axis in view.order[::-1] if axis and axis not in moved)
    order = (0, *(axis for axis in view.order if axis not in (0, channels)), channels)
    before, after = ordered(view.shape, order), ordered(t.shape_of(node.outputs[0]), order)
    factors = [len(moved[axis]) // _size(view, axis) if axis in moved else 1 for axis in order[1:-1]]
    if view.rank == 3:
        before, after = (before[0], 1, *before[1:]), (after[0], 1, *after[1:])
    x = t.place(view, order, before)
    sizes = t.indices([size if isinstance(size, int) else 0 for size in after[1:3]])
    if any(isinstance(size, str) for size in after[1:3]):
        gains = [factor * isinstance(size, str) for factor, size in zip([1, *factors][-2:], after[1:3], strict=True)]
        sizes = t.binary("ADD", t.binary("MUL", t.slice(t.shape(x), [slice(1, 3)]), gains), sizes)
    y = t.add(kind, [x, sizes], after, None, **_PLACINGS[placing])
    t.give(node, y, order if view.rank == 4 else (0, None, *order[1:]))


TABLE = {"Resize": _resize}
