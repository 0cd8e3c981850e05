"""Write integer matrix kernels by name: ONNX Runtime's other passes often get to a QDQ MatMul first, and spoil it."""

from collections.abc import Container
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.analysis.accumulator import bias_joins_accumulator
from requant.backends.onnxruntime.integer.codes import (
    Coded,
    between_codes,
    coded,
    has_kernels,
    qoperator,
    source_of,
    write_kernel,
)
from requant.backends.onnxruntime.integer.matrix import columns_of, float_product, row_bias
from requant.backends.onnxruntime.wide_inputs import Bytes, is_plain, write_byte_products
from requant.graph.builder import Builder
from requant.graph.constants import computed, is_constant, stored_of
from requant.graph.edit import Edit
from requant.graph.lifted import QUANTIZE, node_grid
from requant.graph.nodes import CONTRIB, dims, name_of, nodes_of, operand, producer_of, static_shape
from requant.grid import INT8, INT32, UINT8
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job

_BIAS_SHARE = 0.01
"""Of the output's step, how far rounding may move a bias."""


def write_matrix_kernels(job: Job) -> None:
    split: dict[ir.Value, Bytes] = {}
    tables = {static_shape(operand(node)) for node in nodes_of(job.model, "Gather")}
    for layer in layers_of(job.model, "Gemm", "MatMul"):
        source = coded(layer.input) if job.layers.is_integer(layer.node) else None
        if source is None or (edit := job.editor.bounded("integer-kernel", layer.node)) is None:
            continue
        if source.grid.storage.bits == 16:
            write_byte_products(edit, layer, split)
        elif not (_suits_conv_kernel(job, layer, tables) and _write_as_conv(job, edit, layer)):
            _write(job, edit, layer)


def _has_dot_product(job: Job, layer: Layer) -> bool:
    """Whether uint8 times int8 is right for all values, and so the fastest product."""
    return not job.target.saturating_pairs and source_of(layer.input).grid.storage == UINT8


def _suits_conv_kernel(job: Job, layer: Layer, tables: Container[object]) -> bool:
    """A Conv takes no empty sequence, so the length must be fixed. Weights that may be a table's keep their shape."""
    stored, sizes = layer.stored, dims(layer.input) or []
    if (
        layer.op != "MatMul"
        or stored is None
        or len(stored.shape) != 2
        or len(sizes) != 3
        or stored.shape[::-1] in tables
    ):
        return False
    symmetric = stored.grid.storage == INT8 and not stored.grid.zero_point.any()
    aligned = min(stored.shape) > 0 and stored.shape[0] % 4 == 0 and stored.shape[1] % 16 == 0
    return (
        symmetric
        and aligned
        and (sizes[1] or 0) >= job.support.costs.rows_for_conv_kernel
        and _has_dot_product(job, layer)
    )


def _write_as_conv(job: Job, edit: Edit, layer: Layer) -> bool:
    """The kernel for a Conv of one tap rounds its sums in registers, and is a tenth faster than QLinearMatMul."""
    quantize, stored = between_codes(producer_of(layer.output), layer.input), layer.stored
    bias, units = layer.bias(), layer.product_scales
    if quantize is None or stored is None or bias is None or units is None or not (units > 0).all():
        return False
    counts, (depth, width) = np.rint(bias / units), stored.shape
    # The kernel adds the input's zero point times the weights to the bias.
    fits = np.abs(counts).max() + 2 * depth * 255 * 128 <= INT32.highest
    if not fits or not np.abs(counts * units - bias).max() <= _BIAS_SHARE * node_grid(quantize).step:
        return False
    if not job.choices.wants("matmul-as-conv", layer.node):
        return False
    columns = source_of(layer.weight)
    filters = edit.constant(computed(lambda: stored.codes().T, np.int8, [width, depth, 1]), f"{layer.name}_filters")
    sources = [source_of(layer.input), columns._replace(codes=filters)]
    integer_bias = counts.astype(np.int32) if counts.any() else None
    write_kernel(edit, layer.node, quantize, f"{CONTRIB}.QLinearConv", sources, integer_bias, channels_last=1)
    return True


def _signed(job: Job, at: Builder, layer: Layer, columns: Coded) -> Coded:
    """VNNI has no product of two uint8, which takes twice as long. A cache is too large to convert at each step."""
    rows = (dims(layer.input) or [])[-2:-1]
    many = rows and (
        rows[0] >= job.support.costs.rows_for_signed_product if rows[0] is not None else not job.cache_ports
    )
    if is_constant(layer.weight) or columns.grid.storage != UINT8 or not has_kernels(columns.grid):
        return columns
    if not many or not _has_dot_product(job, layer) or not job.choices.wants("signed-operand", layer.node):
        return columns
    grid = columns.grid.shifted(INT8, INT8.lowest)
    return Coded(at.edit.lifted(QUANTIZE, layer.weight, grid, at.before, f"{name_of(columns.codes)}_signed"), grid)


def _write(job: Job, edit: Edit, layer: Layer) -> None:
    if (constant := stored_of(layer.input)) is not None and constant.grid.storage != UINT8:
        edit.set_constant(layer.node, 0, constant.retyped(UINT8))
    node, result, sources = layer.node, layer.output, [source_of(layer.input), source_of(layer.weight)]
    at, quantize = edit.at(result.producer(), hint=layer.name), between_codes(producer_of(result), layer.input)
    if layer.op == "MatMul":
        sources[1] = _signed(job, at, layer, sources[1])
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
        columns = sources[1] if layer.op == "MatMul" else columns_of(at, layer)
        edit.rebuild(node, float_product(at, sources[0], columns, row_bias(layer), result), result)
