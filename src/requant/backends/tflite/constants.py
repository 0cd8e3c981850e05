"""Grids for float constants in the slots that a target's `constant_grid_ops` cannot name one by one."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import tensor_of, values_of
from requant.graph.lifted import grid_after, grid_of
from requant.graph.nodes import is_float, nodes_of, operand
from requant.passes.job import Job
from requant.passes.legalize.operands import grid_operand


def _is_between_grids(node: ir.Node, index: int) -> bool:
    grids = grid_of(node.inputs[index]), grid_after(node.outputs[0])
    return is_float(node.outputs[0]) and all(grid is not None and grid.per_tensor for grid in grids)


def invert_divisors(job: Job) -> None:
    """A grid would round a small divisor by a large share of itself, or to zero. Its reciprocal is the largest."""
    for node in nodes_of(job.model, "Div"):
        divisor = values_of(node.inputs[1]) if _is_between_grids(node, 0) else None
        if divisor is None or np.unique(np.abs(divisor)).size < 2 or not (np.abs(divisor) > 1e-30).all():
            continue
        with np.errstate(over="ignore"):
            factor = np.reciprocal(divisor)
        if np.isfinite(factor).all() and (edit := job.editor.bounded("replace-op", node, "Div by a constant")):
            edit.rebuild(node, edit.at(node).Mul(operand(node), factor, like=node.outputs[0]))


def grid_first_operands(job: Job, ops: tuple[str, ...]) -> None:
    """A dividend, or the matrix on the left of a product."""
    for node in nodes_of(job.model, *ops):
        if tensor_of(node.inputs[0]) is not None and _is_between_grids(node, 1):
            grid_operand(job, node, 0)
