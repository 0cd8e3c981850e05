"""Write integer matrix kernels by name: ONNX Runtime's other passes often get to a QDQ MatMul first, and spoil it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant.analysis.accumulator import bias_joins_accumulator
from requant.backends.qoperator.codes import Coded, between_codes, coded, write_kernel
from requant.graph.constants import computed, stored_of
from requant.graph.editor import Edit, producer_of
from requant.graph.lower import parameters
from requant.graph.nodes import CONTRIB, attribute, name_of, node_grid
from requant.grid import UINT8
from requant.ops.layers import Layer


def write_matrix_kernel(edit: Edit, layer: Layer) -> None:
    """For a Gemm or MatMul that nothing blocks."""
    if (constant := stored_of(layer.input)) is not None and constant.grid.storage != UINT8:
        unsigned = constant.grid.shifted(UINT8, -constant.grid.storage.lowest).full
        edit.set_input(layer.node, 0, edit.stored(constant.recoded(unsigned), layer.node, name_of(layer.input)))
    left, right = coded(layer.input), coded(layer.weight)
    assert left is not None and right is not None
    quantize = between_codes(producer_of(layer.output), layer.input)
    result = [] if quantize is None else parameters(edit, node_grid(quantize), name_of(layer.output))
    if layer.op == "Gemm" and bias_joins_accumulator(layer) and (quantize or not is_plain(layer)):
        bias = coded(layer.bias_value)
        inputs = [*left.operands(edit), *right.operands(edit), None if bias is None else bias.codes, *result]
        flags = {name: attr for name, attr in layer.node.attributes.items() if name != "beta"}
        if quantize is not None:
            write_kernel(edit, layer.node, quantize, "QGemm", inputs, flags, CONTRIB)
        else:
            edit.rebuild(
                layer.node, edit.add("QGemm", inputs, flags, before=layer.node, like=layer.output, domain=CONTRIB)
            )
    elif layer.op == "MatMul" and quantize is not None and layer.bias_value is None:
        write_kernel(
            edit, layer.node, quantize, "QLinearMatMul", [*left.operands(edit), *right.operands(edit), *result]
        )
    elif layer.op == "MatMul" or is_plain(layer):
        product = float_product(edit, layer, left, weight_columns(edit, layer), with_bias=True)
        edit.rebuild(layer.node, product, layer.output)


def is_plain(layer: Layer) -> bool:
    """Whether a Gemm is a MatMul with constant weights, plus a row."""
    bias = layer.bias()
    flags = attribute(layer.node, "transA") or attribute(layer.node, "alpha", 1.0) != 1
    return layer.stored is not None and bias is not None and bias.ndim == 1 and not flags


def weight_columns(edit: Edit, layer: Layer) -> Coded:
    """The weight with one column per output channel."""
    stored, weight = layer.stored, coded(layer.weight)
    assert weight is not None
    if stored is None or not attribute(layer.node, "transB"):
        return weight
    columns = computed(lambda: stored.codes().T, stored.grid.storage.dtype, stored.shape[::-1])
    return Coded(edit.constant(columns, f"{name_of(weight.codes)}_columns"), weight.grid)


def float_product(edit: Edit, layer: Layer, left: Coded, right: Coded, *, with_bias: bool = False) -> ir.Value:
    inputs = [value for pair in zip(left.operands(edit), right.operands(edit), strict=True) for value in pair]
    if with_bias and layer.bias_value is not None:
        inputs.append(edit.constant(np.asarray(layer.bias(), np.float32), f"{layer.name}_bias"))
    return edit.add("MatMulIntegerToFloat", inputs, before=layer.output.producer(), like=layer.output, domain=CONTRIB)
