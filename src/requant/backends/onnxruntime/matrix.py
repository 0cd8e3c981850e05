"""Write integer matrix kernels by name: ONNX Runtime's other passes often get to a QDQ MatMul first, and spoil it."""

from typing import Any

import onnx_ir as ir

from requant.analysis.accumulator import bias_joins_accumulator
from requant.backends.onnxruntime.wide_inputs import Bytes, is_plain, write_byte_products
from requant.backends.qoperator.codes import between_codes, coded, qoperator, source_of, write_kernel
from requant.backends.qoperator.matrix import columns_of, float_product, row_bias
from requant.graph.constants import stored_of
from requant.graph.edit import Edit
from requant.graph.nodes import producer_of
from requant.grid import UINT8
from requant.ops.layers import Layer, layers_of
from requant.passes.job import Job


def write_matrix_kernels(job: Job) -> None:
    split: dict[ir.Value, Bytes] = {}
    for layer in layers_of(job.model, "Gemm", "MatMul"):
        source = coded(layer.input) if job.layers.is_integer(layer.node) else None
        if source is None or (edit := job.editor.bounded("integer-kernel", layer.node)) is None:
            continue
        if source.grid.storage.bits == 16:
            write_byte_products(edit, layer, split)
        else:
            _write(edit, layer)


def _write(edit: Edit, layer: Layer) -> None:
    if (constant := stored_of(layer.input)) is not None and constant.grid.storage != UINT8:
        edit.set_constant(layer.node, 0, constant.retyped(UINT8))
    node, result, sources = layer.node, layer.output, [source_of(layer.input), source_of(layer.weight)]
    at, quantize = edit.at(result.producer(), hint=layer.name), between_codes(producer_of(result), layer.input)
    if layer.op == "Gemm" and bias_joins_accumulator(layer) and (quantize or not is_plain(layer)):
        bias = None if layer.bias_value is None else source_of(layer.bias_value).codes
        flags: dict[str, Any] = {**node.attributes, "beta": None}
        if quantize is not None:
            write_kernel(edit, node, quantize, "QGemm", sources, bias, **flags)
        else:
            edit.rebuild(node, qoperator(at, "QGemm", sources, None, bias, like=result, **flags))
    elif layer.op == "MatMul" and quantize is not None and layer.bias_value is None:
        write_kernel(edit, node, quantize, "QLinearMatMul", sources)
    elif layer.op == "MatMul" or is_plain(layer):
        edit.rebuild(node, float_product(at, sources[0], columns_of(at, layer), row_bias(layer), result), result)
