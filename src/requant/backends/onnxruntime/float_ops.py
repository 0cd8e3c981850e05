"""Steer ONNX Runtime's fusions of the float ops between integer kernels."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import (
    CONTRIB,
    name_of,
    nodes_of,
    op_of,
    operand,
    rank,
    readers,
    sole_reader,
)
from requant.ops import affine_of
from requant.ops.attention import same_sizes, symbolic_sizes
from requant.passes.job import Job


def shape_float_ops(job: Job) -> None:
    for node in nodes_of(job.model, "Add", f"{CONTRIB}.MatMulIntegerToFloat"):
        if op_of(node) == "Add":
            _keep_residual_apart(job, node)
        else:
            _absorb_factor(job, node)


def _keep_residual_apart(job: Job, add: ir.Node) -> None:
    """ONNX Runtime fuses Add and LayerNormalization into a kernel that is slower than the two. It does not fuse Sum, so
    write a Sum."""
    result = add.outputs[0]
    normalized = {op_of(node) for node in readers(result)}
    if "LayerNormalization" not in normalized and not {"ReduceMean", "Sub"} <= normalized:
        return
    fuses = rank(result) == 3 and all((rank(operand(add, index)) or 0) > 1 for index in (0, 1))
    if fuses and result.dtype == ir.DataType.FLOAT and job.choices.wants("unfused-norm", add):
        edit = job.editor.exact("unfused-norm", add)
        edit.rebuild(add, edit.at(add).Sum(*add.inputs, like=result))


def _absorb_factor(job: Job, product: ir.Node) -> None:
    """Attention scales its scores by a constant, which the kernel's own scale can hold."""
    node = sole_reader(product.outputs[0], "Mul", "Div")
    affine, scale = None if node is None else affine_of(node), array_of(product.inputs[2])
    if node is None or affine is None or scale is None or affine.axis is not None or len(product.inputs) > 6:
        return
    folded = np.asarray(scale * affine.factor, np.float32)
    if 1e-30 < abs(folded) < 1e30 and (edit := job.editor.bounded("fold-scale", node, f"into `{product.name}`")):
        edit.set_input(product, 2, edit.constant(folded, f"{name_of(product)}_scale"))
        edit.supersede(node.outputs[0], product.outputs[0])


def add_masks_as_biases(job: Job) -> None:
    """With a batch of one, a padding mask is one row, which the kernel that makes the scores adds for free."""
    for product in nodes_of(job.model, f"{CONTRIB}.MatMulIntegerToFloat"):
        scores = product.outputs[0]
        add = sole_reader(scores, "Add") if len(product.inputs) <= 6 else None
        if add is None or name_of(product) in job.editor.exact_only:
            continue
        mask = operand(add, int(add.inputs[0] is scores))
        sizes, width = symbolic_sizes(mask), symbolic_sizes(scores)[-1:]
        is_row = 0 < len(sizes) <= (rank(scores) or 0) and same_sizes(sizes, [*[1] * (len(sizes) - 1), *width])
        if is_row and mask is not scores and (edit := job.editor.bounded("mask-as-bias", add)):
            at, inputs = edit.at(add), [*product.inputs, None, None][:6]
            row = at.Reshape(mask, [-1])
            edit.rebuild(product, at[op_of(product)](*inputs, row, like=add.outputs[0]), add.outputs[0])
