"""Fold a factor for each channel, such as SmoothQuant puts before a layer, into the constants that come before it."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import (
    CONTRIB,
    attribute,
    name_of,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    produced_by,
    producer_of,
    rank,
)
from requant.grid import Array
from requant.ops import affine_of
from requant.ops.attention import fixed_size, same_sizes, split_into_heads, symbolic_sizes
from requant.passes.job import Job

_PRODUCT = f"{CONTRIB}.MatMulIntegerToFloat"
_FACTOR_RANGE = (1e-6, 1e6)
"""Beyond this, a folded constant might leave the normal floats."""

_Slots = list[tuple[ir.Node, int]]


def fold_channel_factors(job: Job) -> None:
    for node in nodes_of(job.model, "Mul", "Div"):
        affine, result = affine_of(node), node.outputs[0]
        if affine is None or affine.axis != (rank(result) or 0) - 1 or result.dtype != ir.DataType.FLOAT:
            continue
        if not (_FACTOR_RANGE[0] < np.abs(affine.factor).min() <= np.abs(affine.factor).max() < _FACTOR_RANGE[1]):
            continue
        passed: list[ir.Value] = []
        slots = _slots(operand(node, affine.source), passed)
        arrays = [array_of(owner.inputs[index]) for owner, index in slots]
        rows = [a for a in arrays if a is not None and a.size in (1, affine.factor.size) and a.size == _width(a)]
        if not slots or len(rows) < len(slots) or any(name_of(producer_of(v)) in job.editor.exact_only for v in passed):
            continue
        if edit := job.editor.bounded("fold-scale", node, f"into `{slots[0][0].name}`"):
            for slot, row in zip(slots, rows, strict=True):
                edit.set_constant(*slot, (row * affine.factor).astype(np.float32))
            for value in passed:
                value.name = edit.names.value(f"{name_of(value)}_scaled")
            edit.supersede(result, passed[0])


def _width(array: Array) -> int:
    return int(array.shape[-1]) if array.ndim else 1


def _slots(value: ir.Value, passed: list[ir.Value]) -> _Slots:
    """The inputs that scale a value's last axis if they are all scaled. `passed` gets the values that would change."""
    node = value.producer()
    if node is None or len(value.uses()) > 1 or value.is_graph_output():
        return []
    passed.append(value)
    op, count = op_of(node), rank(value) or 0
    if op == _PRODUCT or (op == "LayerNormalization" and attribute(node, "axis", -1) in (-1, count - 1)):
        if op == _PRODUCT and rank(operand(node, 1)) != 2:
            return []
        places = (3, 6) if op == _PRODUCT else (1, 2)
        return [(node, index) for index in places if optional_operand(node, index) is not None]
    if op in ("Mul", "Add") and (affine := affine_of(node)) is not None and affine.axis == count - 1:
        own = [(node, 1 - affine.source)]
        before = own if op == "Mul" else _slots(operand(node, affine.source), passed)
        return before + own if before and op == "Add" else before
    values = _attended_values(value, passed)
    return [] if values is None else _slots(values, passed)


def _attended_values(joined: ir.Value, passed: list[ir.Value]) -> ir.Value | None:
    """Attention mixes its values along the sequence, so each channel of its result comes from that one of theirs."""
    reshape = produced_by(joined, "Reshape")
    back = reshape and produced_by(reshape.inputs[0], "Transpose")
    mix = back and produced_by(back.inputs[0], "MatMul")
    forth = mix and produced_by(mix.inputs[1], "Transpose")
    parted = forth and produced_by(forth.inputs[0], "Reshape")
    if not (back and mix and forth and parted) or list(attribute(back, "perm", ())) != [0, 2, 1, 3]:
        return None
    source, between = operand(parted), [node.outputs[0] for node in (back, mix, forth, parted)]
    if split_into_heads(source) is not forth.outputs[0] or fixed_size(source, -1) != fixed_size(joined, -1):
        return None
    if not same_sizes(symbolic_sizes(between[0])[2:], symbolic_sizes(between[3])[2:]):
        return None
    if any(len(value.uses()) > 1 or value.is_graph_output() for value in between):
        return None
    passed += between
    return source
