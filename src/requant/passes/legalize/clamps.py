"""Write a narrow range of codes as a clamp of real values, for targets that cannot clip codes."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, Origin, grid_of, node_grid
from requant.graph.nodes import name_of, nodes_of, operand
from requant.grid import Grid
from requant.passes.job import Job


def spell_out_clamps(job: Job) -> None:
    """The limits are points of the grid, so clamping before rounding is the same as after."""
    for pair in nodes_of(job.model, PAIR) if not job.target.code_clips else ():
        grid, value = node_grid(pair), operand(pair)
        if not grid.narrowed or not grid.per_tensor or not grid.stable:
            continue
        edit = job.editor.exact("clamp-values", pair, f"within {grid.qmin}..{grid.qmax}")
        edit.set_grid(pair, grid.full)
        for op, limits in _clamps(edit, pair, grid, has_clip="Clip" not in job.target.missing_ops):
            if job.target.integer_only and ((known := grid_of(value)) is None or known.full != grid.full):
                value = edit.pair(value, grid.full, Origin("target", name_of(pair)), pair)
            value = edit.at(pair)[op](value, *limits, like=value)
        edit.set_input(pair, 0, value)


def _clamps(edit: Edit, pair: ir.Node, grid: Grid, *, has_clip: bool) -> list[tuple[str, list[ir.Value]]]:
    hint, low, high = f"{name_of(pair)}_limit", grid.qmin > grid.storage.lowest, grid.qmax < grid.storage.highest
    if grid.qmin == grid.zero_point and not high:
        return [("Relu", [])]
    if has_clip:
        return [("Clip", [edit.constant(grid.dequantize(code), hint) for code in (grid.qmin, grid.qmax)])]
    sides = [(op, code) for op, code, binds in (("Max", grid.qmin, low), ("Min", grid.qmax, high)) if binds]
    limits = [(op, Stored.rounding(ir.Tensor(np.asarray(grid.dequantize(code))), grid)) for op, code in sides]
    return [(op, [edit.stored(limit, pair, hint)]) for op, limit in limits]
