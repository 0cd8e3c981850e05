"""Where a Resize takes its samples."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import attribute, dims, operand, optional_operand, static_shape
from requant.grid import Array

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def resize_factors(node: ir.Node) -> dict[int, float] | None:
    """By axis, those that the node sets. Any other is the ratio of the sizes. None if they are not known."""
    shape, given = dims(operand(node)), optional_operand(node, 2)
    scales, policy = values_of(given), attribute(node, "keep_aspect_ratio_policy", "stretch")
    if shape is None or (given is not None and scales is None):
        return None
    axes = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    if scales is not None and scales.size:
        return dict(zip(axes, scales, strict=True))
    if policy == "stretch":
        return {}
    before, wanted = [shape[axis] for axis in axes], values_of(optional_operand(node, 3))
    if wanted is None or None in before:
        return None
    ratios = wanted.astype(np.float32) / np.array(before, np.float32)
    return dict.fromkeys(axes, ratios.min() if policy == "not_larger" else ratios.max())


def sample_places(placing: str, size: int, count: int, factor: float | None = None) -> Array:
    """Where in the input each output sample lies, in float32 as runtimes compute it."""
    steps, scale = np.arange(count, dtype=np.float32), np.float32(count / size if factor is None else factor)
    if placing == "align_corners":
        return steps * (size - 1) / max(count - 1, 1)
    if placing == "asymmetric" or (placing == "pytorch_half_pixel" and count == 1):
        return np.asarray(steps / scale)
    if placing == "tf_half_pixel_for_nn":
        return np.asarray((steps + 0.5) / scale)
    shift = (size - count / scale) / 2 if placing == "half_pixel_symmetric" else 0
    return np.asarray(shift + (steps + 0.5) / scale - 0.5)


def resize_places(node: ir.Node) -> dict[int, Array] | None:
    """For fixed sizes, where the samples lie on each axis that changes. Those of a nearest Resize are whole."""
    before, after, factors = static_shape(operand(node)), static_shape(node.outputs[0]), resize_factors(node)
    placing = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if (
        before is None
        or after is None
        or factors is None
        or placing == "tf_crop_and_resize"
        or attribute(node, "antialias")
    ):
        return None
    nearest = attribute(node, "mode", "nearest") == "nearest"
    rounding = ROUNDINGS[attribute(node, "nearest_mode", "round_prefer_floor")] if nearest else np.asarray
    return {
        axis: rounding(sample_places(placing, size, count, factors.get(axis))).clip(0, size - 1)
        for axis, (size, count) in enumerate(zip(before, after, strict=True))
        if size != count or factors.get(axis, 1) != 1
    }
