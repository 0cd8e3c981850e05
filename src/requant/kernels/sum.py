"""An op that is linear in its activations, with constants of any shape."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import op_of, operand, rank
from requant.grid import Array
from requant.ops import affine_of

SUM_OPS = ("Add", "Sub", "Sum", "Mul", "Div", "BatchNormalization")


@dataclass(frozen=True)
class Sum:
    node: ir.Node
    terms: list[tuple[ir.Value, Array]]
    """Each activation with its factor."""
    offset: Array

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]


def match_sum(node: ir.Node) -> Sum | None:
    if (op := op_of(node)) not in SUM_OPS:
        return None
    if op == "BatchNormalization":
        affine, count = affine_of(node), rank(operand(node))
        if affine is None or count is None:
            return None
        shape = [-1] + [1] * (count - 2)
        return Sum(node, [(operand(node), affine.factor.reshape(shape))], affine.offset.reshape(shape))
    arrays = enumerate(map(values_of, node.inputs))
    constants = {at: array.astype(np.float64) for at, array in arrays if array is not None}
    if op == "Div":
        divides = 1 in constants and constants[1].all()
        return Sum(node, [(operand(node), 1 / constants[1])], np.zeros(())) if divides else None
    if op == "Mul":
        terms = [(operand(node, 1 - at), factor) for at, factor in constants.items()]
        return Sum(node, terms, np.zeros(())) if len(terms) == 1 else None
    signs = np.array([1.0, -1.0] if op == "Sub" else [1.0] * len(node.inputs))
    terms = [(operand(node, at), signs[at]) for at in range(len(node.inputs)) if at not in constants]
    return Sum(node, terms, np.asarray(sum(signs[at] * array for at, array in constants.items())))
