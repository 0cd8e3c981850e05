"""Weights in the microscaling types, for which CPUs have no kernels."""

import numpy as np
import onnx_ir as ir

from requant.frontend.lift import constant_scale
from requant.graph.constants import Stored, computed, read, shape_of, tensor_of
from requant.graph.nodes import attribute, name_of, nodes_of, operand
from requant.grid import INT8, Array, Grid
from requant.passes.job import Job


def read_narrow_floats(job: Job) -> None:
    """Every float4 value is a whole number of halves, so such weights are also int8 codes on half their scales.
    Scales that are bare exponents become ordinary floats."""
    for node in () if job.support.takes_any_grid else nodes_of(job.model, "DequantizeLinear"):
        tensor, scale, result = tensor_of(node.inputs[0]), constant_scale(node), node.outputs[0]
        if tensor is None or scale is None:
            continue
        real = (result.dtype or ir.DataType.FLOAT).numpy()
        if tensor.dtype == ir.DataType.FLOAT4E2M1:
            edit, findings = job.editor.exact("read-narrow-floats", node), job.editor.report.findings
            gone = {name_of(each) for each in (node, *node.predecessors())}
            findings[:] = [each for each in findings if each.code != "opaque-grid" or each.node not in gone]
            stored = _in_halves(node, tensor, (scale.astype(np.float32) / 2).astype(real))
            edit.rebuild(node, edit.stored(stored, node, name_of(result)))
        elif operand(node, 1).dtype == ir.DataType.FLOAT8E8M0:
            job.editor.exact("read-narrow-floats", node).set_constant(node, 1, scale.astype(real))


def _in_halves(node: ir.Node, tensor: ir.TensorProtocol, scale: Array) -> Stored:
    codes = computed(lambda: read(tensor).astype(np.float32) * 2, np.int8, shape_of(tensor))
    if scale.size == 1:
        return Stored(codes, Grid.of(INT8, scale.reshape(())))
    axis = attribute(node, "axis", 1) % len(shape_of(tensor))
    return Stored(codes, Grid.of(INT8, scale, 0, axis, attribute(node, "block_size", 0)))
