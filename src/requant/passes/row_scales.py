"""A scale for each row of a matrix product's input, measured at run time, in standard ops:

    peaks = Max(ReduceMax(Abs(x), [-1]), 1e-20)
    y = Mul(MatMul(Pair(Div(x, peaks)), weights), peaks)

The pair has one fixed grid from -1 to 1, so any integer kernel takes the product. No row depends on another.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from requant.graph.edit import Edit
from requant.graph.nodes import dims, name_of, producer_of
from requant.grid import Array

_TINY = 1e-20
"""The peak of a row of zeros."""


def row_peaks(array: Array) -> Array:
    return np.asarray(np.abs(array).max(-1, keepdims=True, initial=_TINY))


def scaled_rows(edit: Edit, value: ir.Value, axis: int = -1) -> tuple[ir.Value, ir.Value]:
    """The value over its peaks along the axis, and those peaks."""
    at, sizes = edit.at(hint=name_of(value)), dims(value)
    largest = at.reduce("ReduceMax", at.Abs(value, like=value), [axis])
    if sizes is not None:
        sizes[axis] = 1
        largest.shape = ir.Shape(sizes)
    peaks = at.Max(largest, _TINY, like=largest)
    # A node stands after its first input, and this one must wait for its second.
    scaled = at.Div(peaks, peaks, like=value)
    producer_of(scaled).replace_input_with(0, value)
    return scaled, peaks


def scale_products(edit: Edit, value: ir.Value, products: Iterable[ir.Node]) -> ir.Value:
    """Divide the input of these MatMuls by its rows' peaks, and multiply their results by them. Gives the new input."""
    scaled, peaks = scaled_rows(edit, value)
    for node in products:
        result, at = node.outputs[0], edit.at(node, hint=name_of(node))
        product = at.MatMul(scaled, node.inputs[1], like=result)
        producer_of(product).name = node.name
        edit.supersede(result, at.Mul(product, peaks, like=result))
    return scaled
