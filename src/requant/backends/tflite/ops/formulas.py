"""Functions of one element that have no operator of their own, in float."""

import math
from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from requant.backends.tflite.model import Tensor
from requant.backends.tflite.translation import Translation
from requant.graph.nodes import attribute

Formula = Callable[[Translation, ir.Node, Tensor], Tensor]

_ERF_LIMIT = 4.0
_ERF_SERIES = (-2.85566383e-06, 6.83652932e-05, -0.000563072881, -0.00026390782, 0.102803585, 1.12837517)
"""atanh(erf(x)) / x as a polynomial in x * x, highest power first. Erf comes out within 1e-6."""


def _hard_sigmoid(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    line = t.binary("ADD", t.binary("MUL", x, attribute(node, "alpha", 0.2)), attribute(node, "beta", 0.5))
    return t.clamp(line, 0.0, 1.0)


def _softplus(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    tail = t.unary("LOG", t.binary("ADD", t.unary("EXP", t.unary("NEG", t.unary("ABS", x))), 1))
    return t.binary("ADD", t.unary("RELU", x), tail)


def _exponential_unit(alpha: float, gamma: float, t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    below = t.binary("MUL", t.unary("ELU", t.binary("MINIMUM", x, 0)), attribute(node, "alpha", alpha))
    return t.binary("MUL", t.binary("ADD", t.unary("RELU", x), below), attribute(node, "gamma", gamma))


def _erf(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    """Neither format has it."""
    x = t.clamp(x, -_ERF_LIMIT, _ERF_LIMIT)
    square = t.binary("MUL", x, x)
    series = t.binary("ADD", t.binary("MUL", square, _ERF_SERIES[0]), _ERF_SERIES[1])
    for coefficient in _ERF_SERIES[2:]:
        series = t.binary("ADD", t.binary("MUL", series, square), coefficient)
    return t.unary("TANH", t.binary("MUL", series, x))


def _celu(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    alpha = attribute(node, "alpha", 1.0)
    below = t.binary("MUL", t.binary("SUB", t.unary("EXP", t.binary("DIV", x, alpha)), 1), alpha)
    return t.binary("ADD", t.unary("RELU", x), t.binary("MINIMUM", below, 0))


def _shrink(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    limit, bias = attribute(node, "lambd", 0.5), attribute(node, "bias", 0.0)
    above = t.select(t.binary("GREATER", x, limit), t.binary("SUB", x, bias), t.like(0, x))
    return t.select(t.binary("LESS", x, -limit), t.binary("ADD", x, bias), above)


def _thresholded(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    return t.select(t.binary("GREATER", x, attribute(node, "alpha", 1.0)), x, t.like(0, x))


def _root_of_product(t: Translation, x: Tensor, y: Tensor) -> Tensor:
    return t.unary("SQRT", t.binary("MUL", x, y))


def _arc(cosine: bool, t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    other = _root_of_product(t, t.binary("SUB", 1, x), t.binary("ADD", x, 1))
    return t.binary("ATAN2", other, x) if cosine else t.binary("ATAN2", x, other)


def _atan(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    """The kernel does not broadcast."""
    return t.binary("ATAN2", x, t.binary("ADD", t.binary("MUL", t.unary("TANH", x), 0), 1))


def _cosh(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    return t.binary("MUL", t.binary("ADD", t.unary("EXP", x), t.unary("EXP", t.unary("NEG", x))), 0.5)


def _log_of_one_plus(t: Translation, x: Tensor) -> Tensor:
    """The quotient makes up for what the sum loses of a small x."""
    total = t.binary("ADD", x, 1)
    kept = t.binary("SUB", total, 1)
    amended = t.binary("MUL", t.unary("LOG", total), t.binary("DIV", x, kept))
    near = t.select(t.binary("EQUAL", kept, 0), x, amended)
    return t.select(t.binary("LESS", x, 1), near, t.unary("LOG", total))


def _asinh(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    square = t.binary("MUL", x, x)
    excess = t.binary("DIV", square, t.binary("ADD", t.unary("SQRT", t.binary("ADD", square, 1)), 1))
    return t.binary("MUL", t.unary("SIGN", x), _log_of_one_plus(t, t.binary("ADD", t.unary("ABS", x), excess)))


def _acosh(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    return t.unary("LOG", t.binary("ADD", x, _root_of_product(t, t.binary("SUB", x, 1), t.binary("ADD", x, 1))))


def _atanh(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    ratio = t.binary("DIV", t.binary("ADD", x, x), t.binary("SUB", 1, x))
    return t.binary("MUL", _log_of_one_plus(t, ratio), 0.5)


def _is_inf(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    """Nothing equals NaN."""
    ends = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    above, below = (t.binary("EQUAL", x, end if attribute(node, name, 1) else math.nan) for name, end in ends)
    return t.binary("LOGICAL_OR", above, below)


FORMULAS: dict[str, Formula] = {
    "Acos": partial(_arc, True),
    "Acosh": _acosh,
    "Asin": partial(_arc, False),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": _atanh,
    "Celu": _celu,
    "Cosh": _cosh,
    "Elu": partial(_exponential_unit, 1.0, 1.0),
    "Erf": _erf,
    "HardSigmoid": _hard_sigmoid,
    "IsInf": _is_inf,
    "IsNaN": lambda t, node, x: t.binary("NOT_EQUAL", x, x),
    "Mish": lambda t, node, x: t.binary("MUL", x, t.unary("TANH", _softplus(t, node, x))),
    "Reciprocal": lambda t, node, x: t.binary("DIV", 1, x),
    "Selu": partial(_exponential_unit, 1.6732632, 1.050701),
    "Shrink": _shrink,
    "Sinh": lambda t, node, x: t.binary("MUL", t.unary("TANH", x), _cosh(t, node, x)),
    "Softplus": _softplus,
    "Softsign": lambda t, node, x: t.binary("DIV", x, t.binary("ADD", t.unary("ABS", x), 1)),
    "Swish": lambda t, node, x: t.binary(
        "MUL", x, t.unary("LOGISTIC", t.binary("MUL", x, attribute(node, "alpha", 1.0)))
    ),
    "Tan": lambda t, node, x: t.binary("DIV", t.unary("SIN", x), t.unary("COS", x)),
    "ThresholdedRelu": _thresholded,
}
