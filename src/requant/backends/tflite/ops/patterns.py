"""Runs of float nodes that are one kernel. They are matched at their last node; the others then go unread."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.model import FLOAT
from requant.backends.tflite.translation import Translation
from requant.graph.constants import values_of
from requant.graph.nodes import attribute, op_of, operand, optional_operand, produced_by, rank


def translate_pattern(t: Translation, node: ir.Node) -> bool:
    if (source := _gelu_input(node)) is not None:
        grid = t.plan("GELU", source)
        view = t.operand(source, grid)
        t.give(node, t.unary("GELU", view.tensor, grid), view)
        return True
    found = _rms_norm_input(node) if "RMS_NORM" in t.dialect.more_kernels else None
    return found is not None and rms_norm(t, node, *found)


def rms_norm(t: Translation, node: ir.Node, source: ir.Value, epsilon: float) -> bool:
    """Over the last axis and without a gain, if it can run on codes."""
    grid, shape = t.plan("RMS_NORM", source), t.view(source).shape
    if grid is None or len(shape) not in (3, 4) or isinstance(shape[-1], str):
        return False
    x, gain = t.place(t.operand(source, grid)), t.typed(t.constant(np.ones(shape[-1], FLOAT)), grid)
    t.give(node, t.add("RMS_NORM", [x, gain], shape, grid, epsilon=epsilon), None)
    return True


def _number(value: ir.Value | None) -> float | None:
    array = values_of(value) if value is not None and value.shape is not None and len(value.shape) <= 1 else None
    return float(array.item()) if array is not None and array.size == 1 else None


def _beside(value: ir.Value | None, op: str, number: float) -> ir.Value | None:
    """x, where the value is `x op number`."""
    node = produced_by(value, op)
    for side in () if node is None else (1, 0) if op in ("Add", "Mul") else (1,):
        assert node is not None
        if math.isclose(_number(node.inputs[side]) or 0.0, number, rel_tol=1e-6):
            return node.inputs[1 - side]
    return None


def _factors(value: ir.Value, depth: int = 2) -> list[ir.Value]:
    node = produced_by(value, "Mul") if depth else None
    return [value] if node is None else [f for side in (0, 1) for f in _factors(operand(node, side), depth - 1)]


def _gelu_input(node: ir.Node) -> ir.Value | None:
    """x * (1 + erf(x / sqrt(2))) * 0.5, with the factors in any order."""
    factors = _factors(node.outputs[0]) if op_of(node) == "Mul" else []
    for gate in factors if len(factors) == 3 else ():
        erf = produced_by(_beside(gate, "Add", 1.0), "Erf")
        x = erf and (_beside(operand(erf), "Div", math.sqrt(2)) or _beside(operand(erf), "Mul", math.sqrt(0.5)))
        if isinstance(x, ir.Value) and x in factors and 0.5 in map(_number, factors):
            return x
    return None


def _rms_norm_input(node: ir.Node) -> tuple[ir.Value, float] | None:
    """x / sqrt(mean(x * x) + epsilon), and epsilon."""
    for side in (0, 1) if op_of(node) == "Mul" else (0,) if op_of(node) == "Div" else ():
        x, other = operand(node, side), operand(node, 1 - side)
        root = produced_by(other if op_of(node) == "Div" else _inverted(other), "Sqrt")
        total = None if root is None else produced_by(operand(root), "Add")
        for at in () if total is None else (0, 1):
            assert total is not None
            mean, epsilon = produced_by(total.inputs[at], "ReduceMean"), _number(total.inputs[1 - at])
            if mean is not None and epsilon is not None and _averages_squares(mean, x):
                return x, epsilon
    return None


def _inverted(value: ir.Value) -> ir.Value | None:
    node = produced_by(value, "Reciprocal", "Div")
    return node.inputs[-1] if node is not None and (len(node.inputs) == 1 or _number(node.inputs[0]) == 1) else None


def _averages_squares(mean: ir.Node, x: ir.Value) -> bool:
    axes = np.ravel(attribute(mean, "axes", values_of(optional_operand(mean, 1)))).tolist()
    squares = _beside(operand(mean), "Pow", 2.0) is x or _factors(operand(mean), 1) == [x, x]
    return squares and bool(attribute(mean, "keepdims", 1)) and axes in ([-1], [(rank(x) or 0) - 1])
