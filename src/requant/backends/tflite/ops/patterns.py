"""Runs of float nodes that are one kernel. They are matched at their last node; the others then go unread."""

import math

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.model import FLOAT
from requant.backends.tflite.translation import Translation
from requant.graph.nodes import rank
from requant.ops.geometry import reduced_axes, reduced_count
from requant.ops.patterns import spelled_activation

_KINDS = {"Gelu": "GELU", "HardSwish": "HARD_SWISH"}


def translate_pattern(t: Translation, node: ir.Node) -> bool:
    if (found := spelled_activation(node)) is not None and found.whole and found.op in _KINDS:
        grid = t.plan(_KINDS[found.op], found.source)
        view = t.operand(found.source, grid)
        t.give(node, t.unary(_KINDS[found.op], view.tensor, grid), view)
        return True
    norm = t.norms.get(node)
    if norm is None or "RMS_NORM" not in t.dialect.kernels:
        return False
    reduce = norm.statistics[1][0]
    averages = reduced_axes(reduce) == [(rank(norm.source) or 0) - 1] and math.isclose(
        norm.weight * reduced_count(reduce), 1
    )
    return averages and rms_norm(t, node, norm.source, norm.epsilon)


def rms_norm(t: Translation, node: ir.Node, source: ir.Value, epsilon: float) -> bool:
    """Over the last axis and without a gain, if it can run on codes."""
    grid, shape = t.plan("RMS_NORM", source), t.view(source).shape
    if grid is None or len(shape) not in (3, 4) or isinstance(shape[-1], str):
        return False
    x, gain = t.place(t.operand(source, grid)), t.typed(t.constant(np.ones(shape[-1], FLOAT)), grid)
    t.give(node, t.add("RMS_NORM", [x, gain], shape, grid, epsilon=epsilon), None)
    return True
