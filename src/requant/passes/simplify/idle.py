"""Leave out what exports hold to no effect, and few integer kernels take."""

import math

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.evaluate import Evaluator
from requant.graph.lifted import grid_of
from requant.graph.nodes import attribute, dims, nodes_of, operand, produced_by, static_shape
from requant.graph.opset import opset_of
from requant.passes.job import Job

_MOST_PLACES = 1 << 20


def drop_empty_operands(job: Job) -> None:
    """Drop operands with no elements, such as the past of a prefill. It must follow calibration, so that all lengths
    get the same grids."""
    for node in nodes_of(job.model, "Concat"):
        axis = attribute(node, "axis")
        full = [
            value for value in node.inputs if value is not None and ((sizes := dims(value)) is None or sizes[axis] != 0)
        ]
        if 0 < len(full) < len(node.inputs):
            edit, result = job.editor.exact("drop-idle", node), node.outputs[0]
            if len(full) == 1:
                edit.replace(result, full[0])
            else:
                edit.rebuild(node, edit.at(node).Concat(*full, axis=axis, like=result))


def drop_nan_guards(job: Job) -> None:
    """PyTorch's fused attention tests its weights for NaN, which no grid holds."""
    for node in nodes_of(job.model, "Where"):
        test, kept, result = produced_by(node.inputs[0], "IsNaN"), operand(node, 2), node.outputs[0]
        same_shape = static_shape(kept) is not None and static_shape(kept) == static_shape(result)
        if test is not None and grid_of(test.inputs[0]) is not None and same_shape:
            job.editor.exact("drop-idle", node).replace(result, kept)


def reshape_idle_gathers(job: Job) -> None:
    """Transformers picks every entry of a mask by its index, in order."""
    for node in nodes_of(job.model, "Gather", "GatherND"):
        before, after, indices = static_shape(operand(node)), static_shape(node.outputs[0]), array_of(node.inputs[1])
        if before is None or after is None or indices is None or operand(node).dtype != ir.DataType.BOOL:
            continue
        if 0 < math.prod(before) == math.prod(after) <= _MOST_PLACES:
            places = np.arange(math.prod(before))
            (picked,) = Evaluator(node, opset_of(job.model))([places.reshape(before), indices])
            if np.array_equal(picked.ravel(), places):
                edit = job.editor.exact("drop-idle", node)
                edit.rebuild(
                    node, edit.at(node).Reshape(operand(node), np.array(after, np.int64), like=node.outputs[0])
                )
