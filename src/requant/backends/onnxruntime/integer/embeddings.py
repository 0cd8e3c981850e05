"""Gather rows of an integer table first, and dequantize only those."""

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import coded
from requant.graph.constants import computed, stored_of
from requant.graph.editor import Editor
from requant.graph.lifted import DEQUANTIZE
from requant.graph.nodes import attribute, name_of, nodes_of, operand, rank
from requant.grid import INT8, Array


def gather_before_dequantizing(editor: Editor) -> None:
    for node in nodes_of(editor.model, "Gather"):
        table = stored_of(node.inputs[0])
        if (
            table is not None
            and table.grid.storage.bits <= 16
            and table.grid.scale.dtype == np.float32
            and rank(operand(node, 1)) is not None
        ):
            _gather_codes(editor, node)


def _gather_codes(editor: Editor, node: ir.Node) -> None:
    table, source = stored_of(node.inputs[0]), coded(node.inputs[0])
    assert table is not None and source is not None
    edit, grid, result = editor.exact("gather-codes", node), table.grid, node.outputs[0]
    axis, indices, hint = attribute(node, "axis", 0) % len(table.shape), operand(node, 1), name_of(result)

    def gather(data: ir.Value) -> ir.Value:
        return edit.at(node, hint=f"{hint}_rows").Gather(data, indices, axis=axis)

    def per_element(entries: Array) -> ir.Value:
        """Scales or zero points for the gathered rows."""
        blocked = grid.block_size
        full = entries if blocked else entries.reshape([-1 if at == grid.axis else 1 for at in range(len(table.shape))])
        value = edit.constant(full.astype(np.float32), f"{hint}_grid")
        if blocked and grid.axis == axis:
            block = edit.constant(np.arange(table.shape[axis]) // blocked, f"{hint}_blocks")
            rows = edit.at(node).Gather(block, indices)
            return edit.at(node).Gather(value, rows, axis=axis)
        if blocked:
            columns = edit.constant(np.arange(table.shape[grid.axis or 0]) // blocked, f"{hint}_blocks")
            from_end = (grid.axis or 0) - len(table.shape) if (grid.axis or 0) > axis else grid.axis
            return edit.at(node).Gather(gather(value), columns, axis=from_end)
        if grid.axis == axis:
            return gather(value)
        # Entries along another axis broadcast against the result as they are.
        trailing = (
            len(table.shape) - (grid.axis or 0) - 1 + ((rank(indices) or 0) - 1 if (grid.axis or 0) < axis else 0)
        )
        return edit.constant(entries.astype(np.float32).reshape([-1] + [1] * trailing), f"{hint}_grid")

    codes = source.codes
    if grid.storage.bits < 8:  # Gather has no kernel for packed types
        codes = edit.constant(computed(table.codes, INT8.dtype, table.shape), f"{name_of(codes)}_int8")
    rows = gather(codes)
    rows.shape = result.shape
    if grid.per_tensor:
        edit.rebuild(
            node, edit.lifted(DEQUANTIZE, rows, grid.but(storage=INT8) if grid.storage.bits < 8 else grid, node)
        )
        return
    real = edit.at(node).Cast(rows, like=result, to=ir.DataType.FLOAT)
    if grid.zero_point.any():
        real = edit.at(node).Sub(real, per_element(grid.zero_point), like=result)
    edit.rebuild(node, edit.at(node).Mul(real, per_element(grid.scale), like=result))
