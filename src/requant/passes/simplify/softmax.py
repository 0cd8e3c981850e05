"""Undo what upgrading an old Softmax adds."""

import onnx_ir as ir

from requant.graph.lifted import PAIR, grid_after, grid_of, node_grid
from requant.graph.nodes import attribute, nodes_of, operand, produced_by, rank, sole_reader
from requant.grid import Grid
from requant.ops.attention import same_sizes, symbolic_sizes
from requant.passes.job import Job


def unflatten_softmaxes(job: Job) -> None:
    """A Softmax from before opset 13 arrives between a Flatten and a Reshape, even if it is over the last axis."""
    for node in nodes_of(job.model, "Softmax"):
        before, after = produced_by(node.inputs[0], PAIR), sole_reader(node.outputs[0], PAIR)
        flatten = produced_by((before or node).inputs[0], "Flatten")
        back = sole_reader((after or node).outputs[0], "Reshape")
        if flatten is None or back is None or attribute(node, "axis", -1) not in (1, -1):
            continue
        x, result = operand(flatten), back.outputs[0]
        if not (_repeats(before, grid_of(x)) and _repeats(after, grid_after(result))):
            continue
        shape = produced_by(back.inputs[1], "Shape")
        restores = shape is not None and shape.inputs[0] is x and not shape.attributes
        count = rank(x)
        if count and attribute(flatten, "axis", 1) in (-1, count - 1) and (restores or _same_shape(x, result)):
            edit = job.editor.exact("unflatten-softmax", node)
            edit.rebuild(node, edit.at(back).Softmax(x, like=result, axis=-1), result)


def _repeats(pair: ir.Node | None, grid: Grid | None) -> bool:
    """Whether a pair on the flattened tensor, if there is one, only does what one on the whole tensor does too."""
    return pair is None or (grid is not None and grid.per_tensor and grid.stable and node_grid(pair) == grid)


def _same_shape(first: ir.Value, second: ir.Value) -> bool:
    return same_sizes(symbolic_sizes(first), symbolic_sizes(second))
