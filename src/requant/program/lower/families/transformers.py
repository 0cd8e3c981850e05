"""The parts of a transformer that are one kernel each in a back end with `fused_kernels`."""

import math

import numpy as np
import onnx_ir as ir

from requant.analysis.dynamic import MEASURES, has_run_time_scale, multiplies_blocks
from requant.graph.constants import array_of
from requant.graph.nodes import attribute, op_of, operand, optional_operand, produced_by, rank
from requant.grid import UINT8
from requant.ops.geometry import reduced_axes, reduced_count
from requant.program.ir import FLOAT
from requant.program.lower.families.attention import translate_attention
from requant.program.lower.translation import UNIT_CODES, Translation
from requant.program.ops import BLOCK_END_BYTES, Kind, RoundBlocks, Standardize


def translate_fused(t: Translation, node: ir.Node) -> bool:
    """Patterns are matched at their last node; the others then go unread."""
    op = op_of(node)
    if op == MEASURES:
        _measure(t, node)
    elif has_run_time_scale(node.outputs[0]):
        view, (scale, zero) = t.view(operand(node)), t.run_time_parameters(node)
        centered = t.binary(Kind.SUB, t.cast(view.tensor, FLOAT), zero)
        t.give(node, t.binary(Kind.MUL, centered, scale), view)
    elif multiplies_blocks(node):
        _block_product(t, node)
    else:
        return translate_attention(t, node) if op == "MatMul" else _decomposed_norm(t, node)
    return True


def _measure(t: Translation, node: ir.Node) -> None:
    view = t.operand(operand(node), None)
    measured = t.add(Kind.MEASURE, [view.tensor], (2,), FLOAT)
    t.give(node, t.add(Kind.QUANTIZE_MEASURED, [view.tensor, measured], view.tensor.shape, UNIT_CODES), view)
    scale, zero = (t.reshape(t.slice(measured, [slice(at, at + 1)]), ()) for at in (0, 1))
    t.give(node, scale, None, 1)
    t.give(node, t.cast(zero, UINT8.dtype), None, 2)
    t.measured[tuple(node.outputs[1:])] = measured


def _decomposed_norm(t: Translation, node: ir.Node) -> bool:
    if (norm := t.norms.get(node)) is None or not _averages_rows(total := norm.statistics[1][0], norm.weight):
        return False
    source, centering = norm.source, produced_by(norm.source, "Sub")
    mean = centering and produced_by(centering.inputs[1], "ReduceMean")
    centered = bool(centering and mean and mean.inputs[0] is centering.inputs[0] and attribute(mean, "keepdims", 1))
    centered = centered and mean is not None and reduced_axes(mean) == reduced_axes(total)
    view = t.operand(operand(centering) if centering and centered else source, None)
    t.give(node, t.unary(Standardize(norm.epsilon, centered), t.place(view)), None)
    return True


def _averages_rows(total: ir.Node, weight: float) -> bool:
    return reduced_axes(total) == [(rank(operand(total)) or 0) - 1] and math.isclose(weight * reduced_count(total), 1)


def _block_product(t: Translation, node: ir.Node) -> None:
    size, outputs = attribute(node, "block_size"), attribute(node, "N")
    x, count = t.place(t.operand(operand(node), None)), attribute(node, "K") // size
    t.require_equal(x.shape[-1], size * count)
    rounded = t.shared_result(RoundBlocks(size), x, (*x.shape[:-1], count * (size + BLOCK_END_BYTES)), UINT8.dtype)
    codes = t.weight(lambda: np.asarray(array_of(node.inputs[1])).reshape(outputs, count, size // 2))
    constants = [codes, t.constant(np.asarray(array_of(node.inputs[2])).reshape(outputs, count), role="scales")]
    if (zeros := array_of(optional_operand(node, 3))) is not None:
        halves = np.stack([zeros & 15, zeros >> 4], -1).reshape(outputs, -1)
        constants.append(t.constant(halves[:, :count], role="zeros"))
    y = t.add(Kind.BLOCK_PRODUCT, [rounded, *constants], (*x.shape[:-1], outputs), FLOAT)
    bias = array_of(optional_operand(node, 5))
    t.give(node, y if bias is None else t.binary(Kind.ADD, y, bias), None)
