"""Spell a few ops so that their numbers are plain constants, which a factor can then reach."""

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.ops import is_float32
from requant.graph.constants import read
from requant.graph.nodes import attribute, name_of, nodes_of, op_of, operand, rank
from requant.ops import affine_of
from requant.passes.job import Job


def respell(job: Job) -> None:
    edit = job.editor.respell()
    for node in nodes_of(job.model, "BatchNormalization", "Cast", "CastLike", "ConstantOfShape"):
        result = node.outputs[0]
        if not is_float32(result):
            continue
        if op_of(node) == "BatchNormalization":
            _batch_norm(job, node)
        elif op_of(node) == "ConstantOfShape":
            given = attribute(node, "value")
            fill = edit.constant(np.float32(0) if given is None else read(given).reshape(()), "fill")
            edit.rebuild(node, edit.at(node).Expand(fill, operand(node), like=result))
        elif is_float32(operand(node)):
            edit.replace(result, operand(node))
        elif op_of(node) == "CastLike":
            edit.rebuild(node, edit.at(node).Cast(operand(node), like=result, to=ir.DataType.FLOAT))


def _batch_norm(job: Job, node: ir.Node) -> None:
    """A variance has twice the range of the values, and may not fit where the gain and the offset do."""
    affine, count, result = affine_of(node), rank(operand(node)), node.outputs[0]
    if affine is None or count is None:
        return
    edit = job.editor.lossy("spell-batch-norm", node, allow="")
    assert edit is not None
    gain, offset = (
        edit.constant(part.astype(np.float32).reshape([-1] + [1] * (count - 2)), f"{name_of(result)}_{hint}")
        for part, hint in ((affine.factor, "gain"), (affine.offset, "offset"))
    )
    scaled = edit.at(node).Mul(operand(node), gain, like=result)
    edit.rebuild(node, edit.at(node).Add(scaled, offset, like=result))
