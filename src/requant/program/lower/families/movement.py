"""Ops that rearrange, join, cut and pad. Transpose and Reshape make no operator of their own."""

import itertools

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import attribute, op_of, operand
from requant.ops import before_moves, rule_of
from requant.ops.dimensions import pad_widths
from requant.program.ir import INDEX
from requant.program.layout import ordered
from requant.program.lower.size_rules import slice_cuts
from requant.program.lower.translation import Translation, Translator
from requant.program.lower.windows import CHANNELS_LAST
from requant.program.ops import Blocks, Kind, OnAxis, Pad


def _identity(t: Translation, node: ir.Node) -> None:
    if not rule_of(node).commutes:
        raise t.unsupported("it is in training mode")
    t.views[node.outputs[0]] = t.view(operand(node))


def _transpose(t: Translation, node: ir.Node) -> None:
    view = t.view(operand(node))
    t.views[node.outputs[0]] = view.transposed(attribute(node, "perm", range(view.rank)[::-1]))


def _reshape(t: Translation, node: ir.Node) -> None:
    t.regroup(node, t.view(operand(node)))


def _concat(t: Translation, node: ir.Node) -> None:
    filled = [value for value in node.inputs if 0 not in t.view(value).shape]
    views = t.shared(Kind.CONCAT, *(filled or node.inputs))
    rank = views[0].rank
    orders = [view.order for view in views if not view.tensor.is_constant] or [views[0].order]
    order = max(orders, key=lambda order: (orders.count(order), order != tuple(range(rank))))
    pasts = {past for past, _ in t.job.cache_ports}
    if any(before_moves(value) in pasts for value in filled if value is not None):  # a cache is too large to move
        order = tuple(range(rank))
    tensors, axis = [t.place(view, order) for view in views], order.index(attribute(node, "axis") % rank)
    shape = ordered(t.shape_of(node.outputs[0]), order)
    t.give(node, t.concat(tensors, axis, shape), order)


def _split(t: Translation, node: ir.Node) -> None:
    (view,) = t.shared(Kind.SPLIT, operand(node))
    x, axis = t.place(view, view.order), view.order.index(attribute(node, "axis", 0) % view.rank)
    shapes = [ordered(t.shape_of(value), view.order) for value in node.outputs]
    sizes = [shape[axis] for shape in shapes]
    if len(set(sizes if t.capabilities.size_formulas else t.fixed(sizes))) == 1:
        parts = t.add_many(OnAxis(Kind.SPLIT, axis), [x], shapes, x.grid or x.dtype)
    else:  # XNNPACK does not take SPLIT_V, and onert gets it wrong
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        parts = [
            t.slice(x, [*[slice(None)] * axis, slice(*ends)], shape) for ends, shape in zip(bounds, shapes, strict=True)
        ]
    for index, part in enumerate(parts):
        t.give(node, part, view.order, index)


def _slice(t: Translation, node: ir.Node) -> None:
    (view,) = t.shared(Kind.SLICE, operand(node))
    cuts = slice_cuts(t, node, view.shape)
    shape = ordered(t.shape_of(node.outputs[0]), view.order)
    t.give(node, t.slice(t.place(view, view.order), [cuts[axis] for axis in view.order], shape), view.order)


def _pad(t: Translation, node: ir.Node) -> None:
    widths, fills, mode = pad_widths(node), rule_of(node).literal_values(node), attribute(node, "mode", "constant")
    if widths is None or fills is None:
        raise t.unsupported("its widths and its value are not all constants")
    (view,) = t.shared(Kind.PAD, operand(node), literals=fills if mode == "constant" else ())
    x, widths = t.place(view, view.order), [widths[axis] for axis in view.order]
    if np.min(widths) < 0:
        cuts = [slice(-front if front < 0 else None, back if back < 0 else None) for front, back in widths]
        x = t.slice(x, cuts, [n + min(a, 0) + min(b, 0) for n, (a, b) in zip(x.shape, widths, strict=True)])
        widths = [(max(front, 0), max(back, 0)) for front, back in widths]
    if mode == "constant":
        x = t.pad(x, widths, *fills)
    elif mode == "reflect":
        shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
        x = t.add(Pad(Kind.REFLECT_PAD, tuple(widths)), [x], shape)
    else:
        for axis in np.flatnonzero(np.any(widths, axis=1)).tolist():
            x = t.gather(x, t.indices(np.pad(np.arange(t.fixed([x.shape[axis]])[0]), widths[axis], mode)), axis)
    t.give(node, x, view.order)


def _expand(t: Translation, node: ir.Node) -> None:
    shape = t.shape_of(node.outputs[0])
    view = t.shared(Kind.BROADCAST, operand(node))[0].widened(len(shape))
    if view.shape == shape:
        return t.give(node, view.tensor, view)
    shape = ordered(shape, view.order)
    x = t.conformed(t.place(view, view.order), shape)
    t.give(node, t.add(Kind.BROADCAST, [x, t.sizes(shape, x)], shape), view.order)


def _tile(t: Translation, node: ir.Node) -> None:
    (view,) = t.shared(Kind.TILE, operand(node))
    repeats = values_of(node.inputs[1])
    order = tuple(range(view.rank)) if repeats is None else view.order
    counts = t.cast(t.place(t.view(node.inputs[1])), INDEX) if repeats is None else t.indices(repeats[list(order)])
    t.give(node, t.add(Kind.TILE, [t.place(view, order), counts], ordered(t.shape_of(node.outputs[0]), order)), order)


def _depth_and_space(t: Translation, node: ir.Node) -> None:
    kind, block = (
        Kind.DEPTH_TO_SPACE if op_of(node) == "DepthToSpace" else Kind.SPACE_TO_DEPTH,
        attribute(node, "blocksize"),
    )
    (view,) = t.shared(kind, operand(node))
    x = CHANNELS_LAST.image(t, view)
    if attribute(node, "mode") == "CRD" and x.shape[3] != block**2:
        x = t.gather(x, t.indices(np.arange(t.fixed(x.shape[3:])[0]).reshape(-1, block**2).T.ravel()), 3)
    y = t.add(Blocks(kind, block), [x], CHANNELS_LAST.shape(t, t.shape_of(node.outputs[0])))
    t.give(node, y, CHANNELS_LAST.order(4))


TABLE: dict[str, Translator] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Identity", "Dropout"), _identity),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _depth_and_space),
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Expand": _expand,
    "Tile": _tile,
}
