"""Make what stays in float fast, and keep ONNX Runtime from quantizing it."""

from __future__ import annotations

import onnx_ir as ir

from requant.backends.onnxruntime.matmul_nbits import pack_small_weights
from requant.backends.qoperator.codes import has_kernels
from requant.backends.qoperator.pool_windows import has_integer_pool
from requant.graph.constants import is_constant, stored_of
from requant.graph.editor import Edit, Editor
from requant.graph.nodes import (
    DEQUANTIZE,
    QUANTIZE,
    attribute,
    dims,
    grid_of,
    name_of,
    node_grid,
    nodes_of,
    op_of,
    operand,
    rank,
    readers,
)
from requant.grid import Grid
from requant.ops import clamp_limits, rule_of
from requant.ops.layers import LAYER_OPS, layers_of
from requant.passes.job import Job

_SEARCH_DEPTH = 6
_FUSED_WHATEVER_THE_GRID = "Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid Softmax Where".split()
"""The runtime fuses these between per-axis grids too, into kernels that then refuse them."""
_NARROW_SOFTMAX = 8
"""Over more classes than this, the integer Softmax is slower than the float one."""


def fence(edit: Edit, node: ir.Node, index: int = 0) -> None:
    """Hide from the optimizer where an input comes from. It sees through neither of these ops, and Flatten is free."""
    source = operand(node, index)
    op = "Flatten" if rank(source) == 2 else "Sum"
    edit.set_input(node, index, edit.add(op, [source], before=node, like=source, hint=f"{name_of(source)}_fence"))


def prepare_float_ops(job: Job) -> None:
    editor = job.editor
    for layer in layers_of(job.model):
        if not layer.node.meta.get("integer") and not editor.options.standard_ops:
            pack_small_weights(editor, layer)
    _dequantize_ahead(editor)
    for node in nodes_of(job.model, *LAYER_OPS, "Softmax", "AveragePool"):
        grid = None if node.meta.get("integer") else _source_grid(operand(node))
        if grid is not None and _would_fuse(job, node, grid):
            fence(editor.exact("keep-in-float", node), node)
    for node in nodes_of(job.model, *_FUSED_WHATEVER_THE_GRID):
        before = [grid for value in node.inputs if (grid := _source_grid(value))]
        for quantize in (reader for reader in readers(node.outputs[0]) if op_of(reader) == QUANTIZE):
            grids = [*before, node_grid(quantize)]
            if before and any(grid.storage.bits == 8 and not has_kernels(grid) for grid in grids):
                fence(editor.exact("keep-in-float", node), quantize)


def _would_fuse(job: Job, node: ir.Node, grid: Grid) -> bool:
    """Whether the runtime would turn a node that reads this grid into something wrong or slow."""
    if node.op_type == "Softmax":
        width = (dims(operand(node)) or [None])[-1] if attribute(node, "axis", -1) == -1 else None
        slower = width is None or width > _NARROW_SOFTMAX
        fuses = grid.storage.bits == 8 and _goes_to_codes(node.outputs[0])
        return fuses and job.choices.wants("float-softmax", node, usually=slower)
    if node.op_type == "AveragePool":
        return grid.storage.bits == 8 and not has_integer_pool(node) and _goes_to_codes(node.outputs[0])
    if is_constant(node.inputs[1]):  # it would round the weights, whatever the input's type
        return _goes_to_codes(node.outputs[0])
    return grid.storage.bits == 8


def _dequantize_ahead(editor: Editor) -> None:
    """The runtime never folds the DQ of a constant, and would run it at every inference."""
    for node in nodes_of(editor.model, DEQUANTIZE):
        value = node.outputs[0]
        stored = stored_of(value)
        uses = [(reader, index) for reader, index in value.uses() if not reader.meta.get("integer")] if stored else []
        if stored is not None and uses:
            edit = editor.exact("dequantize-ahead", node)
            floats = edit.constant(stored.as_floats(), f"{name_of(value)}_float")
            for reader, index in uses:
                edit.set_input(reader, index, floats)


def _source_grid(value: ir.Value | None, depth: int = _SEARCH_DEPTH) -> Grid | None:
    """The grid of the DQ that the optimizer might find here, once it has moved pairs about."""
    node = None if value is None else value.producer()
    if node is None or op_of(node) == DEQUANTIZE:
        return grid_of(value)
    return _source_grid(operand(node), depth - 1) if depth > 0 and rule_of(node).commutes else None


def _goes_to_codes(value: ir.Value, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether the optimizer might find a Q here, once it has fused biases and moved pairs about."""

    def passes(node: ir.Node) -> bool:
        folds = op_of(node) in ("Add", "Mul", "Div", "BatchNormalization") and any(map(is_constant, node.inputs))
        return folds or rule_of(node).commutes or clamp_limits(node) is not None

    return any(
        op_of(node) == QUANTIZE or (depth > 0 and passes(node) and _goes_to_codes(node.outputs[0], depth - 1))
        for node in readers(value)
    )
