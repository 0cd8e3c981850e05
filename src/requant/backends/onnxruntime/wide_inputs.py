"""Multiply 16-bit codes on 8-bit kernels: one product for their high bytes, and one for their low bytes."""

from __future__ import annotations

import onnx_ir as ir

from requant.backends.qoperator.codes import Coded, coded
from requant.backends.qoperator.matrix import float_product, is_plain, weight_columns
from requant.graph.editor import Edit, producer_of
from requant.graph.nodes import DEQUANTIZE, QUANTIZE, grid_of, name_of, op_of, operand
from requant.grid import UINT8, Grid
from requant.ops.layers import Layer
from requant.passes.job import Job

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_DEEPEST = 2**31 // 255**2
_JUST_UNDER_256 = 256 * (1 - 4e-6)
"""Rounding (code - 128) / this gives code // 256, with no ties."""

Bytes = tuple[Coded, Coded]


def splits_into_bytes(job: Job, layer: Layer) -> bool:
    """Two 8-bit products beat one in float only where each is more than twice as fast."""
    if job.target.kernels != "onnxruntime" or job.target.saturating_pairs or job.editor.options.exact:
        return False
    source, stored = layer.input, layer.stored
    while op_of(node := source.producer()) in _RESHAPES and node is not None:
        source = operand(node)
    grid = grid_of(source)
    if grid is None or grid.storage.bits != 16 or not (grid.per_tensor and grid.stable) or grid.scale.itemsize != 4:
        return False
    if layer.op not in ("Gemm", "MatMul") or stored is None or layer.weight_scales is None or not is_plain(layer):
        return False
    fits = stored.grid.storage.bits == 8 and stored.tensor.size / layer.weight_scales.size < _DEEPEST
    return fits and job.choices.wants("byte-products", layer.node)


def write_byte_products(edit: Edit, layer: Layer, known: dict[ir.Value, Bytes]) -> None:
    """`known` holds the codes that are split already, for other layers that read them."""
    source, output = coded(layer.input), layer.output
    assert source is not None
    if source.codes not in known:
        known[source.codes] = _bytes(edit, source)
    high, low = known[source.codes]
    weight = weight_columns(edit, layer)
    parts = [float_product(edit, layer, high, weight, with_bias=True), float_product(edit, layer, low, weight)]
    # A Sum, because the runtime would fuse an Add into a slower kernel.
    total = edit.add("Sum", parts, before=output.producer(), like=output)
    producer_of(parts[0]).name = layer.node.name
    edit.supersede(output, total)


def _bytes(edit: Edit, source: Coded) -> Bytes:
    codes, grid = source
    lowest = grid.storage.lowest
    counts = edit.lifted(DEQUANTIZE, codes, Grid.of(grid.storage, 1.0, lowest + 128))
    high = edit.lifted(QUANTIZE, counts, Grid.of(UINT8, _JUST_UNDER_256), hint=f"{name_of(codes)}_high")
    low = edit.add("Cast", [codes], {"to": ir.DataType.UINT8}, like=high, hint=f"{name_of(codes)}_low")
    high_zero, low_zero = divmod(int(grid.zero_point) - lowest, 256)
    return Coded(high, Grid.of(UINT8, grid.step * 256, high_zero)), Coded(low, Grid.of(UINT8, grid.step, low_zero))
