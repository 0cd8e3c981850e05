"""Gather rows of an integer table first, and dequantize only those."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant.backends.qoperator.codes import coded
from requant.graph.constants import computed, stored_of
from requant.graph.editor import Editor
from requant.graph.nodes import DEQUANTIZE, attribute, name_of, nodes_of, operand, rank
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
        return edit.add("Gather", [data, indices], {"axis": axis}, before=node, dtype=data.dtype, hint=f"{hint}_rows")

    def per_element(entries: Array) -> ir.Value:
        """Scales or zero points for the gathered rows."""
        blocked = grid.block_size
        full = entries if blocked else entries.reshape([-1 if at == grid.axis else 1 for at in range(len(table.shape))])
        value = edit.constant(full.astype(np.float32), f"{hint}_grid")
        if blocked and grid.axis == axis:
            block = edit.constant(np.arange(table.shape[axis]) // blocked, f"{hint}_blocks")
            rows = edit.add("Gather", [block, indices], before=node, dtype=ir.DataType.INT64)
            return edit.add("Gather", [value, rows], {"axis": axis}, before=node, dtype=value.dtype)
        if blocked:
            columns = edit.constant(np.arange(table.shape[grid.axis or 0]) // blocked, f"{hint}_blocks")
            from_end = {"axis": (grid.axis or 0) - len(table.shape) if (grid.axis or 0) > axis else grid.axis}
            return edit.add("Gather", [gather(value), columns], from_end, before=node, dtype=value.dtype)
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
    real = edit.add("Cast", [rows], {"to": ir.DataType.FLOAT}, before=node, like=result)
    if grid.zero_point.any():
        real = edit.add("Sub", [real, per_element(grid.zero_point)], before=node, like=result)
    edit.rebuild(node, edit.add("Mul", [real, per_element(grid.scale)], before=node, like=result))
