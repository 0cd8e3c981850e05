"""Demands flow backward: the readers of this value see it only through that grid."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.analysis.facts import fit_like, map_grid, without_lean
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import dims, op_of, operand, readers
from requant.grid import INT16, Grid, Interval
from requant.ops import Rule, affine_of
from requant.ops.carry import carry
from requant.targets import Target


class Demand(NamedTuple):
    grid: Grid
    pair: ir.Node
    """The pair that makes the demand."""
    exact: bool = True
    approximate: bool = False
    """Whether meeting it rounds twice, to different points."""


def demand_on(value: ir.Value) -> Demand | None:
    """The grid of the pairs that read a value, if nothing else does and they differ in code range at most."""
    pairs = readers(value)
    if not pairs or value.is_graph_output() or any(op_of(node) != PAIR for node in pairs):
        return None
    grids = [node_grid(pair) for pair in pairs]
    if len({grid.full for grid in grids}) > 1 or not grids[0].full.stable:
        return None
    codes = min(grid.qmin for grid in grids), max(grid.qmax for grid in grids)
    return Demand(grids[0] if len(grids) == 1 else grids[0].but(codes=codes), min(pairs, key=lambda p: p.name or ""))


def moved_demand(node: ir.Node, rule: Rule, index: int) -> Demand | None:
    """What an op that commutes with rounding passes on to one of its data inputs."""
    outputs = enumerate(rule.data_outputs(node))
    demands = [(at, demand_on(value)) for at, value in outputs if readers(value) or value.is_graph_output()]
    met = [(at, demand) for at, demand in demands if demand is not None]
    if not met or len(met) < len(demands):
        return None
    uniform = len({demand.grid for _, demand in met}) == 1 and met[0][1].grid.per_tensor
    sources = [(d.grid, () if uniform else [k.reversed() for k in rule.links(node, index, at)]) for at, d in met]
    moved = carry(sources, dims(operand(node, index)), gaps=True)
    grid = None if moved is None else rule.backward(moved)
    return None if grid is None else Demand(grid, met[0][1].pair)


def wider_demand(node: ir.Node) -> Demand | None:
    """What an Abs passes on where the grid after it is too short below zero: the same step, in 16 bits."""
    demand = demand_on(node.outputs[0]) if op_of(node) == "Abs" else None
    if demand is None or demand.grid.storage.bits > 8:
        return None
    grid = demand.grid.but(storage=INT16, zero_point=0)
    return Demand(grid, demand.pair) if grid.scale.dtype == np.float32 and grid.stable else None


def scaled_demand(node: ir.Node, target: Target) -> Demand | None:
    """What y = a*x + b passes on to x."""
    affine, demand = affine_of(node), demand_on(node.outputs[0])
    inverse = None if affine is None else affine.inverse()
    if affine is None or inverse is None or demand is None:
        return None
    mapped, symmetric = map_grid(demand.grid, inverse), target.symmetric(demand.grid.storage)
    if mapped is not None and not (symmetric and (mapped.zero_point != demand.grid.zero_point).any()):
        return Demand(mapped, demand.pair, affine.exact)
    fitted = fit_like(demand.grid, inverse.apply(Interval(*demand.grid.bounds)), symmetric=symmetric)
    if fitted is None or fitted.step / 2 * abs(affine.factor).max() > demand.grid.step:
        return None
    fitted = without_lean(fitted, demand.grid, inverse)
    return Demand(fitted, demand.pair, exact=False, approximate=True)
