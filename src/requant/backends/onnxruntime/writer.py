"""Shape a graph for ONNX Runtime's CPU kernels, so that its optimizer finds nothing to spoil."""

from __future__ import annotations

import onnx_ir as ir

from requant.backends.onnxruntime.float_ops import shape_float_ops
from requant.backends.onnxruntime.gates import gate_on_integers
from requant.backends.onnxruntime.linear_maps import map_codes_linearly
from requant.backends.onnxruntime.pooling import use_depthwise_kernels
from requant.backends.onnxruntime.resize import upsample_by_copying
from requant.backends.onnxruntime.wide_inputs import Bytes, write_byte_products
from requant.backends.qoperator.codes import coded
from requant.backends.qoperator.embeddings import gather_before_dequantizing
from requant.backends.qoperator.floats import prepare_float_ops
from requant.backends.qoperator.matrix import write_matrix_kernel
from requant.backends.qoperator.movement import move_codes
from requant.backends.qoperator.pointwise import (
    collapse_scale_ops,
    drop_idle_ops,
    match_constant_types,
    requantize_by_table,
)
from requant.backends.qoperator.pool_windows import drop_idle_pool_attributes
from requant.graph.lower import split_pairs
from requant.ops.layers import layers_of
from requant.passes.job import Job


def shape_for_onnxruntime(job: Job) -> None:
    editor = job.editor
    drop_idle_ops(editor)
    split_pairs(editor.respell())
    drop_idle_pool_attributes(editor)
    gather_before_dequantizing(editor)
    collapse_scale_ops(editor)
    move_codes(editor)
    _write_matrix_kernels(job)
    match_constant_types(editor)
    use_depthwise_kernels(job)
    map_codes_linearly(job)
    gate_on_integers(job)
    upsample_by_copying(job)
    requantize_by_table(editor)
    shape_float_ops(job)
    prepare_float_ops(job)


def _write_matrix_kernels(job: Job) -> None:
    split: dict[ir.Value, Bytes] = {}
    for layer in layers_of(job.model, "Gemm", "MatMul"):
        source = coded(layer.input) if layer.node.meta.get("integer") else None
        if source is None or (edit := job.editor.bounded("integer-kernel", layer.node)) is None:
            continue
        if source.grid.storage.bits == 16:
            write_byte_products(edit, layer, split)
        else:
            write_matrix_kernel(edit, layer)
