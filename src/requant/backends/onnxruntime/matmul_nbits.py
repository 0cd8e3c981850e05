"""Keep narrow weights packed, in ONNX Runtime's MatMulNBits and GatherBlockQuantized."""

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import coded
from requant.backends.onnxruntime.integer.matrix import row_bias
from requant.backends.onnxruntime.versions import PACKED_BITS, first_with, serves
from requant.backends.onnxruntime.wide_inputs import is_plain
from requant.graph.builder import Input
from requant.graph.constants import Stored, array_of, computed, read, stored_of
from requant.graph.edit import Edit
from requant.graph.lifted import grid_of
from requant.graph.lower import parameters
from requant.graph.nodes import CONTRIB, attribute, name_of, nodes_of, operand
from requant.grid import STORAGES, Array
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job
from requant.record import RewriteName

_BLOCK_SIZES = (16, 32, 64, 128, 256)
_USUAL_BLOCK = 32
_FLOAT_PRODUCTS, _INT8_PRODUCTS = 1, 4
"""Values of the kernel's `accuracy_level`."""


def round_inputs_at_run_time(job: Job) -> None:
    """Where calibration left a MatMul without an input grid, the kernel measures one for each block of each row."""
    if not job.support.picks_by_speed or job.editor.options.standard_ops or not job.target.packed_weights:
        return
    for layer in layers_of(job.model, "MatMul"):
        stored, grid = _packable(layer), grid_of(layer.input)
        if stored is None or (grid is not None and (grid.storage.bits > 8 or not stored.grid.block_size)):
            continue
        if not serves(job.target, PACKED_BITS[stored.grid.storage.bits]):
            continue
        if job.why_float(layer) and (edit := job.editor.lossy(RewriteName.ROUND_INPUTS, layer.node, allow="calibrate")):
            job.layers.decide(layer, None)
            _pack(edit, layer, stored, _INT8_PRODUCTS)
    for node in nodes_of(job.model, f"{CONTRIB}.MatMulNBits"):
        # The scales have the input's type, which may be unknown after another of the runtime's own ops.
        slow = attribute(node, "accuracy_level", 0) != _INT8_PRODUCTS and operand(node, 2).dtype == ir.DataType.FLOAT
        if slow and (edit := job.editor.lossy(RewriteName.ROUND_INPUTS, node, allow="calibrate")):
            edit.set_attributes(node, accuracy_level=_INT8_PRODUCTS)


def pack_small_tables(job: Job) -> None:
    """A Gather from 4-bit blocks reads them as they are stored."""
    editor, available = job.editor, serves(job.target, first_with("GatherBlockQuantized", "int4"))
    for node in nodes_of(job.model, "Gather") if available and not editor.options.standard_ops else ():
        table, source, result = stored_of(node.inputs[0]), coded(node.inputs[0]), node.outputs[0]
        if table is None or source is None or table.grid.storage.bits != 4:
            continue
        if _read_tied_table(job, node, table) or table.grid.block_size not in _BLOCK_SIZES:
            continue
        edit, grid = editor.exact("gather-codes", node, "GatherBlockQuantized"), table.grid
        scale, zero_point = parameters(edit, grid, name_of(source.codes))
        inputs = [source.codes, operand(node, 1), scale, *[zero_point] * bool(grid.zero_point.any())]
        flags = {"gather_axis": attribute(node, "axis", 0), "quantize_axis": grid.axis, "block_size": grid.block_size}
        edit.rebuild(node, edit.at(node)[f"{CONTRIB}.GatherBlockQuantized"](*inputs, like=result, **flags))


def _read_tied_table(job: Job, node: ir.Node, table: Stored) -> bool:
    """Gather from the bytes of a MatMulNBits that holds the same weights. Tells whether there is one."""
    if len(table.shape) != 2 or attribute(node, "axis", 0) not in (0, -2):
        return False
    (rows, depth), grid = table.shape, table.grid
    if grid.axis == int(not grid.block_size) or not serves(job.target, first_with("GatherBlockQuantized", "uint8")):
        return False
    for layer in nodes_of(job.model, f"{CONTRIB}.MatMulNBits"):
        size, held = attribute(layer, "block_size"), [value for value in layer.inputs[1:5] if value is not None]
        if [attribute(layer, "N"), attribute(layer, "K"), attribute(layer, "bits", 4)] != [rows, depth, 4]:
            continue
        if (
            depth % size
            or grid.block_size not in (0, size)
            or len(held) != len(own := _packed(_transposed(table), size))
        ):
            continue
        arrays = zip(own.values(), map(array_of, held), strict=True)
        if all(theirs is not None and np.array_equal(read(ours), theirs) for ours, theirs in arrays):
            edit = job.editor.exact("share-weights", node, f"with `{layer.name}`")
            at, flags = edit.at(node), {"bits": 4, "gather_axis": 0, "quantize_axis": 1, "block_size": size}
            inputs = [at.Reshape(held[0], [rows, depth // 2], shape=[rows, depth // 2]), operand(node, 1), *held[1:]]
            edit.rebuild(node, at[f"{CONTRIB}.GatherBlockQuantized"](*inputs, like=node.outputs[0], **flags))
            return True
    return False


def pack_small_weights(job: Job) -> None:
    """Weights of 2 and 4 bits stay packed. Left to itself, the runtime would also round the float input to 8 bits."""
    packs = job.target.packed_weights and not job.editor.options.standard_ops
    for layer in layers_of(job.model, "Gemm", "MatMul") if packs else ():
        stored = None if job.layers.is_integer(layer.node) else _packable(layer)
        if stored is None or stored.grid.storage.bits != 4:
            continue
        wanted = stored.grid.block_size or job.choices.wants("packed-weights", layer.node)
        if wanted and (edit := job.editor.bounded("integer-kernel", layer.node, "MatMulNBits")):
            _pack(edit, layer, stored, _FLOAT_PRODUCTS)


def _packable(layer: Layer) -> Stored | None:
    """The weight, with a column for each output."""
    stored = layer.stored
    if stored is None or len(stored.shape) != 2 or stored.grid.scale.dtype != np.float32:
        return None
    if layer.op == "Gemm" and not is_plain(layer):
        return None
    if stored.grid.storage.bits == 2:  # the 2-bit kernel unpacks all of its weights at each run
        stored = stored.retyped(STORAGES["int4" if stored.grid.storage.signed else "uint4"])
    stored = _transposed(stored) if attribute(layer.node, "transB") else stored
    grid = stored.grid
    by_column = not grid.block_size and grid.axis != 0 and stored.shape[0] >= _USUAL_BLOCK
    blocked = grid.axis == 0 and grid.block_size in _BLOCK_SIZES
    return stored if grid.storage.bits in (4, 8) and (by_column or blocked) else None


def _transposed(stored: Stored) -> Stored:
    own = stored.grid
    grid = own.but(scale=own.scale.T, zero_point=own.zero_point.T, axis=None if own.axis is None else 1 - own.axis)
    return Stored(computed(lambda: stored.codes().T, grid.storage.dtype, stored.shape[::-1]), grid)


def _pack(edit: Edit, layer: Layer, stored: Stored, accuracy: int) -> None:
    (depth, columns), hint = stored.shape, name_of(layer.weight)
    # Where the input is not rounded by blocks, longer ones only save scales.
    longest = max((size for size in _BLOCK_SIZES if depth % size == 0), default=0) * (accuracy == _FLOAT_PRODUCTS)
    size = stored.grid.block_size or max(longest, _USUAL_BLOCK)
    inputs: list[Input] = [edit.constant(data, f"{hint}_{role}") for role, data in _packed(stored, size).items()]
    if layer.op == "Gemm":
        inputs += [*[None] * (4 - len(inputs)), row_bias(layer)]
    flags = {"K": depth, "N": columns, "bits": stored.grid.storage.bits, "block_size": size, "accuracy_level": accuracy}
    at, result = edit.at(layer.node), layer.node.outputs[0]
    edit.rebuild(layer.node, at[f"{CONTRIB}.MatMulNBits"](layer.input, *inputs, like=result, **flags))


def _packed(stored: Stored, size: int) -> dict[str, ir.TensorProtocol]:
    """The kernel's constants by their roles, for blocks of this size."""
    grid, (depth, columns) = stored.grid, stored.shape
    bits, blocks = grid.storage.bits, -(-depth // size)

    def packed(codes: Array, multiple: int) -> Array:
        """One row of unsigned codes for each column, padded to a multiple and packed into bytes."""
        rows = (codes.astype(np.int16).T - grid.storage.lowest).astype(np.uint8)
        rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % multiple)])
        return rows if bits == 8 else np.asarray(rows[:, 0::2] | (rows[:, 1::2] << 4))

    scales, zero_points = (np.broadcast_to(part, (blocks, columns)) for part in (grid.scale, grid.zero_point))
    middle = grid.storage.lowest + 2 ** (bits - 1)
    # Blocks that were mirrored to make their scales positive are mirrored back, and then need no zero points.
    mirrored = (zero_points == middle - 1) & np.isin(zero_points, (middle - 1, middle)).all()

    def codes() -> Array:
        if not mirrored.any():
            return stored.codes()
        own = stored.codes().astype(np.int16)
        return np.where(np.repeat(mirrored, size, axis=0)[:depth], 2 * middle - 1 - own, own)

    constants = {
        "codes": computed(lambda: packed(codes(), size), np.uint8, (columns, blocks, size * bits // 8)),
        "scales": ir.Tensor(np.ascontiguousarray(np.where(mirrored, -scales, scales).T)),
    }
    if (zero_points + mirrored != middle).any():
        constants["zero_points"] = ir.Tensor(np.ascontiguousarray(packed(zero_points, 8 // bits)))
    return constants
