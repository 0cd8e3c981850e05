"""Functions that an exporter spelled out in small ops: normalizations, Gelu, SiLU and HardSwish.

Matching looks through pairs, and says when it did: one op in the place of such a match would drop their rounding.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from requant.graph.constants import is_constant, scalar_of
from requant.graph.lifted import PAIR
from requant.graph.nodes import attribute, nodes_of, op_of, operand, produced_by, rank, sole_reader
from requant.ops.geometry import reduced_count

_MOST_PRODUCTS = 2
_MOST_TERMS = 5
_POLYNOMIAL_OPS = ("Add", "Mul", "Pow")
_TANH_GELU = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])


def power_of(node: ir.Node) -> float | None:
    """n, if the node computes its first input to the power n."""
    op = op_of(node)
    if op == "Pow":
        return scalar_of(node.inputs[1])
    if op == "Mul" and node.inputs[0] is node.inputs[1]:
        return 2.0
    return {"Sqrt": 0.5, "Reciprocal": -1.0}.get(op)


@dataclass(frozen=True)
class DecomposedNorm:
    """x / sqrt(mean(x * x) + epsilon), or the beginning of it.

    LayerNorm, InstanceNorm and GroupNorm are this too, of an x from which its mean was subtracted.
    """

    source: ir.Value
    statistics: tuple[tuple[ir.Node, int], ...]
    """From the square to the root or its reciprocal, each with the power of the source that its output is."""
    final: ir.Node
    """The last node that belongs to it."""
    whole: bool
    """Whether `final` gives that very formula, with no pair and no floor on the way."""
    epsilon: float
    weight: float
    """The mean square is this times the sum of squares; 0 if the count is not known."""
    growth: float
    """How many times the largest square a statistic can be."""

    @property
    def mean_square(self) -> ir.Value:
        """What the root is taken of."""
        return [node for node, degree in self.statistics if degree == 2][-1].outputs[0]

    @property
    def inner_values(self) -> list[ir.Value]:
        """The statistics, and the subtraction of the mean. Empty for a plain sum of squares."""
        values = [node.outputs[0] for node, _ in self.statistics]
        centered = produced_by(_unrounded(self.source), "Sub")
        if centered is not None and (mean := produced_by(_unrounded(operand(centered, 1)), "ReduceMean")):
            values += [centered.outputs[0], mean.outputs[0]]
        return values if len(values) > 2 else []


def decomposed_norms(model: ir.Model) -> list[DecomposedNorm]:
    squares = (node for node in nodes_of(model, "Pow", "Mul") if power_of(node) == 2)
    return [norm for node in squares if (norm := _norm_from(node)) is not None]


def _norm_from(square: ir.Node) -> DecomposedNorm | None:
    value = _rounded(square.outputs[0])
    if (reduce := sole_reader(value, "ReduceMean", "ReduceSum")) is None:
        return None
    source, count, steps = operand(square), max(reduced_count(reduce), 1), [(square, 2), (reduce, 2)]
    weight, growth = (1 / count, 1.0) if op_of(reduce) == "ReduceMean" else (1.0, count)
    epsilon, plain = 0.0, value is square.outputs[0] and bool(attribute(reduce, "keepdims", 1))
    while (node := sole_reader(value := _rounded(steps[-1][0].outputs[0]))) is not None:
        op, first, degree = op_of(node), node.inputs[0] is value, steps[-1][1]
        other = node.inputs[int(first)] if len(node.inputs) == 2 else None
        constant, plain = scalar_of(other), plain and value is steps[-1][0].outputs[0]
        if degree == 2 and op == "Add" and constant is not None and constant >= 0:
            epsilon += constant
        elif degree == 2 and (op == "Mul" or (op == "Div" and first)) and constant is not None and constant > 0:
            factor = constant if op == "Mul" else 1 / constant
            weight, epsilon, growth = weight * factor, epsilon * factor, growth * max(factor, 1)
        elif first and (degree, power := power_of(node)) in ((2, 0.5), (2, -0.5), (1, -1)):
            degree = int(degree * (power or 0))
        elif degree == 1 and op == "Div" and not first and constant == 1:
            degree = -1
        elif op in ("Add", "Max", "Clip") and all(v is None or v is value or is_constant(v) for v in node.inputs):
            plain = False
        elif (degree, op) in ((1, "Div"), (-1, "Mul")) and not (op == "Div" and first) and _same(other, source):
            return DecomposedNorm(source, tuple(steps), node, plain, epsilon, weight, growth)
        else:
            break
        steps.append((node, degree))
    return DecomposedNorm(source, tuple(steps), steps[-1][0], False, epsilon, weight, growth)


def _same(one: ir.Value | None, other: ir.Value) -> bool:
    """Some exporters subtract the mean twice: once for the variance, and once for the result."""
    first, second = produced_by(one, "Sub"), produced_by(other, "Sub")
    return one is other or (first is not None and second is not None and tuple(first.inputs) == tuple(second.inputs))


class DecomposedActivation(NamedTuple):
    op: Literal["Gelu", "TanhGelu", "Swish", "HardSwish"]
    source: ir.Value
    gate: ir.Node
    whole: bool
    """Whether no pair lies on the way."""


def decomposed_activation(last: ir.Node) -> DecomposedActivation | None:
    """x times a gate of x, with the factors in any order, if that ends in this node."""
    for factor in _factors(last.outputs[0])[0] if op_of(last) in ("Mul", "Div") else ():
        gate = _unrounded(factor).producer()
        if gate is None or (found := _gate(gate)) is None:
            continue
        activation, gain = found
        factors, number, whole = _factors(last.outputs[0], _unrounded(activation.source))
        others = [value for value in factors if value is not factor]
        if len(factors) == 2 and list(map(_unrounded, others)) == [_unrounded(activation.source)] and _is(number, gain):
            whole = (
                whole
                and activation.whole
                and factors in ([gate.outputs[0], activation.source], [activation.source, gate.outputs[0]])
            )
            return activation._replace(whole=whole)
    return None


def _gate(gate: ir.Node) -> tuple[DecomposedActivation, float] | None:
    """The function that has this gate, and the number that it is multiplied by."""
    op = op_of(gate)
    if op == "Sigmoid":
        return DecomposedActivation("Swish", operand(gate), gate, True), 1.0
    if op == "HardSigmoid" and _is(attribute(gate, "alpha", 0.2), 1 / 6) and attribute(gate, "beta", 0.5) == 0.5:
        return DecomposedActivation("HardSwish", operand(gate), gate, True), 1.0
    if op == "Clip" and list(map(scalar_of, gate.inputs[1:])) == [0, 6]:
        shifted = _unrounded(operand(gate))
        source = _addend(shifted, 3.0)
        return (
            None
            if source is None
            else (DecomposedActivation("HardSwish", source, gate, shifted is operand(gate)), 1 / 6)
        )
    term = _addend(gate.outputs[0], 1.0) if op == "Add" else None
    if (tanh := produced_by(term, "Tanh")) is not None and (source := _tanh_gelu_source(operand(tanh))) is not None:
        return DecomposedActivation("TanhGelu", source, gate, True), 0.5
    if term is None or (erf := produced_by(_unrounded(term), "Erf")) is None:
        return None
    scaled = _unrounded(operand(erf))
    factors, number, _ = _factors(scaled, depth=1)
    whole = term is erf.outputs[0] and scaled is operand(erf)
    return (
        (DecomposedActivation("Gelu", factors[0], gate, whole), 0.5)
        if len(factors) == 1 and _is(number, 0.5**0.5)
        else None
    )


def _tanh_gelu_source(value: ir.Value) -> ir.Value | None:
    """x, where the value is sqrt(2 / pi) * (x + 0.044715 * x ** 3), multiplied out in any way."""
    candidates = [value]
    for _ in range(_MOST_TERMS):
        nodes = (node for each in candidates if (node := produced_by(each, *_POLYNOMIAL_OPS)))
        candidates = list(dict.fromkeys(each for node in nodes for each in node.inputs if each is not None))
        for x in candidates:
            found = _polynomial(value, x)
            if found is not None and found.degree() == 3 and np.allclose(found.coef, _TANH_GELU, rtol=1e-6, atol=0):
                return x
    return None


def _polynomial(value: ir.Value, x: ir.Value, depth: int = _MOST_TERMS) -> Polynomial | None:
    if value is x:
        return Polynomial([0, 1])
    if (number := _number(value)) is not None:
        return Polynomial([number])
    node = produced_by(value, *_POLYNOMIAL_OPS) if depth else None
    if node is None or (left := _polynomial(operand(node), x, depth - 1)) is None:
        return None
    if op_of(node) == "Pow":
        return left ** int(power) if (power := _number(node.inputs[1]) or 0) in (2, 3) else None
    right = _polynomial(operand(node, 1), x, depth - 1)
    return None if right is None else left * right if op_of(node) == "Mul" else left + right


def _factors(
    value: ir.Value, stop: ir.Value | None = None, depth: int = _MOST_PRODUCTS
) -> tuple[list[ir.Value], float, bool]:
    """The tensors and the number whose product a value is, and whether no pair lies between the products."""
    if (number := _number(value)) is not None:
        return [], number, True
    node = produced_by(inner := _unrounded(value), "Mul", "Div") if depth else None
    if node is None or inner is stop or (op_of(node) == "Div" and not _number(node.inputs[1])):
        return [value], 1.0, True
    (left, a, first), (right, b, second) = (_factors(operand(node, side), stop, depth - 1) for side in (0, 1))
    return left + right, a * b if op_of(node) == "Mul" else a / b, first and second and inner is value


def _addend(value: ir.Value, number: float) -> ir.Value | None:
    """x, where the value is x + `number`."""
    node = produced_by(value, "Add")
    return next((node.inputs[1 - at] for at in (0, 1) if _number(node.inputs[at]) == number), None) if node else None


def _number(value: ir.Value | None) -> float | None:
    """A scalar with more axes could add some to the result."""
    return scalar_of(value) if value is not None and rank(value) in (0, 1) else None


def _is(number: float, wanted: float) -> bool:
    return math.isclose(number, wanted, rel_tol=1e-6)


def _unrounded(value: ir.Value) -> ir.Value:
    return value if (pair := produced_by(value, PAIR)) is None else _unrounded(operand(pair))


def _rounded(value: ir.Value) -> ir.Value:
    return value if (pair := sole_reader(value, PAIR)) is None else _rounded(pair.outputs[0])
