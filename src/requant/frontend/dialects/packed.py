"""Weights that are packed into bytes become a DequantizeLinear in blocks."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from requant.frontend.dialects.operators import biased
from requant.frontend.dialects.reader import Reader, Unreadable, inputs, known, require_defaults, results
from requant.graph.builder import Builder
from requant.graph.constants import Stored, array_of, computed, read, shape_of, tensor_of
from requant.graph.nodes import CONTRIB, attribute, name_of, operand, produced_by, static_shape
from requant.grid import STORAGES, Array, Grid, storage_of

VARYING_WEIGHTS = "its weights are computed at run time"
_FP4 = np.array([0, 1, 128, 192, 64, 96, 32, 48]) / 192
_NF4 = [
    *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0),
    *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0),
]
_BNB4_LEVELS = np.array([[*_FP4, *-_FP4], _NF4], np.float32)
"""By `quant_type`: bitsandbytes' 4-bit floats, and the quantiles of a normal distribution that QLoRA uses."""


def unpacked(packed: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each row. A byte has its first code in its lowest bits."""
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], -1)[..., :count])


def in_blocks(
    at: Builder, node: ir.Node, codes: Callable[[], Array], shape: Sequence[int], grid: Grid, bits: int
) -> ir.Value:
    """Unsigned codes around their middle are written as signed ones, which more runtimes take."""
    shift = 2 ** (bits - 1) if not grid.storage.signed and (grid.zero_point == 2 ** (bits - 1)).all() else 0
    grid = grid.shifted(STORAGES[f"int{grid.storage.bits}"], -shift).full if shift else grid
    tensor = computed(lambda: codes().astype(np.int16) - shift, grid.storage.dtype, shape)
    return at.edit.stored(Stored(tensor, grid), node, f"{name_of(node)}_weight")


def _bits(node: ir.Node) -> int:
    if (bits := attribute(node, "bits", 4)) not in (2, 4, 8):
        raise Unreadable(f"its weights have {bits} bits")
    return int(bits)


def _matmul(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    require_defaults(node, weight_prepacked=0)
    x, (_, weights, scales, zero_points, groups, bias) = operand(node), inputs(node, 6)
    depth, columns, size = (attribute(node, name) for name in ("K", "N", "block_size"))
    packed, blocks, bits = known(tensor_of(weights), VARYING_WEIGHTS), -(-depth // size), _bits(node)
    if not packed.size:
        raise Unreadable("it has no weights")
    scale = known(array_of(scales), VARYING_WEIGHTS).reshape(columns, blocks).T
    zero = np.full(scale.shape, 2 ** (bits - 1))
    if zero_points is not None:
        zero = known(array_of(zero_points), VARYING_WEIGHTS).reshape(columns, -1)
        zero = (unpacked(zero, bits, blocks) if zero.dtype == np.uint8 else zero).T
    block, order = np.arange(depth) // size, np.arange(depth)
    if groups is not None:  # rows of one block may lie anywhere, so the input is put in their order
        given = known(array_of(groups), VARYING_WEIGHTS)[:depth]
        if (given[order := np.argsort(given, kind="stable")] != block).any():
            raise Unreadable("its groups differ in size")
        x = x if (given == block).all() else at.Gather(x, order, axis=-1)

    def codes() -> Array:
        return np.asarray(unpacked(read(packed).reshape(columns, -1), bits, depth).T[order])

    storage = STORAGES[f"uint{max(bits, 4)}"]
    if (zero % 1 == 0).all() and 0 <= zero.min() <= zero.max() <= storage.highest:
        weight = in_blocks(at, node, codes, (depth, columns), Grid.of(storage, scale, zero, 0, size), bits)
    else:  # no grid has its zero between two codes
        floats = computed(
            lambda: (codes() - zero[block].astype(np.float32)) * scale[block], scale.dtype, (depth, columns)
        )
        weight = at.edit.constant(floats, f"{name_of(node)}_weight")
    return results(node, biased(at, at.MatMul(x, weight), bias))


def _bnb4(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Its levels are not evenly spaced, so the weights become floats. Blocks run on across rows."""
    depth, columns, size = (attribute(node, name) for name in ("K", "N", "block_size"))
    packed, peaks = known(tensor_of(node.inputs[1]), VARYING_WEIGHTS), known(array_of(node.inputs[2]), VARYING_WEIGHTS)
    levels, transposed = _BNB4_LEVELS[attribute(node, "quant_type")], attribute(node, "transB", 1)
    if packed.size != -(-depth * columns // 2) or peaks.size != -(-depth * columns // size):
        raise Unreadable("its weights do not fit its sizes")

    def weights() -> Array:
        codes = unpacked(read(packed).reshape(-1, 1), 4, 2)[:, ::-1].ravel()[: depth * columns]
        rows = (levels[codes] * np.repeat(peaks, size)[: codes.size]).reshape(columns, depth)
        return np.asarray(rows.T if transposed else rows)

    floats = computed(weights, peaks.dtype, (depth, columns) if transposed else (columns, depth))
    return results(node, at.MatMul(operand(node), at.edit.constant(floats, f"{name_of(node)}_weight")))


def _viewed(value: ir.Value | None) -> ir.TensorProtocol:
    """A constant, which may be a Reshape of the weights that it is tied to."""
    if (node := produced_by(value, "Reshape")) is None:
        return known(tensor_of(value), VARYING_WEIGHTS)
    tensor, shape = (
        known(tensor_of(node.inputs[0]), VARYING_WEIGHTS),
        known(static_shape(node.outputs[0]), VARYING_WEIGHTS),
    )
    return computed(lambda: read(tensor), tensor.dtype.numpy(), shape)


def _gather(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    table, _, scales, zero_points = inputs(node, 4)
    packed, scale = _viewed(table), read(_viewed(scales))
    storage, shape = known(storage_of(packed.dtype.numpy()), "its table holds floats"), list(shape_of(packed))
    zero = np.zeros(()) if zero_points is None else read(_viewed(zero_points))
    bits, in_bytes = storage.bits, storage.bits == 8
    if in_bytes:
        shape[-1] *= 8 // (bits := _bits(node))
        zero = np.asarray(2 ** (bits - 1)) if zero_points is None else unpacked(zero, bits, scale.shape[-1])
        storage = STORAGES[f"uint{max(bits, 4)}"]

    def codes() -> Array:
        return unpacked(read(packed), bits, shape[-1]) if in_bytes else read(packed)

    grid = Grid.of(
        storage, scale, zero, attribute(node, "quantize_axis", 1) % len(shape), attribute(node, "block_size", 128)
    )
    values = in_blocks(at, node, codes, shape, grid, bits)
    return results(node, at.Gather(values, operand(node, 1), axis=attribute(node, "gather_axis", 0)))


PACKED: dict[str, Reader] = {
    f"{CONTRIB}.MatMulNBits": _matmul,
    f"{CONTRIB}.MatMulBnb4": _bnb4,
    f"{CONTRIB}.GatherBlockQuantized": _gather,
}
