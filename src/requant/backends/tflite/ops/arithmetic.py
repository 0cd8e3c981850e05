"""Ops on each element of several operands, with broadcasting."""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from requant.backends.tflite.layout import View
from requant.backends.tflite.model import FLOAT, INDEX
from requant.backends.tflite.ops.pointwise import look_up
from requant.backends.tflite.translation import Translation, Translator, is_uniform
from requant.graph.constants import values_of
from requant.graph.nodes import attribute, is_float


def _rescaling(kind: str, t: Translation, node: ir.Node) -> None:
    grid = t.plan(kind, *node.inputs) if len(node.inputs) == 2 else None
    tensors, layout = t.aligned([t.operand(value, grid) for value in node.inputs])
    t.give(node, reduce(lambda x, y: t.binary(kind, x, y, grid), tensors), layout)


def _plain(kind: str, t: Translation, node: ir.Node) -> None:
    (x, y), layout = t.aligned([t.operand(value, None) for value in node.inputs])
    t.give(node, t.binary(kind, x, y), layout)


def _on_indices(kind: str, t: Translation, node: ir.Node) -> None:
    """These kernels take no other integers than int32."""
    (x, y), layout = t.aligned([t.operand(value, None) for value in node.inputs])
    t.give(node, t.cast(t.binary(kind, t.cast(x, INDEX), t.cast(y, INDEX)), x.dtype), layout)


def _selecting(kind: str, t: Translation, node: ir.Node) -> None:
    tensors, layout = t.aligned(t.shared(kind, *node.inputs))
    t.give(node, reduce(lambda x, y: t.binary(kind, x, y), tensors), layout)


def _mean(t: Translation, node: ir.Node) -> None:
    tensors, layout = t.aligned([t.operand(value, None) for value in node.inputs])
    t.give(node, t.binary("DIV", reduce(partial(t.binary, "ADD"), tensors), len(tensors)), layout)


def _neg(t: Translation, node: ir.Node) -> None:
    grid = t.plan("MUL", node.inputs[0])
    view = t.operand(node.inputs[0], grid)
    minus_one = t.typed(t.constant(np.array([-1], np.float32)), grid)
    t.give(node, t.unary("NEG", view.tensor) if grid is None else t.binary("MUL", view.tensor, minus_one, grid), view)


def _div(t: Translation, node: ir.Node) -> None:
    if not is_float(node.outputs[0]):
        return _on_indices("DIV", t, node)
    divisor, grid = values_of(node.inputs[1]), t.plan("MUL", node.inputs[0])
    factor = None if divisor is None or not divisor.all() else t.constant(1 / divisor.astype(np.float32))
    if grid is not None and factor is not None and is_uniform(factor):
        (x, y), layout = t.aligned([t.operand(node.inputs[0], grid), View.of(t.typed(factor, grid))])
        t.give(node, t.binary("MUL", x, y, grid), layout)
    elif t.plan("DIV", *node.inputs) is not None or not look_up(t, node):
        _rescaling("DIV", t, node)


def _pow(t: Translation, node: ir.Node) -> None:
    exponent = values_of(node.inputs[1])
    if exponent is not None and exponent.shape in ((), (1,)) and exponent.item() == 2:
        grid = t.plan("MUL", node.inputs[0])
        view = t.operand(node.inputs[0], grid)
        t.give(node, t.binary("MUL", view.tensor, view.tensor, grid), view)
    elif not look_up(t, node):
        (x, y), layout = t.aligned([t.operand(value, None) for value in node.inputs])
        t.give(node, t.cast(t.binary("POW", t.cast(x, FLOAT), t.cast(y, FLOAT)), x.dtype), layout)


def _mod(t: Translation, node: ir.Node) -> None:
    (x, y), layout = t.aligned([t.operand(value, None) for value in node.inputs])
    a, b = (side if side.is_float else t.cast(side, INDEX) for side in (x, y))
    if not attribute(node, "fmod"):
        return t.give(node, t.cast(t.binary("FLOOR_MOD", a, b), x.dtype), layout)
    # The kernel's remainder has the sign of the divisor, and this one that of the dividend.
    rest = t.binary("FLOOR_MOD", t.unary("ABS", a), t.unary("ABS", b))
    t.give(node, t.cast(t.select(t.binary("LESS", a, 0), t.unary("NEG", rest), rest), x.dtype), layout)


def _where(t: Translation, node: ir.Node) -> None:
    tensors, layout = t.aligned([t.view(node.inputs[0]), *t.shared("SELECT_V2", *node.inputs[1:])])
    t.give(node, t.select(*tensors), layout)


_PLAIN = {
    "Equal": "EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "And": "LOGICAL_AND",
    "Or": "LOGICAL_OR",
    "Xor": "NOT_EQUAL",
}
_RESCALING = {"Add": "ADD", "Sum": "ADD", "Sub": "SUB", "Mul": "MUL", "PRelu": "PRELU"}

TABLE: dict[str, Translator] = {
    **{op: partial(_rescaling, kind) for op, kind in _RESCALING.items()},
    **{op: partial(_plain, kind) for op, kind in _PLAIN.items()},
    "Max": partial(_selecting, "MAXIMUM"),
    "Min": partial(_selecting, "MINIMUM"),
    "Mean": _mean,
    "Neg": _neg,
    "Div": _div,
    "Pow": _pow,
    "Mod": _mod,
    "Where": _where,
}
