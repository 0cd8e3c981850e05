"""Ops on each element of several operands, with broadcasting."""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import attribute, is_float
from requant.program.ir import FLOAT, INDEX
from requant.program.layout import View
from requant.program.lower.families.pointwise import look_up
from requant.program.lower.translation import Translation, Translator, is_uniform
from requant.program.ops import Kind


def _rescaling(kind: Kind, t: Translation, node: ir.Node) -> None:
    grid = t.plan(kind, *node.inputs) if len(node.inputs) == 2 else None
    tensors, layout = t.aligned([t.operand(value, grid) for value in node.inputs])
    t.give(node, reduce(lambda x, y: t.binary(kind, x, y, grid), tensors), layout)


def _plain(kind: Kind, t: Translation, node: ir.Node) -> None:
    (x, y), layout = t.aligned([t.operand(value, None) for value in node.inputs])
    t.give(node, t.binary(kind, x, y), layout)


def _on_indices(kind: Kind, t: Translation, node: ir.Node) -> None:
    """Arithmetic on integers, whose kernels take only int32."""
    (x, y), layout = t.aligned([t.operand(value, None) for value in node.inputs])
    t.give(node, t.cast(t.binary(kind, t.cast(x, INDEX), t.cast(y, INDEX)), x.dtype), layout)


def _selecting(kind: Kind, t: Translation, node: ir.Node) -> None:
    tensors, layout = t.aligned(t.shared(kind, *node.inputs))
    t.give(node, reduce(lambda x, y: t.binary(kind, x, y), tensors), layout)


def _mean(t: Translation, node: ir.Node) -> None:
    tensors, layout = t.aligned([t.operand(value, None) for value in node.inputs])
    t.give(node, t.binary(Kind.DIV, reduce(partial(t.binary, Kind.ADD), tensors), len(tensors)), layout)


def _neg(t: Translation, node: ir.Node) -> None:
    grid = t.plan(Kind.MUL, node.inputs[0])
    view = t.operand(node.inputs[0], grid)
    minus_one = t.typed(t.constant(np.array([-1], np.float32)), grid)
    t.give(
        node, t.unary(Kind.NEG, view.tensor) if grid is None else t.binary(Kind.MUL, view.tensor, minus_one, grid), view
    )


def _div(t: Translation, node: ir.Node) -> None:
    if not is_float(node.outputs[0]):
        return _on_indices(Kind.DIV, t, node)
    divisor, grid = values_of(node.inputs[1]), t.plan(Kind.MUL, node.inputs[0])
    factor = None if divisor is None or not divisor.all() else t.constant(1 / divisor.astype(np.float32))
    if grid is not None and factor is not None and is_uniform(factor):
        (x, y), layout = t.aligned([t.operand(node.inputs[0], grid), View.of(t.typed(factor, grid))])
        t.give(node, t.binary(Kind.MUL, x, y, grid), layout)
    elif t.plan(Kind.DIV, *node.inputs) is not None or not look_up(t, node):
        _rescaling(Kind.DIV, t, node)


def _pow(t: Translation, node: ir.Node) -> None:
    exponent = values_of(node.inputs[1])
    if exponent is not None and exponent.shape in ((), (1,)) and exponent.item() == 2:
        grid = t.plan(Kind.MUL, node.inputs[0])
        view = t.operand(node.inputs[0], grid)
        t.give(node, t.binary(Kind.MUL, view.tensor, view.tensor, grid), view)
    elif not look_up(t, node):
        (x, y), layout = t.aligned([t.operand(value, None) for value in node.inputs])
        t.give(node, t.cast(t.binary(Kind.POW, t.cast(x, FLOAT), t.cast(y, FLOAT)), x.dtype), layout)


def _mod(t: Translation, node: ir.Node) -> None:
    (x, y), layout = t.aligned([t.operand(value, None) for value in node.inputs])
    a, b = (side if side.is_float else t.cast(side, INDEX) for side in (x, y))
    if not attribute(node, "fmod"):
        return t.give(node, t.cast(t.binary(Kind.FLOOR_MOD, a, b), x.dtype), layout)
    # The kernel's remainder has the sign of the divisor, and this one that of the dividend.
    rest = t.binary(Kind.FLOOR_MOD, t.unary(Kind.ABS, a), t.unary(Kind.ABS, b))
    t.give(node, t.cast(t.select(t.binary(Kind.LESS, a, 0), t.unary(Kind.NEG, rest), rest), x.dtype), layout)


def _where(t: Translation, node: ir.Node) -> None:
    tensors, layout = t.aligned([t.view(node.inputs[0]), *t.shared(Kind.SELECT, *node.inputs[1:])])
    t.give(node, t.select(*tensors), layout)


_PLAIN = {
    "Equal": Kind.EQUAL,
    "Less": Kind.LESS,
    "LessOrEqual": Kind.LESS_EQUAL,
    "Greater": Kind.GREATER,
    "GreaterOrEqual": Kind.GREATER_EQUAL,
    "And": Kind.AND,
    "Or": Kind.OR,
    "Xor": Kind.NOT_EQUAL,
}
_RESCALING = {"Add": Kind.ADD, "Sum": Kind.ADD, "Sub": Kind.SUB, "Mul": Kind.MUL, "PRelu": Kind.PRELU}

TABLE: dict[str, Translator] = {
    **{op: partial(_rescaling, kind) for op, kind in _RESCALING.items()},
    **{op: partial(_plain, kind) for op, kind in _PLAIN.items()},
    "Max": partial(_selecting, Kind.MAXIMUM),
    "Min": partial(_selecting, Kind.MINIMUM),
    "Mean": _mean,
    "Neg": _neg,
    "Div": _div,
    "Pow": _pow,
    "Mod": _mod,
    "Where": _where,
}
