"""Choose grids for the edges of a node, and put them there."""

from collections.abc import Sequence

import onnx_ir as ir

from requant.graph.constants import Stored, as_tensor, is_constant
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, Origin, grid_of, node_grid
from requant.graph.nodes import is_float, name_of, op_of, operand, readers
from requant.grid import Grid, Interval, Storage, grid_for_range
from requant.kernels.layer import LAYER_OPS
from requant.ops import Kind, rule_of
from requant.passes.job import Job
from requant.targets import Target
from requant.targets.target import middle_code


def float_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    return [(index, value) for index, value in rule_of(node).data_inputs(node) if is_float(value)]


def activation_grids(node: ir.Node) -> list[Grid]:
    """The grids of the inputs that are computed at run time."""
    return [grid for _, value in float_inputs(node) if not is_constant(value) and (grid := grid_of(value))]


def reader_grids(value: ir.Value) -> list[Grid]:
    return [node_grid(node) for node in readers(value) if op_of(node) == PAIR]


def widest(grids: Sequence[Grid]) -> Grid:
    return max(grids, key=lambda grid: grid.storage.bits)


def round_edge(edit: Edit, node: ir.Node, index: int, grid: Grid, origin: Origin) -> None:
    """Make one input lie on `grid`. Other readers of the value keep what they had."""
    value = operand(node, index)
    if (known := grid_of(value)) is not None and known.full == grid:
        return
    if (tensor := as_tensor(value)) is not None:
        edit.set_constant(node, index, Stored.rounding(tensor, grid))
        return
    twin = next(
        (n for n in readers(value) if op_of(n) == PAIR and node_grid(n) == grid and n.graph is value.graph), None
    )
    if twin is not None and value.producer() is not None:
        edit.move_after_input(twin)
        edit.set_input(node, index, twin.outputs[0])
    else:
        edit.set_input(node, index, edit.pair(value, grid, origin))


def round_output(edit: Edit, value: ir.Value, grid: Grid, origin: Origin) -> None:
    """Make `grid` the first to see a value. Pairs on other grids stay, and requantize."""
    pairs = [node for node in readers(value) if op_of(node) == PAIR and node_grid(node) == grid]
    if len(pairs) == len(readers(value)) == 1 and not value.is_graph_output():
        return
    rounded = edit.pair_for_all(value, grid, origin)
    for pair in pairs:
        if pair.graph is value.graph and not rounded.is_graph_output():
            edit.supersede(pair.outputs[0], rounded)


def is_narrow_factor(node: ir.Node, index: int, target: Target) -> bool:
    multiplies = op_of(node) in (*LAYER_OPS, "PRelu") or rule_of(node).kind == Kind.NORMALIZE
    return target.eight_bit_factors and index == 1 and multiplies and op_of(node) != "RMSNormalization"


def widened(grid: Grid, storage: Storage, target: Target) -> Grid:
    """A grid in a wider type that holds every point of this per-tensor one: its step is a power of two finer."""
    zero, symmetric = int(grid.zero_point), target.symmetric(storage)
    below, above = zero - grid.storage.lowest, grid.storage.highest - zero
    factor = 1 << (storage.bits - grid.storage.bits)
    while symmetric and factor > 1 and max(below, above + 1) * factor > 1 << (storage.bits - 1):
        factor //= 2
    zero_point = middle_code(storage) if symmetric else storage.lowest + below * factor
    return grid.but(storage=storage, scale=grid.scale / factor, zero_point=zero_point)


def covering(span: Interval, candidates: Sequence[Grid], like: Grid, target: Target) -> Grid | None:
    """A grid as wide as `like` that reaches over `span`: one of the candidates if any will do."""
    usable = [grid.full for grid in candidates if grid.per_tensor and grid.stable and target.takes_activation(grid)]
    usable = [widened(g, like.storage, target) if g.storage.bits < like.storage.bits else g for g in usable]
    for grid in sorted(usable, key=lambda grid: grid.step):
        if overhang(span, grid) <= grid.step / 2:
            return grid
    if not span.finite:
        return None
    fitted = grid_for_range(span, like.storage, symmetric=target.symmetric(like.storage), real=like.scale.dtype)
    return fitted if fitted.stable else None


def overhang(span: Interval, grid: Grid) -> float:
    """How far values within `span` may lie beyond the ends of a grid."""
    low, high = grid.bounds
    return max(low - span.low, span.high - high, 0.0)


def target_origin(job: Job, node: ir.Node, error: float = 0.0) -> Origin:
    """A lossy pair is part of the function that verification holds the result to, and so moves nothing."""
    return Origin("target", name_of(node), approximate=error > 0 and not job.editor.in_lossy_pass)
