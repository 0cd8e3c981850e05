"""Steer ONNX Runtime's fusions of the float ops between integer kernels."""

import numpy as np
import onnx_ir as ir

from requant.backends.qoperator.codes import coded
from requant.graph.constants import array_of
from requant.graph.nodes import CONTRIB, name_of, nodes_of, op_of, operand, rank, readers, sole_reader
from requant.ops import affine_of
from requant.ops.patterns import spelled_activation
from requant.passes.job import Job


def shape_float_ops(job: Job) -> None:
    for node in nodes_of(job.model, "Add", "Mul", f"{CONTRIB}.MatMulIntegerToFloat"):
        if op_of(node) == "Add":
            _keep_residual_apart(job, node)
        elif op_of(node) == "Mul":
            _fuse_silu(job, node)
        else:
            _absorb_factor(job, node)


def _keep_residual_apart(job: Job, add: ir.Node) -> None:
    """The runtime fuses Add and LayerNormalization into a kernel that is slower than the two. Sum it leaves."""
    result = add.outputs[0]
    normalized = {op_of(node) for node in readers(result)}
    if "LayerNormalization" not in normalized and not {"ReduceMean", "Sub"} <= normalized:
        return
    fuses = rank(result) == 3 and all((rank(operand(add, index)) or 0) > 1 for index in (0, 1))
    if fuses and result.dtype == ir.DataType.FLOAT and job.choices.wants("unfused-norm", add):
        edit = job.editor.exact("unfused-norm", add)
        edit.rebuild(add, edit.at(add).Sum(*add.inputs, like=result))


def _fuse_silu(job: Job, product: ir.Node) -> None:
    """After a DQ the runtime misses SiLU: it gives each reader a DQ of its own, and no longer sees one input."""
    found = spelled_activation(product)
    if found is None or found.op != "Swish" or not found.whole or sole_reader(found.gate.outputs[0]) is not product:
        return
    source, result = found.source, product.outputs[0]
    missed = coded(source) is not None and source.dtype == ir.DataType.FLOAT
    if missed and job.choices.wants("fuse-silu", found.gate) and (edit := job.editor.bounded("fuse-silu", product)):
        edit.rebuild(product, edit.at(product)[f"{CONTRIB}.QuickGelu"](source, like=result, alpha=1.0))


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
