"""The operands of a Gemm or MatMul as integer ops take them, and their product in floats."""

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import Coded, qoperator, source_of
from requant.graph.builder import Builder
from requant.graph.constants import computed
from requant.graph.nodes import attribute, name_of
from requant.grid import Array
from requant.kernels.layer import Layer


def rows_of(at: Builder, layer: Layer) -> Coded:
    left = source_of(layer.input)
    return left._replace(codes=at.Transpose(left.codes)) if attribute(layer.node, "transA") else left


def columns_of(at: Builder, layer: Layer) -> Coded:
    """The weight with one column per output channel, and a Gemm's alpha in its scale."""
    (codes, grid), stored = source_of(layer.weight), layer.stored
    if attribute(layer.node, "transB") and stored is None:
        codes = at.Transpose(codes)
    elif attribute(layer.node, "transB") and stored is not None:
        columns = computed(lambda: stored.codes().T, grid.storage.dtype, stored.shape[::-1])
        codes = at.edit.constant(columns, f"{name_of(codes)}_columns")
    return Coded(codes, grid.but(scale=grid.scale.astype(np.float64) * attribute(layer.node, "alpha", 1.0)))


def row_bias(layer: Layer) -> Array | None:
    """The bias that a product in floats can add, if there is one."""
    bias = None if layer.bias_value is None else layer.bias()
    return bias.astype(np.float32) if bias is not None and bias.ndim == 1 else None


def float_product(at: Builder, rows: Coded, columns: Coded, bias: Array | None, like: ir.Value) -> ir.Value:
    return qoperator(at, "MatMulIntegerToFloat", [rows, columns], None, bias, like=like)
