"""Keep narrow weights packed, in ONNX Runtime's MatMulNBits and GatherBlockQuantized."""

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.versions import PACKED_BITS, first_with, serves
from requant.backends.qoperator.codes import coded
from requant.graph.constants import Stored, computed, stored_of
from requant.graph.edit import Edit
from requant.graph.editor import Editor
from requant.graph.lifted import grid_of
from requant.graph.lower import parameters
from requant.graph.nodes import CONTRIB, attribute, name_of, nodes_of, operand
from requant.grid import Array
from requant.ops.layers import Layer, layers_of
from requant.passes.job import Job

_BLOCK_SIZES = (16, 32, 64, 128, 256)
_USUAL_BLOCK = 32
_FLOAT_PRODUCTS, _INT8_PRODUCTS = 1, 4
"""Values of the kernel's `accuracy_level`."""


def round_inputs_at_run_time(job: Job) -> None:
    """Where calibration left a MatMul without an input grid, the kernel measures one for each block of each row."""
    if job.target.complete != "layers" or job.editor.options.standard_ops:
        return
    for layer in layers_of(job.model, "MatMul"):
        stored, grid = _packable(layer), grid_of(layer.input)
        if stored is None or (grid is not None and (grid.storage.bits > 8 or not stored.grid.block_size)):
            continue
        if not serves(job.target, PACKED_BITS[stored.grid.storage.bits]):
            continue
        if job.why_float(layer) and (edit := job.editor.lossy("round-inputs", layer.node, allow="calibrate")):
            job.layers.decide(layer, None)
            _pack(edit, layer, stored, _INT8_PRODUCTS)
    for node in nodes_of(job.model, f"{CONTRIB}.MatMulNBits"):
        slow = attribute(node, "accuracy_level", 0) != _INT8_PRODUCTS and operand(node).dtype == ir.DataType.FLOAT
        if slow and (edit := job.editor.lossy("round-inputs", node, allow="calibrate")):
            edit.set_attributes(node, accuracy_level=_INT8_PRODUCTS)


def pack_small_tables(job: Job) -> None:
    """A Gather from 4-bit blocks reads them as they are stored."""
    editor, available = job.editor, serves(job.target, first_with("GatherBlockQuantized", "int4"))
    for node in nodes_of(job.model, "Gather") if available and not editor.options.standard_ops else ():
        table, source, result = stored_of(node.inputs[0]), coded(node.inputs[0]), node.outputs[0]
        if table is None or source is None or table.grid.storage.bits != 4 or table.grid.block_size not in _BLOCK_SIZES:
            continue
        edit, grid = editor.exact("gather-codes", node, "GatherBlockQuantized"), table.grid
        scale, zero_point = parameters(edit, grid, name_of(source.codes))
        inputs = [source.codes, operand(node, 1), scale, *[zero_point] * bool(grid.zero_point.any())]
        flags = {"gather_axis": attribute(node, "axis", 0), "quantize_axis": grid.axis, "block_size": grid.block_size}
        edit.rebuild(node, edit.at(node)[f"{CONTRIB}.GatherBlockQuantized"](*inputs, like=result, **flags))


def pack_small_weights(editor: Editor, layer: Layer) -> None:
    """4-bit blocks stay 4-bit. Left to itself, the runtime would also round the float input to 8 bits."""
    stored = _packable(layer)
    if stored is None or stored.grid.storage.bits != 4 or not stored.grid.block_size:
        return
    if edit := editor.bounded("integer-kernel", layer.node, "MatMulNBits"):
        _pack(edit, layer, stored, _FLOAT_PRODUCTS)


def _packable(layer: Layer) -> Stored | None:
    stored = layer.stored
    if layer.op != "MatMul" or stored is None or len(stored.shape) != 2 or stored.grid.scale.dtype != np.float32:
        return None
    grid = stored.grid
    by_column = not grid.block_size and grid.axis != 0 and stored.shape[0] >= _USUAL_BLOCK
    blocked = grid.axis == 0 and grid.block_size in _BLOCK_SIZES
    return stored if grid.storage.bits in (4, 8) and (by_column or blocked) else None


def _pack(edit: Edit, layer: Layer, stored: Stored, accuracy: int) -> None:
    grid, (depth, columns), hint = stored.grid, stored.shape, name_of(layer.weight)
    size, bits = grid.block_size or _USUAL_BLOCK, grid.storage.bits
    blocks = -(-depth // size)

    def packed(codes: Array, multiple: int) -> Array:
        """One row of unsigned codes for each column, padded to a multiple and packed into bytes."""
        rows = (codes.astype(np.int16).T - grid.storage.lowest).astype(np.uint8)
        rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % multiple)])
        return rows if bits == 8 else np.asarray(rows[:, 0::2] | (rows[:, 1::2] << 4))

    scales, zero_points = (np.broadcast_to(part, (blocks, columns)) for part in (grid.scale, grid.zero_point))
    constants: dict[str, Array | ir.TensorProtocol] = {
        "codes": computed(lambda: packed(stored.codes(), size), np.uint8, (columns, blocks, size * bits // 8)),
        "scales": scales.T,
    }
    if (zero_points != grid.storage.lowest + 2 ** (bits - 1)).any():
        constants["zero_points"] = packed(zero_points, 8 // bits)
    inputs = [layer.input, *(edit.constant(data, f"{hint}_{role}") for role, data in constants.items())]
    flags = {"K": depth, "N": columns, "bits": bits, "block_size": size, "accuracy_level": accuracy}
    result = layer.node.outputs[0]
    edit.rebuild(layer.node, edit.at(layer.node)[f"{CONTRIB}.MatMulNBits"](*inputs, like=result, **flags))
