"""Give dynamic matrix products int8 weights. With uint8 ones they cannot use VNNI, and are slower."""

import numpy as np
import onnx_ir as ir

from requant.analysis.dynamic import is_dynamic
from requant.graph.constants import computed, read, shape_of, tensor_of
from requant.graph.nodes import CONTRIB, nodes_of, operand, optional_operand
from requant.passes.job import Job

_WEIGHTS, _ZERO_POINT = 1, 3


def sign_dynamic_weights(job: Job) -> None:
    """`guard_weights` then sees to the CPUs whose kernels could overflow on them."""
    if job.target.saturating_pairs or job.target.wrapping_pairs:
        return
    for node in filter(is_dynamic, nodes_of(job.model, "MatMulInteger", f"{CONTRIB}.DynamicQuantizeMatMul")):
        values = [optional_operand(node, index) for index in (_WEIGHTS, _ZERO_POINT)]
        tensors = [tensor for value in values if (tensor := tensor_of(value)) is not None]
        if len(tensors) < 2 or tensors[0].dtype != ir.DataType.UINT8 or len(operand(node, _WEIGHTS).uses()) > 1:
            continue
        if not job.choices.wants("signed-operand", node):
            continue
        edit = job.editor.exact("weight-type", node, "uint8 to int8")
        for index, tensor in zip((_WEIGHTS, _ZERO_POINT), tensors, strict=True):
            edit.set_constant(node, index, _signed(tensor))


def _signed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return computed(lambda: np.asarray(read(tensor) ^ 128).view(np.int8), np.int8, shape_of(tensor))
