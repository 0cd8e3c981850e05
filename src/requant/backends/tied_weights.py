"""Store shared weights once: those that several layers read, and an embedding table that is also a layer's weights."""

import hashlib
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from requant.frontend.lift import RAW_OPS, read_grid
from requant.graph.constants import LAZY_FROM, Stored, array_of, read, shape_of, tensor_of
from requant.graph.edit import Edit
from requant.graph.editor import Editor
from requant.graph.lower import tidy
from requant.graph.nodes import nodes_of, operand, produced_by, rank
from requant.grid import Grid
from requant.ops.qoperators import is_layer

_FEW_WEIGHTS = 1024
_LARGEST_FOLD = 1 << 30
"""ONNX Runtime folds no constant of more bytes, and would transpose it at every run."""


def store_equal_weights_once(edit: Edit) -> None:
    """For a lowered model. Passes give each layer its own copy of the weights that they change."""
    alike: dict[object, list[ir.Value]] = defaultdict(list)
    for value in edit.model.graph.initializers.values():
        if (tensor := tensor_of(value)) is not None and tensor.size >= _FEW_WEIGHTS and not value.is_graph_output():
            alike[tensor.dtype, shape_of(tensor)].append(value)
    for values in (values for values in alike.values() if len(values) > 1):
        first: dict[bytes, ir.Value] = {}
        for value in values:
            digest = hashlib.sha256(np.ascontiguousarray(array_of(value)).view(np.uint8).data).digest()
            if (twin := first.setdefault(digest, value)) is not value:
                edit.replace(value, twin)
    tidy(edit.model)


def store_tied_weights_once(editor: Editor) -> None:
    """For a lowered model. The layer keeps its constants, and the table becomes their Transpose, which a runtime folds
    as it loads the model."""
    tables = dict.fromkeys(operand(node) for node in nodes_of(editor.model, "Gather"))
    layers = (node for node in nodes_of(editor.model) if is_layer(node.op_type))
    weights = [value for node in layers for value in node.inputs[1:] if value is not None and rank(value) == 2]
    # A float layer may get its weights from codes, by arithmetic that the runtime folds.
    weights += [operand(node) for node in nodes_of(editor.model, "Cast") if rank(operand(node)) == 2]
    for table in tables:
        if (tensor := _tensor_behind(table)) is None or tensor.size < LAZY_FROM or tensor.nbytes >= _LARGEST_FOLD:
            continue
        if any(node.op_type != "Gather" for node in table.consumers()):
            continue
        if (weight := next((weight for weight in weights if _are_tied(table, weight)), None)) is not None:
            _read_from(editor, table, weight)
            tidy(editor.model)


def _tensor_behind(value: ir.Value) -> ir.TensorProtocol | None:
    node = produced_by(value, *RAW_OPS)
    return tensor_of(value if node is None else operand(node))


def _stored(value: ir.Value) -> Stored | None:
    node, tensor = produced_by(value, *RAW_OPS), _tensor_behind(value)
    grid = None if node is None else read_grid(node)
    return Stored(tensor, grid) if tensor is not None and isinstance(grid, Grid) else None


def _are_tied(table: ir.Value, weight: ir.Value) -> bool:
    rows, columns = _tensor_behind(table), _tensor_behind(weight)
    if rows is None or columns is None or shape_of(rows) != shape_of(columns)[::-1] or table.dtype != weight.dtype:
        return False
    if table.producer() is None and weight.producer() is None:
        return np.array_equal(read(rows), read(columns).T)
    first, second = _stored(table), _stored(weight)
    if first is None or second is None or first.grid.block_size != second.grid.block_size:
        return False
    crossed = first.grid.axis == (None if second.grid.axis is None else 1 - second.grid.axis)
    same_scales = crossed and np.array_equal(first.grid.scale, second.grid.scale.T)
    return same_scales and np.array_equal(first.centered(), second.centered().T)


def _read_from(editor: Editor, table: ir.Value, weight: ir.Value) -> None:
    edit, source, stored = editor.exact("share-weights", table), weight.producer(), _stored(weight)
    for gather in table.consumers():
        at = edit.at(gather)
        parts = [weight] if source is None else [value for value in source.inputs if value is not None]
        turned = [at.Transpose(part, perm=[1, 0]) if rank(part) == 2 else part for part in parts]
        if source is not None and stored is not None:
            axis, op = stored.grid.axis, f"{source.domain}.{source.op_type}"
            layout = {"axis": None if axis is None else 1 - axis, "block_size": stored.grid.block_size or None}
            turned = [at[op](*turned, like=table, **layout)]
        edit.set_input(gather, 0, turned[0])
