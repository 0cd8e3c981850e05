"""Shapes as formulas in the sizes of a program's inputs, for a back end that computes them before each run.

Inferred shapes will not do for that. They name sizes that a part of a graph cannot see, and leave out what must hold
for a kernel to stay inside its tensors. So the ops whose translators ask for their output's shape have a rule here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import attribute, dims, op_of, operand, optional_operand
from requant.ops.geometry import Window
from requant.program.builder import broadcast
from requant.program.sizes import Formula, NeedsFixedSize, Shape, Size, ceil_div, is_fixed, larger, product, smaller

if TYPE_CHECKING:
    from requant.program.lower.translation import Translation

Rule = Callable[["Translation", ir.Node], Sequence[Size]]
_FAR = 2**31 - 1


def _shape(t: Translation, node: ir.Node, index: int = 0) -> Shape:
    return t.shape_of(operand(node, index))


def _given(t: Translation, node: ir.Node, index: int, name: str = "") -> list[Size] | None:
    """The entries of an optional input, which older opsets have as the attribute `name`."""
    if (value := optional_operand(node, index)) is None:
        return None if name not in node.attributes else list(attribute(node, name))
    if (numbers := t.numbers(value)) is None:
        raise t.needs_sizes(f"its input `{value.name}` is not a constant")
    return list(numbers.ravel())


def _windowed(t: Translation, node: ir.Node) -> list[Size]:
    (batch, channels, *image), window, counts = _shape(t, node), Window.of(node), []
    for axis, (size, reach, stride) in enumerate(zip(image, window.reaches, window.strides, strict=True)):
        if window.same:
            # Runtimes differ on where such a pool starts, and on its size.
            if op_of(node) != "Conv" and (reach < stride or not window.dense):
                raise NeedsFixedSize
            counts.append(ceil_div(size, stride))
            continue
        front, back = window.padding(axis, 0)
        count = (size + front + back - reach + (stride - 1) * window.ceil_mode) // stride + 1
        counts.append(smaller(count, ceil_div(size + front, stride)) if window.ceil_mode else count)
    if op_of(node) != "Conv":
        return [batch, channels, *counts]
    outputs, depth, *_ = _shape(t, node, 1)
    t.require_equal(channels, depth * attribute(node, "group", 1))
    return [batch, outputs, *counts]


def _transposed_conv(t: Translation, node: ir.Node) -> list[Size]:
    (batch, _, *image), window = _shape(t, node), Window.of(node)
    if not window.explicit:
        raise NeedsFixedSize
    axes = enumerate(zip(image, window.strides, window.reaches, window.output_padding, strict=True))
    counts = [(n - 1) * stride + reach + extra - sum(window.padding(at, 0)) for at, (n, stride, reach, extra) in axes]
    return [batch, _shape(t, node, 1)[1] * attribute(node, "group", 1), *counts]


def _reshaped(t: Translation, node: ir.Node) -> list[Size]:
    before, copies = _shape(t, node), not attribute(node, "allowzero")
    sizes = [before[at] if n == 0 and copies else n for at, n in enumerate(_given(t, node, 1) or ())]
    return [product(before) // product(n for n in sizes if n != -1) if size == -1 else size for size in sizes]


def _flattened(t: Translation, node: ir.Node) -> list[Size]:
    before, axis = _shape(t, node), attribute(node, "axis", 1)
    return [product(before[:axis]), product(before[axis:])]


def _squeezed(t: Translation, node: ir.Node) -> list[Size]:
    before, axes = _shape(t, node), _given(t, node, 1, "axes")
    gone = (
        {int(axis) % len(before) for axis in axes} if axes else {at for at, n in enumerate(t.fixed(before)) if n == 1}
    )
    return [size for at, size in enumerate(before) if at not in gone]


def _unsqueezed(t: Translation, node: ir.Node) -> list[Size]:
    before, axes = _shape(t, node), _given(t, node, 1, "axes") or []
    count, rest = len(before) + len(axes), iter(before)
    return [1 if at in axes or at - count in axes else next(rest) for at in range(count)]


def _joined(t: Translation, node: ir.Node) -> list[Size]:
    shapes = [_shape(t, node, index) for index in range(len(node.inputs))]
    axis, sizes = attribute(node, "axis") % len(shapes[0]), list[Size]()
    for at, column in enumerate(zip(*shapes, strict=True)):
        sizes.append(sum(column) if at == axis else min(column, key=lambda size: isinstance(size, Formula)))
        for size in column if at != axis else ():
            t.require_equal(size, sizes[-1])
    return sizes


def slice_span(size: Size, cut: slice) -> tuple[Size, Size]:
    """A slice's first element, and how many it takes. A bound that is a formula must not be negative."""
    if is_fixed((size, cut.start or 0, cut.stop or 0)):
        return (kept := range(size)[cut]).start, len(kept)
    step = cut.step or 1
    least, most = (0, size) if step > 0 else (-1, size - 1)

    def clipped(bound: Size | None, otherwise: Size) -> Size:
        if bound is None or (isinstance(bound, int) and abs(bound) >= _FAR):
            return otherwise if bound is None else most if bound > 0 else least
        if isinstance(bound, int) and bound <= 0:
            return larger(size + bound, least) if bound else 0 if step > 0 else smaller(0, most)
        return smaller(bound, most)

    if step < 0:
        return (start := clipped(cut.start, most)), ceil_div(larger(start - clipped(cut.stop, least), 0), -step)
    start, stop = clipped(cut.start, least), clipped(cut.stop, most)
    return start, ceil_div(larger(stop - start, 0) if start else stop, step)


def slice_cuts(t: Translation, node: ir.Node, shape: Shape) -> list[slice]:
    """For each axis of a Slice's input."""
    starts, ends, axes, steps = (_given(t, node, index) for index in range(1, 5))
    cuts = [slice(None)] * len(shape)
    for at, bounds in enumerate(zip(starts or (), ends or (), strict=True)):
        axis = at if axes is None else int(axes[at])
        start, end = (_from_the_start(n, shape[axis]) for n in bounds)
        cuts[axis] = slice(start, end, 1 if steps is None else int(steps[at]))
    return cuts


def _from_the_start(bound: Size, size: Size) -> Size:
    if isinstance(bound, int):
        return min(max(bound, -_FAR), _FAR)
    return larger(bound + size * smaller(larger(-bound, 0), 1), 0)


def _sliced(t: Translation, node: ir.Node) -> list[Size]:
    before = _shape(t, node)
    return [slice_span(size, cut)[1] for size, cut in zip(before, slice_cuts(t, node, before), strict=True)]


def _expanded(t: Translation, node: ir.Node) -> Shape:
    wanted = tuple(_given(t, node, 1) or ())
    return broadcast(_shape(t, node), wanted)


def _tiled(t: Translation, node: ir.Node) -> list[Size]:
    return [size * count for size, count in zip(_shape(t, node), _given(t, node, 1) or (), strict=True)]


def _resized(t: Translation, node: ir.Node) -> list[Size]:
    sizes, scales = list(_shape(t, node)), optional_operand(node, 2)
    axes = attribute(node, "axes", range(len(sizes)))
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NeedsFixedSize
    if scales is None or dims(scales) == [0]:
        counts = _given(t, node, 3) or []
    elif (factors := values_of(scales)) is None:
        raise t.unsupported("its scales are not constants")
    else:
        counts = [_scaled(sizes[axis], factor) for axis, factor in zip(axes, factors, strict=True)]
    for axis, count in zip(axes, counts, strict=True):
        sizes[axis] = count
    return sizes


def _scaled(size: Size, factor: float) -> Size:
    """Runtimes multiply in float32, which a formula follows only where that is exact."""
    numerator, denominator = float(factor).as_integer_ratio()
    return size * numerator // denominator if denominator <= 64 else int(type(factor)(int(size)) * factor)


def _blocks(t: Translation, node: ir.Node) -> list[Size]:
    (batch, channels, *image), block = _shape(t, node), attribute(node, "blocksize")
    if op_of(node) == "DepthToSpace":
        return [batch, channels // block**2, *(size * block for size in image)]
    for size in image:
        t.require_equal(size % block, 0)
    return [batch, channels * block**2, *(size // block for size in image)]


def _range(t: Translation, node: ir.Node) -> list[Size]:
    start, limit, step = ((_given(t, node, index) or [0])[0] for index in range(3))
    return [larger(-((start - limit) // int(step)), 0)]


def _best_index(t: Translation, node: ir.Node) -> list[Size]:
    before = _shape(t, node)
    t.require(before[axis := attribute(node, "axis", 0) % len(before)] - 1)
    return [*before[:axis], *[1] * attribute(node, "keepdims", 1), *before[axis + 1 :]]


def _top_k(t: Translation, node: ir.Node) -> list[Size]:
    sizes, axis, (count,) = list(_shape(t, node)), attribute(node, "axis", -1), _given(t, node, 1) or [0]
    t.require(sizes[axis] - count)
    sizes[axis] = count
    return sizes


def split_shapes(t: Translation, node: ir.Node) -> list[Shape]:
    before, count = _shape(t, node), len(node.outputs)
    axis = attribute(node, "axis", 0) % len(before)
    each = ceil_div(before[axis], count)
    sizes = _given(t, node, 1, "split") or [*[each] * (count - 1), before[axis] - each * (count - 1)]
    t.require_equal(sum(sizes), before[axis])
    return [(*before[:axis], size, *before[axis + 1 :]) for size in sizes]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _windowed),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(("ArgMax", "ArgMin"), _best_index),
    "ConvTranspose": _transposed_conv,
    "Reshape": _reshaped,
    "Flatten": _flattened,
    "Squeeze": _squeezed,
    "Unsqueeze": _unsqueezed,
    "Concat": _joined,
    "Slice": _sliced,
    "Expand": _expanded,
    "Tile": _tiled,
    "Resize": _resized,
    "Range": _range,
    "TopK": _top_k,
    "ConstantOfShape": lambda t, node: _given(t, node, 0) or [],
}
"""Each gives the shape of the node's outputs."""
