"""Multiply 16-bit codes on 8-bit kernels: one product for their high bytes, and one for their low bytes."""

import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import Coded, source_of
from requant.backends.onnxruntime.integer.matrix import columns_of, float_product, row_bias
from requant.graph.edit import Edit
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, grid_of
from requant.graph.nodes import attribute, name_of, op_of, operand, producer_of
from requant.grid import UINT8, Grid
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_DEEPEST = 2**31 // 255**2
_JUST_UNDER_256 = 256 * (1 - 4e-6)
"""Rounding (code - 128) / this gives code // 256, with no ties."""

Bytes = tuple[Coded, Coded]


def claim_byte_products(job: Job) -> None:
    """Two 8-bit products beat one in float only where each is more than twice as fast."""
    for layer in (
        () if job.target.saturating_pairs or job.editor.options.exact else layers_of(job.model, "Gemm", "MatMul")
    ):
        if _splits_into_bytes(job, layer):
            job.layers.decide(layer, None)


def _splits_into_bytes(job: Job, layer: Layer) -> bool:
    source, stored = layer.input, layer.stored
    while op_of(node := source.producer()) in _RESHAPES and node is not None:
        source = operand(node)
    grid = grid_of(source)
    if grid is None or grid.storage.bits != 16 or not (grid.per_tensor and grid.stable) or grid.scale.itemsize != 4:
        return False
    if stored is None or layer.weight_scales is None or not is_plain(layer):
        return False
    fits = stored.grid.storage.bits == 8 and stored.tensor.size / layer.weight_scales.size < _DEEPEST
    return fits and job.choices.wants("byte-products", layer.node)


def write_byte_products(edit: Edit, layer: Layer, known: dict[ir.Value, Bytes]) -> None:
    """`known` holds the codes that are split already, for other layers that read them."""
    source, output, at = source_of(layer.input), layer.output, edit.at(layer.output.producer(), hint=layer.name)
    if source.codes not in known:
        known[source.codes] = _bytes(edit, source)
    high, low = known[source.codes]
    weight = columns_of(at, layer)
    parts = [float_product(at, high, weight, row_bias(layer), output), float_product(at, low, weight, None, output)]
    # A Sum, because the runtime would fuse an Add into a slower kernel.
    total = at.Sum(*parts, like=output)
    producer_of(parts[0]).name = layer.node.name
    edit.supersede(output, total)


def _bytes(edit: Edit, source: Coded) -> Bytes:
    codes, grid = source
    lowest = grid.storage.lowest
    counts = edit.lifted(DEQUANTIZE, codes, Grid.of(grid.storage, 1.0, lowest + 128))
    high = edit.lifted(QUANTIZE, counts, Grid.of(UINT8, _JUST_UNDER_256), hint=f"{name_of(codes)}_high")
    low = edit.at().Cast(codes, like=high, to=ir.DataType.UINT8)
    high_zero, low_zero = divmod(int(grid.zero_point) - lowest, 256)
    return Coded(high, Grid.of(UINT8, grid.step * 256, high_zero)), Coded(low, Grid.of(UINT8, grid.step, low_zero))


def is_plain(layer: Layer) -> bool:
    """Whether a Gemm is a MatMul with constant weights, plus a row."""
    bias = layer.bias()
    flags = attribute(layer.node, "transA") or attribute(layer.node, "alpha", 1.0) != 1
    return layer.stored is not None and bias is not None and bias.ndim == 1 and not flags
