"""Grids for outputs that must hold integers, where the op that makes them bounds its result."""

from requant.analysis.unquantized import is_unquantized
from requant.graph.lifted import Origin
from requant.graph.nodes import name_of, op_of
from requant.grid import UINT8, Grid
from requant.ops import Kind, before_moves
from requant.passes.job import Job

_SHARES = Grid.of(UINT8, 1 / 255)
_GRIDS = {"Softmax": _SHARES, "Sigmoid": _SHARES, "HardSigmoid": _SHARES, "Tanh": Grid.of(UINT8, 1 / 127, 128)}


def grid_bounded_outputs(job: Job) -> None:
    for output in filter(is_unquantized, list(job.model.graph.outputs)):
        node = before_moves(output, (Kind.MOVE,)).producer()
        grid = _GRIDS.get(op_of(node)) if node else None
        if node and grid and (edit := job.editor.lossy("range-grid", node, grid, allow="")):
            edit.pair_for_all(output, grid, Origin("derived", name_of(node)))
