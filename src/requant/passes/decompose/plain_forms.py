"""An op with a rare option, as the same op without it and moves around that."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import attribute, operand, optional_operand, static_shape
from requant.passes.decompose.expansion import Expansion, Recipe, Results
from requant.passes.decompose.formulas import picked


def _pad(node: ir.Node) -> Recipe | None:
    """With pads for all axes. One that wraps round picks its elements."""
    x, shape, pads = operand(node), static_shape(operand(node)), array_of(node.inputs[1])
    axes = np.arange(len(shape or ())) if optional_operand(node, 3) is None else array_of(node.inputs[3])
    if shape is None or pads is None or axes is None:
        return None
    widths = np.zeros((2, len(shape)), np.int64)
    widths[:, axes] = pads.reshape(2, -1)

    def spell(at: Expansion) -> Results:
        if attribute(node, "mode") != "wrap":
            return [at.Pad(x, widths.ravel(), optional_operand(node, 2), **node.attributes)]
        y = x
        for axis, (size, width) in enumerate(zip(shape, widths.T, strict=True)):
            kept = np.arange(max(-width[0], 0), size + min(width[1], 0))
            y = picked(at, y, axis, np.pad(kept, width.clip(0), "wrap"))
        return [y]

    return spell


def _cumulative_sum(node: ir.Node) -> Recipe | None:
    """Forward, and with each element in its own sum."""
    x, shape, given = operand(node), static_shape(operand(node)), array_of(node.inputs[1])
    if not shape or given is None:
        return None
    axis = given.item() % len(shape)

    def spell(at: Expansion) -> Results:
        order = np.arange(shape[axis])[:: -1 if attribute(node, "reverse") else 1]
        y = picked(at, x, axis, order)
        if attribute(node, "exclusive"):
            y = at.cut(at.Pad(y, [int(each == axis) for each in range(2 * len(shape))]), axis, 0, shape[axis])
        return [picked(at, at.CumSum(y, operand(node, 1)), axis, order)]

    return spell


def _instance_norm(node: ir.Node) -> Recipe | None:
    """On two spatial axes."""
    shape = static_shape(operand(node))

    def spell(at: Expansion) -> Results:
        assert shape is not None
        image = at.Reshape(operand(node), [*shape[:2], math.prod(shape[2:-1]), shape[-1]])
        return [at.Reshape(at.InstanceNormalization(image, *node.inputs[1:], **node.attributes), list(shape))]

    return spell if shape else None


PLAIN_FORMS: dict[str, Callable[[ir.Node], Recipe | None]] = {
    "CumSum": _cumulative_sum,
    "InstanceNormalization": _instance_norm,
    "Pad": _pad,
}
