"""Give the ops that stay in float their constants as floats."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.pointwise import reads_coded_constants
from requant.graph.builder import Input
from requant.graph.constants import Stored, computed, stored_of
from requant.graph.edit import Edit
from requant.graph.lifted import DEQUANTIZE
from requant.graph.nodes import name_of, nodes_of, operand
from requant.grid import Array
from requant.passes.job import Job

FEW_WEIGHTS = 1 << 14


def dequantize_ahead(job: Job, exact_only: Container[ir.Node]) -> None:
    """The runtime never folds the DQ of a constant, and would run it at every inference."""
    editor = job.editor

    def reads_codes(node: ir.Node) -> bool:
        coded_op = not editor.options.standard_ops and reads_coded_constants(node)
        return job.layers.is_integer(node) or node in exact_only or coded_op

    for node in nodes_of(editor.model, DEQUANTIZE):
        value = node.outputs[0]
        stored = stored_of(value)
        uses = [(reader, index) for reader, index in value.uses() if not reads_codes(reader)] if stored else []
        if stored is not None and uses:
            edit = editor.exact("dequantize-ahead", node)
            floats = _folded_at_load(edit, node, stored) or edit.constant(stored.as_floats(), f"{name_of(value)}_float")
            for reader, index in uses:
                edit.set_input(reader, index, floats)


def _folded_at_load(edit: Edit, node: ir.Node, stored: Stored) -> ir.Value | None:
    """The same arithmetic in ops that the runtime does fold, so that the file keeps its small codes."""
    grid = stored.grid
    if stored.tensor.size < FEW_WEIGHTS or grid.storage.bits > 8 or grid.scale.dtype != np.float32:
        return None
    at, codes = edit.at(node, hint=name_of(node.outputs[0]), like=node.outputs[0]), operand(node)
    if grid.storage.bits < 8:  # older releases have no Cast of packed types
        codes = edit.constant(computed(stored.codes, np.int8, stored.shape), f"{name_of(codes)}_int8")

    def spread(entries: Array) -> Input:
        if not grid.block_size:
            return grid.spread(entries, stored.shape)
        blocks = np.arange(stored.shape[grid.axis or 0]) // grid.block_size
        return at.Gather(np.ascontiguousarray(np.broadcast_to(entries, grid.scale.shape)), blocks, axis=grid.axis)

    counts = at.Cast(codes, to=ir.DataType.FLOAT)
    if grid.zero_point.any():
        counts = at.Sub(counts, spread(grid.zero_point.astype(np.float32)))
    return at.Mul(counts, spread(grid.scale))
