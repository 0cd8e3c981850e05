"""Normalizations that an exporter spelled out: x / sqrt(mean(x * x) + epsilon).

LayerNorm, InstanceNorm and GroupNorm are this too, of an x from which its mean was subtracted.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from requant.backends.float16.analysis.ops import is_float32, power_of, reduced_count, scalar_of
from requant.graph.nodes import attribute, nodes_of, op_of, operand, sole_reader


@dataclass(frozen=True)
class SpelledNorm:
    source: ir.Value
    statistics: tuple[tuple[ir.Node, int], ...]
    """From the square to the root or its reciprocal, each with the power of the source that its output is."""
    final: ir.Node
    epsilon: float
    weight: float
    """The mean square is this times the sum of squares; 0 if the count is not known."""
    growth: float
    """How many times the largest square a statistic can be."""

    @property
    def mean_square(self) -> ir.Value:
        """What the root is taken of."""
        return [node for node, degree in self.statistics if degree == 2][-1].outputs[0]


def spelled_norms(model: ir.Model) -> list[SpelledNorm]:
    squares = (node for node in nodes_of(model, "Pow", "Mul") if is_float32(node.outputs[0]) and power_of(node) == 2)
    return [norm for node in squares if (norm := _follow(node)) is not None]


def _follow(square: ir.Node) -> SpelledNorm | None:
    reduce = sole_reader(square.outputs[0], "ReduceMean", "ReduceSum")
    if reduce is None or not attribute(reduce, "keepdims", 1):
        return None
    source, count, steps = operand(square), max(reduced_count(reduce), 1), [(square, 2), (reduce, 2)]
    weight, growth = (1 / count, 1.0) if op_of(reduce) == "ReduceMean" else (1.0, count)
    epsilon = 0.0
    while (node := sole_reader((last := steps[-1])[0].outputs[0])) is not None:
        value, degree = last[0].outputs[0], last[1]
        op, first = op_of(node), node.inputs[0] is value
        other = node.inputs[int(first)] if len(node.inputs) == 2 else None
        constant = scalar_of(other)
        if degree == 2 and op == "Add" and constant is not None and constant >= 0:
            epsilon += constant
        elif degree == 2 and (op == "Mul" or (op == "Div" and first)) and constant is not None and constant > 0:
            factor = constant if op == "Mul" else 1 / constant
            weight, epsilon, growth = weight * factor, epsilon * factor, growth * max(factor, 1)
        elif first and (degree, power := power_of(node)) in ((2, 0.5), (2, -0.5), (1, -1)):
            degree = int(degree * (power or 0))
        elif degree == 1 and op == "Div" and not first and constant == 1:
            degree = -1
        elif (degree, op) in ((1, "Div"), (-1, "Mul")) and not (op == "Div" and first) and _same(other, source):
            return SpelledNorm(source, tuple(steps), node, epsilon, weight, growth)
        else:
            return None
        steps.append((node, degree))
    return None


def _same(one: ir.Value | None, other: ir.Value) -> bool:
    """Some exporters subtract the mean twice: once for the variance, and once for the result."""
    first, second = None if one is None else one.producer(), other.producer()
    if first is None or second is None or one is other:
        return one is other
    return op_of(first) == op_of(second) == "Sub" and tuple(first.inputs) == tuple(second.inputs)
