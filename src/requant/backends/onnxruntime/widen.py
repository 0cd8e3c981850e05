"""Compute a float16 model in float32, for targets whose integer kernels take only float32 scales."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import computed, read, shape_of, tensor_of
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import LIFTED, attribute, bodies, name_of, nodes_of, op_of
from requant.grid import Grid
from requant.kernels.layer import layers_of
from requant.passes.job import Job

_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPED_BY_ATTRIBUTE = ("Constant", "EyeLike", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def widen_half_precision(job: Job) -> None:
    """ONNX Runtime computes float16 ops in float32 anyway, and rounds between them. Only that rounding goes."""
    layers = [layer for layer in layers_of(job.model) if layer.weight.dtype == _HALF]
    nodes = list(nodes_of(job.model)) if layers else []
    grids = [node_grid(node) for node in nodes if op_of(node) == PAIR]
    if not grids or any(grid.storage.bits > 8 for grid in grids) or not all(map(_follows_its_inputs, nodes)):
        return
    if (edit := job.editor.bounded("widen-to-float32", layers[0].node, "and the rest of the graph")) is None:
        return
    graph = job.model.graph
    for value in [value for value in (*graph.inputs, *graph.initializers.values()) if value.dtype == _HALF]:
        uses = value.uses()
        wide = _widened(edit, value) if uses else value
        for node, index in uses:
            edit.set_input(node, index, wide)
    for node in nodes:
        _retype(edit, node)


def _follows_its_inputs(node: ir.Node) -> bool:
    """Whether the node computes in float32 once its inputs are float32, or is one that `_retype` knows."""
    tensors = all(isinstance(value.type, ir.TensorType) for value in node.outputs if value.name)
    raw = op_of(node) in ("QuantizeLinear", "DequantizeLinear", *_TYPED_BY_ATTRIBUTE)
    return node.domain in ("", LIFTED) and tensors and not raw and not bodies(node)


def _widened(edit: Edit, value: ir.Value) -> ir.Value:
    tensor, hint = tensor_of(value), f"{name_of(value)}_float32"
    if tensor is None:
        return edit.at().Cast(value, name=hint, like=value, to=_FULL)
    return edit.constant(computed(lambda: read(tensor), np.float32, shape_of(tensor)), hint)


def _retype(edit: Edit, node: ir.Node) -> None:
    if node.domain == LIFTED and (grid := node_grid(node)).scale.dtype == np.float16:
        scale, codes = grid.scale.astype(np.float32), (grid.qmin, grid.qmax)
        edit.set_grid(node, Grid.of(grid.storage, scale, grid.zero_point, grid.axis, grid.block_size, codes))
    elif op_of(node) == "Cast" and attribute(node, "to") == _HALF:
        edit.set_attributes(node, to=_FULL)
    elif op_of(node) == "ConstantOfShape" and node.outputs[0].dtype == _HALF:
        edit.set_attributes(node, value=ir.Tensor(read(attribute(node, "value")).astype(np.float32)))
    for value in node.outputs:
        if value.dtype == _HALF:
            value.type = ir.TensorType(_FULL)
            if value.is_graph_output():
                edit.replace_outputs(value, edit.at().Cast(value, like=value, to=_HALF))
