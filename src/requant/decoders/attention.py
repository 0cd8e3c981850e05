"""Find attention in a graph, whether it is one op or a product and a Softmax. The graph need not be lifted."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import onnx_ir as ir

from requant.graph.nodes import CONTRIB, op_of, operand, readers
from requant.ops import Kind, rule_of
from requant.ops.qoperators import is_layer


class FusedAttention(NamedTuple):
    """The positions of a fused op's inputs."""

    keys: int
    masks: tuple[int, ...]
    positions: tuple[int, ...]
    caches: dict[int, int]
    """Each past, with the position of its present among the outputs."""


FUSED = {
    "Attention": FusedAttention(1, (3,), (), {4: 1, 5: 2}),
    f"{CONTRIB}.Attention": FusedAttention(0, (3, 5), (), {4: 1}),
    f"{CONTRIB}.QAttention": FusedAttention(0, (5,), (), {8: 1}),
    f"{CONTRIB}.MultiHeadAttention": FusedAttention(1, (4, 5), (), {6: 1, 7: 2}),
    f"{CONTRIB}.GroupQueryAttention": FusedAttention(0, (10,), (9,), {3: 1, 4: 2}),
}
CONVERSIONS = frozenset(
    "Pair Quantize Dequantize QuantizeLinear DequantizeLinear DynamicQuantizeLinear Identity Cast CastLike".split()
)
"""These change how a value is stored, and not what it means."""
_BETWEEN_PRODUCT_AND_SOFTMAX = frozenset("Add Sum Sub Mul Div Where Min Max Clip Tanh QLinearAdd QLinearMul".split())
_MOST_NODES = 64


def moves_values(node: ir.Node) -> bool:
    return node.op_type in CONVERSIONS or rule_of(node).kind in (Kind.MOVE, Kind.JOIN)


def is_product(node: ir.Node) -> bool:
    return is_layer(node.op_type) or node.op_type == "Einsum"


def factors_of(product: ir.Node) -> tuple[ir.Value, ir.Value]:
    second = 3 if product.op_type.startswith(("QLinear", "QGemm")) else min(len(product.inputs) - 1, 1)
    return operand(product), operand(product, second)


def keys_of(softmax: ir.Node, activations: Container[ir.Value]) -> ir.Value | None:
    """The keys, if the Softmax reads a product of two activations."""
    values = [operand(softmax)]
    for value in values:
        if (node := value.producer()) is None or len(values) > _MOST_NODES:
            continue
        if is_product(node):
            if all(factor in activations for factor in factors_of(node)):
                return factors_of(node)[1]
        elif moves_values(node) or node.op_type in _BETWEEN_PRODUCT_AND_SOFTMAX:
            values += [each for each in node.inputs if each is not None and each in activations and each not in values]
    return None


def attended_keys(bias: ir.Value, activations: Container[ir.Value]) -> Iterator[ir.Value]:
    """The keys of each attention whose scores this value joins."""
    values = {bias: None}
    pending = [bias]
    for value in pending:
        for node, index in value.uses():
            if (fused := FUSED.get(op_of(node))) is not None and index in fused.masks:
                yield node.inputs[fused.keys] or operand(node)
            elif node.op_type in ("Softmax", "QLinearSoftmax"):
                yield from filter(None, [keys_of(node, activations)])
            elif (moves_values(node) or node.op_type in _BETWEEN_PRODUCT_AND_SOFTMAX) and node.outputs[0] not in values:
                values[node.outputs[0]] = None
                pending.append(node.outputs[0])


def is_attended(value: ir.Value, activations: Container[ir.Value]) -> bool:
    """True if the value is read as keys or values: by a fused op, or by a product of two activations."""
    values = [value]
    for each in values:
        for node in readers(each):
            if op_of(node) in FUSED or (is_product(node) and all(x in activations for x in factors_of(node))):
                return True
            if (moves_values(node) or node.op_type in ("Mul", "Div")) and len(values) < _MOST_NODES:
                values.append(node.outputs[0])
    return False
