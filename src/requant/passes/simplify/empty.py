"""Leave out tensors that hold nothing, such as the past of a prefill. Few kernels take them."""

from requant.graph.nodes import attribute, dims, nodes_of
from requant.passes.job import Job


def drop_empty_operands(job: Job) -> None:
    """It follows calibration, so that a graph with no past gets the grids of one that has it."""
    for node in nodes_of(job.model, "Concat"):
        axis = attribute(node, "axis")
        full = [
            value for value in node.inputs if value is not None and ((sizes := dims(value)) is None or sizes[axis] != 0)
        ]
        if 0 < len(full) < len(node.inputs):
            edit, result = job.editor.exact("drop-empty", node), node.outputs[0]
            if len(full) == 1:
                edit.replace(result, full[0])
            else:
                edit.rebuild(node, edit.at(node).Concat(*full, axis=axis, like=result))
