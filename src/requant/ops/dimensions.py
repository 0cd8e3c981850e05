"""How the axes of an op's input map to those of its output."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import attribute, dims, operand, optional_operand, rank
from requant.ops.geometry import reduced_axes
from requant.ops.rule import Link

Sizes = list[int | None]


def _sizes(node: ir.Node, source: int, target: int) -> tuple[Sizes, Sizes]:
    """Both shapes, or two empty ones if either rank is unknown."""
    before, after = dims(operand(node, source)), dims(node.outputs[target])
    return ([], []) if before is None or after is None else (before, after)


def _picking(axis: int, sources: np.ndarray, target_axis: int | None = None) -> Link:
    return Link(axis, axis if target_axis is None else target_axis, sources, np.arange(sources.size))


def _all_but(count: int, *axes: int) -> list[Link]:
    moved = {axis % count for axis in axes} if count else set()
    return [Link(axis, axis) for axis in range(count) if axis not in moved]


def broadcast(node: ir.Node, source: int, target: int) -> list[Link]:
    before, after = _sizes(node, source, target)
    added = len(after) - len(before)
    return [Link(axis, axis + added) for axis, size in enumerate(before) if size == after[axis + added]]


def transpose(node: ir.Node, source: int, target: int) -> list[Link]:
    order = attribute(node, "perm") or range(len(_sizes(node, source, target)[0]))[::-1]
    return [Link(axis, position) for position, axis in enumerate(order)]


def reshape(node: ir.Node, source: int, target: int) -> list[Link]:
    """An axis that covers flat strides lo..hi nests in one covering l..h when l divides lo and hi divides h."""
    before, after = _sizes(node, source, target)
    for axis in _same_leading_symbols(node, source, target) if before and after else ():
        before[axis] = after[axis] = 1
    links = []
    for axis, size in enumerate(before):
        for other, other_size in enumerate(after):
            if not size or not other_size or size == 1 or other_size == 1:
                continue
            strides = _strides(before, axis, after, other)
            if strides is None:
                continue
            low, other_low = strides
            if low == other_low and size == other_size:
                links.append(Link(axis, other))
            elif low % other_low == 0 and (other_low * other_size) % (low * size) == 0:
                links.append(_picking(axis, np.arange(other_size) // (low // other_low) % size, other))
            elif other_low % low == 0 and (low * size) % (other_low * other_size) == 0:
                links.append(_picking(other, np.arange(size) // (other_low // low) % other_size, axis).reversed())
    return links


def _same_leading_symbols(node: ir.Node, source: int, target: int) -> Iterator[int]:
    """The symbolic axes among the leading ones that a reshape keeps. They cancel from every stride."""
    shape = array_of(node.inputs[1]) if node.op_type == "Reshape" and not attribute(node, "allowzero") else None
    pairs = zip(operand(node, source).shape or (), node.outputs[target].shape or (), strict=False)
    for axis, (old, new) in enumerate(pairs):
        named = isinstance(old, int) or old.value is not None
        if not (named and old == new) and (shape is None or shape[axis] != 0):
            return
        if not isinstance(old, int):
            yield axis


def _strides(before: Sizes, axis: int, after: Sizes, other: int) -> tuple[int, int] | None:
    """The two axes' strides in one unit. With symbolic sizes to their right, what is to their left tells."""

    def product(sizes: Sizes) -> int:
        return math.prod(size or 0 for size in sizes)

    for strides in (
        (product(before[axis + 1 :]), product(after[other + 1 :])),
        (product(after[: other + 1]), product(before[: axis + 1])),
    ):
        if all(strides):
            return strides
    return None


def squeeze(node: ir.Node, source: int, target: int) -> list[Link]:
    """Squeeze and Unsqueeze, whose axes map even when their sizes are symbolic."""
    before, after = _sizes(node, source, target)
    axes, larger = array_of(optional_operand(node, 1)), max(len(before), len(after))
    if axes is None or not larger:
        return reshape(node, source, target)
    kept = [link.source_axis for link in _all_but(larger, *axes.ravel().tolist())]
    links = [Link(axis, position) for position, axis in enumerate(kept)]
    return links if len(before) > len(after) else [link.reversed() for link in links]


def concat(node: ir.Node, source: int, target: int) -> list[Link]:
    before, _ = _sizes(node, source, target)
    if not before:
        return []
    axis = attribute(node, "axis", 0) % len(before)
    splits = node.op_type == "Split"
    parts = node.outputs[: target + 1] if splits else [operand(node, index) for index in range(source + 1)]
    lengths = [(dims(part) or [None] * len(before))[axis] for part in parts]
    if None in lengths:
        return _all_but(len(before), axis)
    *earlier, own = (length or 0 for length in lengths)
    link = _picking(axis, sum(earlier) + np.arange(own))
    return [*_all_but(len(before), axis), link if splits else link.reversed()]


def slice_(node: ir.Node, source: int, target: int) -> list[Link]:
    before, _ = _sizes(node, source, target)
    starts, ends, axes, steps = (array_of(optional_operand(node, index)) for index in range(1, 5))
    if optional_operand(node, 3) is None and starts is not None:
        axes = np.arange(starts.size)
    if axes is None or not before:
        return []
    if optional_operand(node, 4) is None:
        steps = np.ones_like(axes)
    links = _all_but(len(before), *axes.tolist())
    if starts is not None and ends is not None and steps is not None:
        for axis, start, end, step in zip(axes.tolist(), starts.tolist(), ends.tolist(), steps.tolist(), strict=True):
            if size := before[axis]:  # ONNX clamps a start before the axis, where Python gives nothing
                links.append(_picking(axis % len(before), np.arange(size)[max(start, -size) : end : step]))
    return links


def gather(node: ir.Node, source: int, target: int) -> list[Link]:
    before, after = _sizes(node, source, target)
    if not before:
        return []
    axis, added = attribute(node, "axis", 0) % len(before), len(after) - len(before)
    links = [Link(at, at if at < axis else at + added) for at in range(len(before)) if at != axis]
    indices, size = array_of(node.inputs[1]), before[axis]
    if indices is not None and size and indices.ndim and indices.size == max(indices.shape):
        links.append(_picking(axis, indices.ravel() % size, axis + int(np.argmax(indices.shape))))
    return links


def gather_elements(node: ir.Node, source: int, target: int) -> list[Link]:
    before, after = _sizes(node, source, target)
    links = _all_but(len(before), attribute(node, "axis", 0))
    return [link for link in links if before[link.source_axis] == after[link.source_axis]]


def gather_nd(node: ir.Node, source: int, target: int) -> list[Link]:
    before, after = _sizes(node, source, target)
    index_sizes, batch = dims(operand(node, 1)), attribute(node, "batch_dims", 0)
    if not before or not index_sizes or index_sizes[-1] is None:
        return []
    trailing = range(batch + index_sizes[-1], len(before))
    return [*_all_but(batch), *(Link(axis, axis + len(after) - len(before)) for axis in trailing)]


def tile(node: ir.Node, source: int, target: int) -> list[Link]:
    pairs = enumerate(zip(*_sizes(node, source, target), strict=True))
    return [
        Link(axis, axis) if size == tiled else _picking(axis, np.arange(tiled) % size)
        for axis, (size, tiled) in pairs
        if size and tiled
    ]


def pad(node: ir.Node, source: int, target: int) -> list[Link]:
    before, _ = _sizes(node, source, target)
    widths = pad_widths(node)
    links = []
    for axis, (front, back) in enumerate(widths or ()):
        size, mode = before[axis] if before else None, attribute(node, "mode", "constant")
        if front == back == 0:
            links.append(Link(axis, axis))
        elif size and min(front, back) >= 0 and mode == "constant":
            links.append(Link(axis, axis, np.arange(size), front + np.arange(size)))
        elif size and min(front, back) >= 0:
            links.append(_picking(axis, np.pad(np.arange(size), (front, back), mode)))
    return links


def pad_widths(node: ir.Node) -> list[tuple[int, int]] | None:
    """What a Pad adds in front of and behind each axis."""
    count, pads, axes = rank(operand(node)), array_of(node.inputs[1]), array_of(optional_operand(node, 3))
    if count is None or pads is None or (axes is None and optional_operand(node, 3) is not None):
        return None
    widths = [(0, 0)] * count
    for axis, (front, back) in zip(range(count) if axes is None else axes, pads.reshape(2, -1).T, strict=True):
        widths[axis] = int(front), int(back)
    return widths


def pool(node: ir.Node, source: int, target: int) -> list[Link]:
    return _all_but(2)


def resize(node: ir.Node, source: int, target: int) -> list[Link]:
    """An axis can keep its size under a factor such as 1.2, and still be resampled."""
    before, after = _sizes(node, source, target)
    kept = [Link(axis, axis) for axis, size in enumerate(before) if size and size == after[axis]]
    if optional_operand(node, 3) is not None:
        return kept if attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch" else []
    factors = array_of(optional_operand(node, 2))
    if factors is None or not before:
        return []
    axes = attribute(node, "axes", range(len(before)))
    return _all_but(len(before), *(axis for axis, factor in zip(axes, factors, strict=False) if factor != 1))


def reduce(node: ir.Node, source: int, target: int) -> list[Link]:
    before, after = _sizes(node, source, target)
    axes = reduced_axes(node)
    kept = [] if axes is None else _all_but(len(before), *axes)
    return kept if len(before) == len(after) else [Link(link.source_axis, at) for at, link in enumerate(kept)]


def depth_and_space(node: ir.Node, source: int, target: int) -> list[Link]:
    """The batch axis stays, and each channel of the shallow side owns several of the deep side."""
    before, after = _sizes(node, source, target)
    if not before or not before[1] or not after[1]:
        return _all_but(1)
    deep, shallow = max(before[1], after[1]), min(before[1], after[1])
    channels = np.arange(deep)
    link = _picking(1, channels // (deep // shallow) if attribute(node, "mode") == "CRD" else channels % shallow)
    return [Link(0, 0), link if node.op_type == "SpaceToDepth" else link.reversed()]
