"""An op with a rare option, in ops that have none."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, array_of
from requant.graph.nodes import attribute, operand, optional_operand, static_shape
from requant.grid import INT8, Grid
from requant.passes.decompose.expansion import Expansion, Recipe, Results
from requant.passes.decompose.formulas import picked

_LONGEST_SUM = 2048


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
    """A product with a triangle of ones."""
    x, shape, given = operand(node), static_shape(operand(node)), array_of(node.inputs[1])
    if not shape or given is None or x.dtype != ir.DataType.FLOAT or shape[given.item()] > _LONGEST_SUM:
        return None
    axis = given.item() % len(shape)

    def spell(at: Expansion) -> Results:
        ones = np.triu(np.full((shape[axis],) * 2, 64, np.int8), attribute(node, "exclusive", 0))
        ones = np.ascontiguousarray(ones.T if attribute(node, "reverse") else ones)
        weight = at.edit.stored(Stored(ir.Tensor(ones), Grid.of(INT8, np.float32(1 / 64))), node, f"{at.hint}_ones")
        order = [*(each for each in range(len(shape)) if each != axis), axis]
        return [at.transposed(at.MatMul(at.transposed(x, order), weight), np.argsort(order).tolist())]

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
