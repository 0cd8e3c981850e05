"""Avoid QNN's kernels for the Max or Min of two tensors, at the sizes where they corrupt other tensors."""

from __future__ import annotations

from requant.graph.constants import is_constant
from requant.graph.nodes import Origin, dims, grid_of, name_of, nodes_of, op_of, operand
from requant.passes.job import Job

_FAULTY_SIZES = range(9, 13)
"""Of the height. The compiler chooses the layout, so any axis may become that."""


def avoid_faulty_extrema(job: Job) -> None:
    """With d = max(a - b, 0), which a grid that starts at zero holds exactly, they are b + d and a - d."""
    for node in nodes_of(job.model, "Max", "Min") if job.target.runtime == "qnn" else ():
        result, grids = node.outputs[0], {grid and grid.full for grid in map(grid_of, node.inputs)}
        if len(node.inputs) != 2 or any(map(is_constant, node.inputs)) or len(grids) != 1:
            continue
        grid, faulty = grids.pop(), any(size in _FAULTY_SIZES for size in dims(result) or ())
        if grid is None or not (faulty and grid.per_tensor and grid.stable and grid.storage.bits == 8):
            continue
        if (edit := job.editor.bounded("replace-op", node, node.op_type)) is None:
            continue
        first, second = operand(node), operand(node, 1)
        difference = edit.add("Sub", [first, second], before=node, like=result)
        excess = edit.pair(difference, grid.but(zero_point=grid.storage.lowest), Origin("target", name_of(node)))
        op, base = ("Add", second) if op_of(node) == "Max" else ("Sub", first)
        edit.rebuild(node, edit.add(op, [base, excess], before=node, like=result, hint=name_of(result)))
