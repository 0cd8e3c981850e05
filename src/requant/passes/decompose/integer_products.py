"""ConvInteger and MatMulInteger whose sums stay integers, as float layers that give the same sums."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import dims, op_of, operand, optional_operand, rank
from requant.passes.decompose.expansion import Expansion, Recipe, Results

INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
_EXACT = 2**24
"""float32 holds every whole number up to here."""
_BITS = 8


def exact_product(node: ir.Node) -> Recipe | None:
    """Where a sum could pass what float32 holds, the input goes through the layer a few bits at a time."""
    convolves, shape = op_of(node) == "ConvInteger", dims(operand(node, 1))
    if not shape:
        return None
    summed = tuple(range(1, len(shape))) if convolves else (max(len(shape) - 2, 0),)
    weight, zero = array_of(node.inputs[1]), array_of(given := optional_operand(node, 3))
    if weight is not None and (given is None or zero is not None):
        zero = np.zeros(1) if zero is None else zero
        weight = weight.astype(np.float32) - zero.astype(np.float32).reshape(
            (-1, *[1] * len(summed)) if convolves else zero.shape
        )
        load = float(np.abs(weight).sum(summed, dtype=np.float64).max(initial=1))
    else:
        weight, load = None, 255.0 * math.prod(shape[axis] or _EXACT for axis in summed)
    bits = min(int(math.log2(_EXACT / load)), _BITS)

    def centered(at: Expansion, index: int, trailing: int) -> ir.Value:
        real, zero = at.Cast(operand(node, index), to=ir.DataType.FLOAT), optional_operand(node, index + 2)
        if zero is None:
            return real
        shift = at.Cast(zero, to=ir.DataType.FLOAT)
        return at.Sub(
            real, at.Reshape(shift, [-1, *[1] * trailing]) if rank(zero) == 1 and dims(zero) != [1] else shift
        )

    def spell(at: Expansion) -> Results:
        rest, digits = centered(at, 0, 1), list[ir.Value]()
        factors = centered(at, 1, len(summed) * convolves) if weight is None else at.edit.constant(weight, at.hint)
        for _ in range(math.ceil(_BITS / bits) - 1):
            upper = at.Floor(at.Mul(rest, 2.0**-bits))
            digits, rest = [at.Sub(rest, at.Mul(upper, 2.0**bits)), *digits], upper
        layer = at.Conv if convolves else at.MatMul
        sums = [at.Cast(layer(digit, factors, **node.attributes), to=ir.DataType.INT32) for digit in (rest, *digits)]
        return [reduce(lambda total, each: at.Add(at.Mul(total, 2**bits), each), sums)]

    return spell if bits > 0 else None
