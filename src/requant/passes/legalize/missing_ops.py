"""Spell an op that the target has no integer kernel for with ops that every target has."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from requant.graph.builder import Builder
from requant.graph.constants import Stored, values_of
from requant.graph.nodes import attribute, is_float, name_of, nodes_of, op_of, operand, rank
from requant.grid import INT8, Grid, Interval
from requant.ops import affine_of, clamp_limits
from requant.ops.depthwise import scaling_weights
from requant.passes.job import Job

_Spelling = Callable[[Builder], ir.Value]


def replace_missing_ops(job: Job) -> None:
    for node in nodes_of(job.model, *_SPELLINGS):
        spell = _SPELLINGS[op_of(node)](node) if op_of(node) in job.target.missing_ops else None
        if (
            spell is not None
            and is_float(node.outputs[0])
            and (edit := job.editor.bounded("replace-op", node, node.op_type))
        ):
            edit.rebuild(node, spell(edit.at(node, like=node.outputs[0])))


def _batch_norm(node: ir.Node) -> _Spelling | None:
    """A depthwise Conv of three taps, since some NPUs refuse a single one."""
    affine, source = affine_of(node), operand(node)
    if affine is None or source.dtype is None or (count := rank(source) or 0) < 3:
        return None
    real, (centers, scales) = source.dtype.numpy(), scaling_weights(affine.factor, count, code=64)
    grid = Grid.of(INT8, scales.astype(real), 0, 0)
    codes = np.pad(centers, [(0, 0)] * 2 + [(1, 1)] * (count - 2))

    def spell(at: Builder) -> ir.Value:
        weight = at.edit.stored(Stored(ir.Tensor(codes), grid), node, f"{name_of(node)}_factors")
        return at.Conv(source, weight, affine.offset.astype(real), group=len(codes), pads=[1] * 2 * (count - 2))

    return spell if grid.stable else None


def _sum(node: ir.Node) -> _Spelling | None:
    def spell(at: Builder) -> ir.Value:
        total = operand(node)
        for index in range(1, len(node.inputs)):
            total = at.Add(total, operand(node, index))
            if index < len(node.inputs) - 1 and len({str(value and value.shape) for value in node.inputs}) > 1:
                total.shape = None  # a later term may broadcast it
        return total

    return spell if len(node.inputs) > 1 else None


def _square(node: ir.Node) -> _Spelling | None:
    exponent, source = values_of(node.inputs[1]), operand(node)
    if exponent is None or exponent.size != 1 or exponent.item() != 2 or exponent.ndim > (rank(source) or 0):
        return None
    return lambda at: at.Mul(source, source)


def _hard_sigmoid(node: ir.Node) -> _Spelling | None:
    def spell(at: Builder) -> ir.Value:
        scaled = at.Mul(operand(node), attribute(node, "alpha", 0.2))
        shifted = at.Add(scaled, attribute(node, "beta", 0.5))
        return _clamped(at, shifted, Interval(0.0, 1.0))

    return spell


def _clip(node: ir.Node) -> _Spelling | None:
    limits = clamp_limits(node)
    return (lambda at: _clamped(at, operand(node), limits)) if limits and limits != Interval() else None


def _clamped(at: Builder, value: ir.Value, limits: Interval) -> ir.Value:
    if math.isfinite(limits.low):
        value = at.Max(value, limits.low) if limits.low else at.Relu(value)
    return at.Min(value, limits.high) if math.isfinite(limits.high) else value


_SPELLINGS = {
    "Clip": _clip,
    "BatchNormalization": _batch_norm,
    "Sum": _sum,
    "Pow": _square,
    "HardSigmoid": _hard_sigmoid,
}
