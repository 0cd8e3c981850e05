"""Upsample codes by copying rows: ONNX Runtime's nearest Resize is ten times slower when channels are last."""

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.layout import stretched, to_channels_first, to_channels_last
from requant.graph.constants import array_of
from requant.graph.nodes import attribute, dims, name_of, nodes_of, operand, optional_operand, producer_of, sizes_of
from requant.passes.job import Job

_LARGEST_FACTOR = 8


def upsample_by_copying(job: Job) -> None:
    for node in nodes_of(job.model, "Resize"):
        source, sizes = operand(node), dims(operand(node))
        if source.dtype not in (ir.DataType.UINT8, ir.DataType.INT8) or not sizes or len(sizes) < 3 or not sizes[1]:
            continue
        factors = _whole_factors(node)
        if factors is None or not job.choices.wants("upsample-by-copying", node):
            continue
        edit = job.editor.exact("upsample-by-copying", node)
        at = edit.at(node, hint=name_of(node))
        copies = pixels = to_channels_last(at, source)
        # Repeating all that lies under one position of an axis repeats that position.
        for axis, factor in enumerate(factors, 2):
            if factor > 1:
                grown = [
                    size and size * factor if other == axis else size for other, size in enumerate(sizes_of(copies))
                ]
                copies = at.Concat(*[copies] * factor, shape=grown, axis=axis)
        result = to_channels_first(at, stretched(at, copies, pixels, factors, sizes[1]))
        result.meta.update(node.outputs[0].meta)
        producer_of(result).name = node.name
        edit.supersede(node.outputs[0], result)


def _whole_factors(node: ir.Node) -> list[int] | None:
    """The spatial factors, if output position i is input position i // factor on each axis."""
    before, after = sizes_of(operand(node)), dims(node.outputs[0])
    scales = array_of(optional_operand(node, 2))
    if attribute(node, "mode", "nearest") != "nearest" or attribute(node, "axes") or after is None:
        return None
    if scales is None or not scales.size:
        if None in (*before[1:], *after[1:]) or before[0] != after[0]:
            return None
        scales = np.array([1, *((new or 0) / (old or 1) for old, new in zip(before[1:], after[1:], strict=True))])
    if (scales != np.rint(scales).clip(1)).any() or (scales[:2] != 1).any() or scales.max() > _LARGEST_FACTOR:
        return None
    factors = [int(scale) for scale in scales[2:]]
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    if coordinates == "asymmetric":
        agrees = rounding == "floor" or (rounding == "round_prefer_floor" and max(factors) <= 2)
    elif coordinates == "tf_half_pixel_for_nn":
        agrees = rounding == "floor"
    else:
        agrees = coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    return factors if agrees else None
