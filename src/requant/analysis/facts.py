"""Facts flow forward: the output of this node lies on that grid."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.analysis.ranges import Ranges
from requant.graph.constants import LAZY_FROM, Stored, array_of, is_constant, read, shape_of, tensor_of
from requant.graph.lifted import grid_of
from requant.graph.nodes import attribute, dims, operand, rank
from requant.grid import Array, Grid, Interval, grid_for_range
from requant.ops import Affine, Kind, Rule, affine_of, clamp_limits, picks_by_element, rule_of
from requant.ops.carry import carry
from requant.targets import Target
from requant.targets.target import middle_code

_DRIFT = 1.03


class Fact(NamedTuple):
    grid: Grid
    source: ir.Value
    """The input that the grid comes from."""
    exact: bool = True
    error: float = 0.0
    """How far the values may lie from the grid, beyond float rounding."""


def usable_grid(value: ir.Value) -> Grid | None:
    grid = grid_of(value)
    return grid.full if grid is not None and grid.full.stable else None


def moved_fact(node: ir.Node, rule: Rule, position: int) -> Fact | None:
    """For an op that commutes with rounding. Float constants among its inputs must lie within the grid."""
    data = rule.data_inputs(node)
    gridded = [(index, value, grid) for index, value in data if (grid := usable_grid(value))]
    floats = [(index, value) for index, value in data if usable_grid(value) is None]
    literals = _written_literals(node, rule, gridded[0][2]) if gridded else None
    if literals is None or any(tensor_of(value) is None for _, value in floats):
        return None
    uniform = len({grid for _, _, grid in gridded}) == 1 and gridded[0][2].per_tensor
    sources = [(grid, () if uniform else rule.links(node, index, position)) for index, _, grid in gridded]
    moved = carry(sources, dims(node.outputs[position]), gaps=bool(floats) or node.op_type == "Pad")
    if moved is None and node.op_type == "Gather":
        moved = _one_channel(node, gridded[0][2])
    grid = None if moved is None else rule.forward(moved)
    if grid is None:
        return None
    source = next((value for _, value, _ in gridded if not is_constant(value)), gridded[0][1])
    strays = [np.asarray(array_of(value)) for _, value in floats] + [np.asarray(x) for x in literals if x]
    if not strays:
        return Fact(grid, source)
    if not grid.per_tensor:  # zero lies on every channel
        placed = all(constant_on(grid, node, index) is not None for index, _ in floats)
        return Fact(grid, source) if placed and not any(array.any() for array in strays) else None
    error = max(
        float(np.abs(grid.round(a).astype(np.float64) - a.astype(grid.scale.dtype)).max(initial=0)) for a in strays
    )
    return Fact(grid, source, error == 0, error) if error <= grid.step / 2 else None


def _one_channel(node: ir.Node, grid: Grid) -> Grid | None:
    """A scalar index along the grid's axis takes that axis away."""
    index, count = array_of(node.inputs[1]), rank(operand(node))
    if index is None or index.ndim or not count or grid.block_size or not -grid.scale.size <= index < grid.scale.size:
        return None
    along = grid.axis == attribute(node, "axis", 0) % count
    return grid.but(scale=grid.scale[index], zero_point=grid.zero_point[index]) if along else None


def constant_on(grid: Grid, node: ir.Node, index: int) -> Stored | None:
    """A float constant that an op writes to its output, rounded as the output's grid would round it."""
    tensor, rule, count = tensor_of(node.inputs[index]), rule_of(node), rank(node.outputs[0])
    if tensor is None or grid.per_tensor:
        return None if tensor is None else Stored.rounding(tensor, grid)
    links = [link.reversed() for link in rule.links(node, index, 0)]
    if (own := carry([(grid, links)], list(shape_of(tensor)), gaps=True)) is not None:
        return Stored.rounding(tensor, own)
    if not picks_by_element(node) or grid.block_size or not count or tensor.size >= LAZY_FROM:
        return None
    # It is broadcast along the grid's axis, and takes another code for each channel.
    values = read(tensor).reshape([1] * (count - len(shape_of(tensor))) + list(shape_of(tensor)))
    return Stored(ir.Tensor(grid.quantize(values)), grid.full)


def joined_fact(node: ir.Node, rule: Rule) -> Fact | None:
    """For a join of grids that are one code apart, as a symmetric grid and its negation are."""
    sources = [value for _, value in rule.data_inputs(node)]
    grids = [grid for value in sources if (grid := usable_grid(value)) and grid.per_tensor]
    if rule.kind != Kind.JOIN or len(grids) < len(sources) or len({grid.but(zero_point=0) for grid in grids}) > 1:
        return None
    zero_points = [int(grid.zero_point) for grid in grids]
    if max(zero_points) - min(zero_points) != 1 or (middle := middle_code(grids[0].storage)) not in zero_points:
        return None
    at = zero_points.index(middle)
    return Fact(grids[at], sources[at], False, grids[at].step)


def _written_literals(node: ir.Node, rule: Rule, grid: Grid) -> list[float] | None:
    limits = clamp_limits(node)
    if limits is None:
        return rule.literal_values(node)
    low, high = grid.bounds
    return [limit for limit, binds in zip(limits, (limits.low > low, limits.high < high), strict=True) if binds]


def scaled_fact(node: ir.Node, ranges: Ranges, target: Target) -> Fact | None:
    """For y = a*x + b. The steps stretch by |a|; where b is no whole number of them, a grid is fitted anew."""
    affine = affine_of(node)
    source = None if affine is None else operand(node, affine.source)
    grid = None if source is None else usable_grid(source)
    if affine is None or source is None or grid is None:
        return None
    symmetric = target.symmetric(grid.storage)
    if (mapped := map_grid(grid, affine)) is not None and not (symmetric and (affine.factor < 0).any()):
        return Fact(mapped, source, affine.exact and bool(affine.factor.all()))
    span = affine.apply(ranges[source])
    if symmetric and not affine.offset.any() and (stretched := map_grid(grid, _magnitude(affine))) is not None:
        return Fact(stretched, source, False, float(stretched.scale.max()))  # the lowest code has no opposite
    if (fitted := fit_like(grid, span, symmetric=symmetric)) is None:
        return None
    fitted = without_lean(fitted, grid, affine)
    return Fact(fitted, source, False, fitted.step / 2)


def without_lean(fitted: Grid, grid: Grid, affine: Affine) -> Grid:
    """Points that all lie the same fraction of a step off `fitted` would all be rounded one way.
    A slightly longer step makes the fraction drift, and the errors cancel."""
    if not grid.per_tensor or affine.axis is not None:
        return fitted
    step, fraction = grid.step * abs(float(affine.factor)), float(affine.offset) / fitted.step
    leans = abs(fraction - round(fraction)) > 0.25 and step <= fitted.step < step * _DRIFT
    return longer if leans and (longer := fitted.but(scale=step * _DRIFT)).stable else fitted


def _magnitude(affine: Affine) -> Affine:
    return Affine(affine.source, np.abs(affine.factor), affine.offset, affine.axis)


def fit_like(grid: Grid, span: Interval, *, symmetric: bool) -> Grid | None:
    if not span.finite:
        return None
    fitted = grid_for_range(span, grid.storage, symmetric=symmetric, real=grid.scale.dtype)
    return fitted if fitted.stable else None


def map_grid(grid: Grid, affine: Affine) -> Grid | None:
    """The grid whose points are a*x + b for the points x of `grid`, if there is one."""
    factor, offset = affine.factor, affine.offset
    uniform = (factor == factor.flat[0]).all() and (offset == offset.flat[0]).all()
    if uniform:
        factor, offset = np.asarray(factor.flat[0]), np.asarray(offset.flat[0])
    elif grid.block_size or grid.axis not in (None, affine.axis):
        return None
    # Where the factor is zero, the output is the offset alone: one step from zero, or zero itself.
    flat = factor == 0
    if flat.any():
        factor = np.where(flat, np.where(offset == 0, 1.0, np.abs(offset) / grid.scale.astype(np.float64)), factor)
    axis = grid.axis if uniform else affine.axis
    stretched = grid.times(factor, axis)
    with np.errstate(all="ignore"):
        shift: Array = np.where(flat, 0.0, offset / stretched.scale.astype(np.float64))
    zero = np.where(flat, (grid.qmin + grid.qmax + 1) // 2, stretched.zero_point - np.rint(shift))
    # Relative, because an offset far under a step may be an epsilon that keeps a logarithm finite.
    if not np.allclose(shift, np.rint(shift), rtol=1e-6, atol=0) or zero.min() < grid.storage.lowest:
        return None
    mapped = stretched.but(zero_point=zero, axis=axis) if zero.max() <= grid.storage.highest else None
    return mapped if mapped is not None and mapped.stable else None
