"""Runs of float nodes that are one kernel. They are matched at their last node; the others then go unread."""

import math

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import op_of, operand, rank
from requant.grid import INT16, Array
from requant.ops.geometry import reduced_axes, reduced_count
from requant.ops.patterns import decomposed_activation, power_of
from requant.program.ir import FLOAT
from requant.program.lower.translation import Translation
from requant.program.ops import Gelu, Kind, MatMul, Norm, Op, kind_of
from requant.program.sizes import Formula, product

_OPS: dict[str, Op] = {"Gelu": Gelu(), "HardSwish": Kind.HARD_SWISH}
_MOST_SQUARES = 2**16
"""The wide accumulator has 48 bits."""
_LEAST_GAIN = 2.0**-31
"""Kernels take a smaller ratio of scales for zero."""


def translate_pattern(t: Translation, node: ir.Node) -> bool:
    if (found := decomposed_activation(node)) is not None and found.whole and found.op in _OPS:
        grid = t.plan(kind_of(_OPS[found.op]), found.source)
        view = t.operand(found.source, grid)
        t.give(node, t.unary(_OPS[found.op], view.tensor, grid), view)
        return True
    return _decomposed_rms_norm(t, node) or _sum_of_squares(t, node)


def _decomposed_rms_norm(t: Translation, node: ir.Node) -> bool:
    """With its gain, if no pair lies before that."""
    norm, gain = t.norms.get(node), np.ones(1, FLOAT)
    if norm is None and op_of(node) == "Mul":
        for value, other in (node.inputs, node.inputs[::-1]):
            if value is not None and (maker := value.producer()) in t.norms and (given := values_of(other)) is not None:
                norm, gain = t.norms[maker], given
    if norm is None or not t.capabilities.kernels.get(Kind.RMS_NORM):
        return False
    reduce = norm.statistics[1][0]
    averages = reduced_axes(reduce) == [(rank(norm.source) or 0) - 1] and math.isclose(
        norm.weight * reduced_count(reduce), 1
    )
    return averages and rms_norm(t, node, norm.source, norm.epsilon, gain)


def rms_norm(t: Translation, node: ir.Node, source: ir.Value, epsilon: float, gain: Array) -> bool:
    """Over the last axis, if it can run on codes."""
    grid, shape = t.plan(Kind.RMS_NORM, source), t.view(source).shape
    if grid is None or not shape or isinstance(size := shape[-1], Formula) or gain.ndim > len(shape):
        return False
    if (gain.size != 1 and (gain.size, gain.shape[-1]) != (size, size)) or not np.isfinite(gain).all():
        return False
    x = t.place(t.operand(source, grid))
    rows = x if len(shape) in (3, 4) else t.reshape(x, (1, product(shape[:-1]), size))
    gains = t.by_channel(np.broadcast_to(gain.ravel(), size), grid.storage)
    t.give(node, t.reshape(t.add(Norm(Kind.RMS_NORM, epsilon), [rows, gains], rows.shape, grid), shape), None)
    return True


def _sum_of_squares(t: Translation, node: ir.Node) -> bool:
    """16-bit squares need 32 bits. As the product of each row with itself, they stay in the accumulator."""
    source = _squares_summed_by(node)
    if source is None or (grid := t.plan(Kind.MATMUL, source)) is None:
        return False
    axes, count = reduced_axes(node), reduced_count(node)
    if grid.storage != INT16 or not axes or not 0 < count <= _MOST_SQUARES:
        return False
    view = t.operand(source, grid)
    kept = [axis for axis in range(view.rank) if axis not in axes]
    rows, share = product([view.shape[axis] for axis in kept]), 1 / count if op_of(node) == "ReduceMean" else 1
    total = grid.times(1 / share)
    if view.tensor.grid is None or not _LEAST_GAIN < view.tensor.grid.step**2 / total.step < 1:
        return False
    x = t.place(view, [*kept, *axes], (rows, 1, int(count)))
    y = t.add(MatMul((False, True)), [x, x], (rows, 1, 1), total)
    y = y if share == 1 else t.binary(Kind.MUL, y, t.typed(t.constant(np.full((1, 1, 1), share, FLOAT)), grid), grid)
    t.give(node, t.reshape(y, t.shape_of(node.outputs[0])), None)
    return True


def _squares_summed_by(node: ir.Node) -> ir.Value | None:
    """x, if the node is a sum or a mean of x * x with no pair between them."""
    if op_of(node) not in ("ReduceMean", "ReduceSum"):
        return operand(node) if op_of(node) == "ReduceSumSquare" else None
    square = operand(node).producer()
    return operand(square) if square is not None and power_of(square) == 2 else None
