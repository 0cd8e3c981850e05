"""Write a nearest Resize as Gathers, whose indices are computed as ONNX Runtime computes them.

Where a sample lies exactly between two pixels, OpenVINO's own arithmetic can take the other one.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute, dims, nodes_of, operand
from requant.ops.sampling import resize_factors
from requant.passes.decompose.expansion import Expansion, Results, expand, sizes
from requant.passes.job import Job

_FLOAT = ir.DataType.FLOAT
_TIE = 1e-6
"""ONNX Runtime takes a sample this near the middle of two pixels for a tie."""
_PLACINGS = ("asymmetric", "half_pixel", "pytorch_half_pixel")


def gather_nearest_samples(job: Job) -> None:
    for node in nodes_of(job.model, "Resize"):
        if attribute(node, "mode", "nearest") == "nearest" and (axes := _axes_at_risk(node)):
            expand(job.editor.exact("replace-op", node, "Resize"), node, partial(_gathers, node, axes))


def _placing(node: ir.Node) -> str:
    return str(attribute(node, "coordinate_transformation_mode", "half_pixel"))


def _rounding(node: ir.Node) -> str:
    return str(attribute(node, "nearest_mode", "round_prefer_floor"))


def _axes_at_risk(node: ir.Node) -> list[int]:
    """All the axes that change, if OpenVINO may differ on one. It agrees on stated scales, and on whole ratios."""
    before, after, factors = operand(node).shape, node.outputs[0].shape, resize_factors(node)
    if before is None or after is None or factors is None:
        return []
    if "axes" in node.attributes or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return []
    fixed = list(zip(dims(operand(node)) or [], dims(node.outputs[0]) or [], strict=True))
    if all(size and count for size, count in fixed[2:]):
        ties = _placing(node) in _PLACINGS and any(size and count and count % size for size, count in fixed)
    else:  # at run time OpenVINO's Div is no nearer to ONNX Runtime's half pixels than its Resize is
        ties = _placing(node) == "asymmetric"
    if _placing(node) != "align_corners" and (factors or not ties or _rounding(node) in ("floor", "ceil")):
        return []
    if factors:
        return [axis for axis, factor in factors.items() if factor != 1]
    return [axis for axis, size in enumerate(before) if size != after[axis] or before.is_unknown_dim(axis)]


def _gathers(node: ir.Node, axes: list[int], at: Expansion) -> Results:
    result, factors = operand(node), resize_factors(node)
    for axis in axes:
        size, shape = at.size(operand(node), axis), sizes(result)
        if factors:
            scaled = at.Mul(at.Cast(size, to=_FLOAT), np.float32(factors[axis]))
            count = at.Cast(at.Floor(scaled), to=ir.DataType.INT64)
        else:
            count = at.Gather(operand(node, 3), [axis])
        result = at.Gather(result, _picks(at, node, size, count), axis=axis)
        result.shape = ir.Shape([*shape[:axis], sizes(node.outputs[0])[axis], *shape[axis + 1 :]])
    return [result]


def _picks(at: Expansion, node: ir.Node, size: ir.Value, count: ir.Value) -> ir.Value:
    steps, last = at.Range(np.int64(0), at.Squeeze(count, [0]), np.int64(1)), at.Sub(size, 1)
    if _placing(node) == "align_corners":
        return _rounded_quotient(at, at.Mul(steps, last), at.Max(at.Sub(count, 1), 1), _rounding(node))
    # ONNX Runtime divides by a float32 scale here, whose error can take a sample off its tie.
    scale = at.Div(at.Cast(count, to=_FLOAT), at.Cast(size, to=_FLOAT))
    half = 0.0 if _placing(node) == "asymmetric" else 0.5
    places = at.Sub(at.Div(at.Add(at.Cast(steps, to=_FLOAT), half), scale), half)
    lower, middle = at.Floor(places), 0.5 - _TIE if _rounding(node) == "round_prefer_ceil" else 0.5 + _TIE
    nearest = at.Add(lower, at.Cast(at.Greater(at.Sub(places, lower), middle), to=_FLOAT))
    if _placing(node) == "pytorch_half_pixel":  # a single sample lies on the first pixel
        last = at.Mul(last, at.Min(at.Sub(count, 1), 1))
    return at.Min(at.Max(at.Cast(nearest, to=ir.DataType.INT64), 0), last)


def _rounded_quotient(at: Expansion, above: ir.Value, below: ir.Value, rounding: str) -> ir.Value:
    """The rounded quotient of two integers that are not negative."""
    if rounding in ("floor", "ceil"):
        return at.Div(above if rounding == "floor" else at.Add(above, at.Sub(below, 1)), below)
    doubled = at.Sub(at.Add(at.Mul(above, 2), below), int(rounding == "round_prefer_floor"))
    return at.Div(doubled, at.Mul(below, 2))
