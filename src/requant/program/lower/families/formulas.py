"""Functions of one element that have no operator of their own, in float."""

import math
from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from requant.graph.nodes import attribute
from requant.program.ir import Tensor
from requant.program.lower.translation import Translation
from requant.program.ops import Kind

Formula = Callable[[Translation, ir.Node, Tensor], Tensor]

_ERF_LIMIT = 4.0
_ERF_SERIES = (-2.85566383e-06, 6.83652932e-05, -0.000563072881, -0.00026390782, 0.102803585, 1.12837517)
"""atanh(erf(x)) / x as a polynomial in x * x, highest power first. Erf comes out within 1e-6."""


def _hard_sigmoid(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    line = t.binary(Kind.ADD, t.binary(Kind.MUL, x, attribute(node, "alpha", 0.2)), attribute(node, "beta", 0.5))
    return t.clamp(line, 0.0, 1.0)


def _softplus(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    tail = t.unary(Kind.LOG, t.binary(Kind.ADD, t.unary(Kind.EXP, t.unary(Kind.NEG, t.unary(Kind.ABS, x))), 1))
    return t.binary(Kind.ADD, t.unary(Kind.RELU, x), tail)


def _exponential_unit(alpha: float, gamma: float, t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    below = t.binary(Kind.MUL, t.unary(Kind.ELU, t.binary(Kind.MINIMUM, x, 0)), attribute(node, "alpha", alpha))
    return t.binary(Kind.MUL, t.binary(Kind.ADD, t.unary(Kind.RELU, x), below), attribute(node, "gamma", gamma))


def _erf(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    """Neither format has it."""
    x = t.clamp(x, -_ERF_LIMIT, _ERF_LIMIT)
    square = t.binary(Kind.MUL, x, x)
    series = t.binary(Kind.ADD, t.binary(Kind.MUL, square, _ERF_SERIES[0]), _ERF_SERIES[1])
    for coefficient in _ERF_SERIES[2:]:
        series = t.binary(Kind.ADD, t.binary(Kind.MUL, series, square), coefficient)
    return t.unary(Kind.TANH, t.binary(Kind.MUL, series, x))


def _celu(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    alpha = attribute(node, "alpha", 1.0)
    below = t.binary(Kind.MUL, t.binary(Kind.SUB, t.unary(Kind.EXP, t.binary(Kind.DIV, x, alpha)), 1), alpha)
    return t.binary(Kind.ADD, t.unary(Kind.RELU, x), t.binary(Kind.MINIMUM, below, 0))


def _shrink(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    limit, bias = attribute(node, "lambd", 0.5), attribute(node, "bias", 0.0)
    above = t.select(t.binary(Kind.GREATER, x, limit), t.binary(Kind.SUB, x, bias), t.like(0, x))
    return t.select(t.binary(Kind.LESS, x, -limit), t.binary(Kind.ADD, x, bias), above)


def _thresholded(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    return t.select(t.binary(Kind.GREATER, x, attribute(node, "alpha", 1.0)), x, t.like(0, x))


def _root_of_product(t: Translation, x: Tensor, y: Tensor) -> Tensor:
    return t.unary(Kind.SQRT, t.binary(Kind.MUL, x, y))


def _arc(cosine: bool, t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    other = _root_of_product(t, t.binary(Kind.SUB, 1, x), t.binary(Kind.ADD, x, 1))
    return t.binary(Kind.ATAN2, other, x) if cosine else t.binary(Kind.ATAN2, x, other)


def _atan(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    """The kernel does not broadcast."""
    return t.binary(Kind.ATAN2, x, t.binary(Kind.ADD, t.binary(Kind.MUL, t.unary(Kind.TANH, x), 0), 1))


def _cosh(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    return t.binary(Kind.MUL, t.binary(Kind.ADD, t.unary(Kind.EXP, x), t.unary(Kind.EXP, t.unary(Kind.NEG, x))), 0.5)


def _log_of_one_plus(t: Translation, x: Tensor) -> Tensor:
    """The quotient makes up for what the sum loses of a small x."""
    total = t.binary(Kind.ADD, x, 1)
    kept = t.binary(Kind.SUB, total, 1)
    amended = t.binary(Kind.MUL, t.unary(Kind.LOG, total), t.binary(Kind.DIV, x, kept))
    near = t.select(t.binary(Kind.EQUAL, kept, 0), x, amended)
    return t.select(t.binary(Kind.LESS, x, 1), near, t.unary(Kind.LOG, total))


def _asinh(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    square = t.binary(Kind.MUL, x, x)
    excess = t.binary(Kind.DIV, square, t.binary(Kind.ADD, t.unary(Kind.SQRT, t.binary(Kind.ADD, square, 1)), 1))
    return t.binary(
        Kind.MUL, t.unary(Kind.SIGN, x), _log_of_one_plus(t, t.binary(Kind.ADD, t.unary(Kind.ABS, x), excess))
    )


def _acosh(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    return t.unary(
        Kind.LOG, t.binary(Kind.ADD, x, _root_of_product(t, t.binary(Kind.SUB, x, 1), t.binary(Kind.ADD, x, 1)))
    )


def _atanh(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    ratio = t.binary(Kind.DIV, t.binary(Kind.ADD, x, x), t.binary(Kind.SUB, 1, x))
    return t.binary(Kind.MUL, _log_of_one_plus(t, ratio), 0.5)


def _is_inf(t: Translation, node: ir.Node, x: Tensor) -> Tensor:
    """Nothing equals NaN."""
    ends = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    above, below = (t.binary(Kind.EQUAL, x, end if attribute(node, name, 1) else math.nan) for name, end in ends)
    return t.binary(Kind.OR, above, below)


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
    "IsNaN": lambda t, node, x: t.binary(Kind.NOT_EQUAL, x, x),
    "Mish": lambda t, node, x: t.binary(Kind.MUL, x, t.unary(Kind.TANH, _softplus(t, node, x))),
    "Reciprocal": lambda t, node, x: t.binary(Kind.DIV, 1, x),
    "Selu": partial(_exponential_unit, 1.6732632, 1.050701),
    "Shrink": _shrink,
    "Sinh": lambda t, node, x: t.binary(Kind.MUL, t.unary(Kind.TANH, x), _cosh(t, node, x)),
    "Softplus": _softplus,
    "Softsign": lambda t, node, x: t.binary(Kind.DIV, x, t.binary(Kind.ADD, t.unary(Kind.ABS, x), 1)),
    "Swish": lambda t, node, x: t.binary(
        Kind.MUL, x, t.unary(Kind.SIGMOID, t.binary(Kind.MUL, x, attribute(node, "alpha", 1.0)))
    ),
    "Tan": lambda t, node, x: t.binary(Kind.DIV, t.unary(Kind.SIN, x), t.unary(Kind.COS, x)),
    "ThresholdedRelu": _thresholded,
}
