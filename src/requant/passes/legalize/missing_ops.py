"""Spell an op that the target has no integer kernel for with ops that every target has."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, values_of
from requant.graph.editor import Edit
from requant.graph.nodes import attribute, is_float, name_of, nodes_of, op_of, operand, rank
from requant.grid import INT8, Grid, Interval
from requant.ops import affine_of, clamp_limits
from requant.passes.job import Job

_Spelling = Callable[[Edit], ir.Value]


def replace_missing_ops(job: Job) -> bool:
    """Says whether it replaced any."""
    replaced = False
    for node in nodes_of(job.model, *_SPELLINGS):
        spell = _SPELLINGS[op_of(node)](node) if op_of(node) in job.target.missing_ops else None
        if (
            spell is not None
            and is_float(node.outputs[0])
            and (edit := job.editor.bounded("replace-op", node, node.op_type))
        ):
            edit.rebuild(node, spell(edit))
            replaced = True
    return replaced


def _add(edit: Edit, node: ir.Node, op: str, *inputs: ir.Value | float, **attributes: object) -> ir.Value:
    result = node.outputs[0]
    assert result.dtype is not None
    real = result.dtype.numpy()
    values = [x if isinstance(x, ir.Value) else edit.constant(np.asarray(x, real), name_of(node)) for x in inputs]
    return edit.add(op, values, attributes, before=node, like=result, hint=name_of(result))


def _batch_norm(node: ir.Node) -> _Spelling | None:
    """A depthwise Conv, in which each factor is a scale and so is not rounded. QNN refuses one of a single tap."""
    affine, source = affine_of(node), operand(node)
    if affine is None or source.dtype is None or (count := rank(source) or 0) < 3:
        return None
    real, sizes = source.dtype.numpy(), np.abs(affine.factor)
    grid = Grid.of(INT8, (np.where(sizes > 0, sizes, 1.0) / 64).astype(real), 0, 0)
    centers = (np.sign(affine.factor) * 64).astype(np.int8).reshape(-1, *[1] * (count - 1))
    codes = np.pad(centers, [(0, 0)] * 2 + [(1, 1)] * (count - 2))

    def spell(edit: Edit) -> ir.Value:
        weight = edit.stored(Stored(ir.Tensor(codes), grid), node, f"{name_of(node)}_factors")
        bias = edit.constant(affine.offset.astype(real), f"{name_of(node)}_bias")
        return _add(edit, node, "Conv", source, weight, bias, group=len(codes), pads=[1] * 2 * (count - 2))

    return spell if grid.stable else None


def _sum(node: ir.Node) -> _Spelling | None:
    def spell(edit: Edit) -> ir.Value:
        total = operand(node)
        for index in range(1, len(node.inputs)):
            total = _add(edit, node, "Add", total, operand(node, index))
            if index < len(node.inputs) - 1 and len({str(value and value.shape) for value in node.inputs}) > 1:
                total.shape = None  # a later term may broadcast it
        return total

    return spell if len(node.inputs) > 1 else None


def _square(node: ir.Node) -> _Spelling | None:
    exponent, source = values_of(node.inputs[1]), operand(node)
    if exponent is None or exponent.size != 1 or exponent.item() != 2 or exponent.ndim > (rank(source) or 0):
        return None
    return lambda edit: _add(edit, node, "Mul", source, source)


def _hard_sigmoid(node: ir.Node) -> _Spelling | None:
    def spell(edit: Edit) -> ir.Value:
        scaled = _add(edit, node, "Mul", operand(node), attribute(node, "alpha", 0.2))
        shifted = _add(edit, node, "Add", scaled, attribute(node, "beta", 0.5))
        return _clamped(edit, node, shifted, Interval(0.0, 1.0))

    return spell


def _clip(node: ir.Node) -> _Spelling | None:
    limits = clamp_limits(node)
    return (lambda edit: _clamped(edit, node, operand(node), limits)) if limits and limits != Interval() else None


def _clamped(edit: Edit, node: ir.Node, value: ir.Value, limits: Interval) -> ir.Value:
    if math.isfinite(limits.low):
        value = _add(edit, node, "Max", value, limits.low) if limits.low else _add(edit, node, "Relu", value)
    return _add(edit, node, "Min", value, limits.high) if math.isfinite(limits.high) else value


_SPELLINGS = {
    "Clip": _clip,
    "BatchNormalization": _batch_norm,
    "Sum": _sum,
    "Pow": _square,
    "HardSigmoid": _hard_sigmoid,
}
