"""Read grids off plain ONNX: from Q and DQ nodes, and from the operands of integer ops."""

import numpy as np
import onnx_ir as ir

from requant.frontend.lift import read_grid
from requant.graph.constants import Stored, array_of, tensor_of
from requant.graph.nodes import attribute, nodes_of, optional_operand
from requant.grid import Grid, storage_of
from requant.ops import rule_of
from requant.ops.qoperators import SIGNATURES, WEIGHT_AT

Q, DQ = "QuantizeLinear", "DequantizeLinear"


def expose_constants(model: ir.Model) -> None:
    """Let scales that are Constant nodes be read as initializers are."""
    for node in nodes_of(model, "Constant"):
        if "sparse_value" not in node.attributes and not node.outputs[0].is_graph_output():
            node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])


def written_grid(codes: ir.Value) -> Grid | None:
    """The grid that a tensor's producer rounds to, or that its codes had before they were moved."""
    node = codes.producer()
    while node is not None and node.op_type != "Clip" and rule_of(node).commutes:
        codes = rule_of(node).data_inputs(node)[0][1]
        if (node := codes.producer()) is not None and node.op_type == Q:
            grid = _understood(node)
            return grid if grid is not None and grid.per_tensor else None
    if node is None:
        return None
    if node.op_type == Q:
        return _understood(node)
    if node.op_type in SIGNATURES and (at := SIGNATURES[node.op_type].output) is not None:
        return _from_operands(node, at, at + 1, codes)
    grid = written_grid(node.inputs[0]) if node.op_type == "Clip" and node.inputs[0] is not None else None
    if grid is None:
        return None
    low, high = (array_of(optional_operand(node, at)) for at in (1, 2))
    qmin = grid.qmin if low is None else max(grid.qmin, int(low.item()))
    return grid.but(codes=(qmin, grid.qmax if high is None else min(grid.qmax, int(high.item()))))


def read_grid_at(node: ir.Node, index: int, axis: int | None = None) -> Grid | None:
    """The grid on which a node takes the codes at one of its inputs to lie."""
    codes = node.inputs[index]
    if node.op_type == DQ:
        return _understood(node) if index == 0 else None
    if node.op_type not in SIGNATURES:
        return None
    _, scale_at, zero_at = SIGNATURES[node.op_type].operand_at(index) or (index, index + 1, index + 2)
    return _from_operands(node, scale_at, zero_at, codes, axis)


def grids_of(codes: ir.Value) -> list[Grid]:
    """The grids that a tensor of codes is written and read with, its producer's first. In a sound model they all have
    one step."""
    grids = [written_grid(codes), *(read_grid_at(node, index) for node, index in codes.uses())]
    return list(dict.fromkeys(grid for grid in grids if grid is not None and grid.stable))


def kernel_weight(node: ir.Node) -> tuple[Stored, int] | None:
    """The constant weight of an integer layer, and the axis of its output channels."""
    index = WEIGHT_AT.get(node.op_type)
    tensor = None if index is None else tensor_of(node.inputs[index])
    if index is None or tensor is None:
        return None
    axis = 0 if node.op_type == "QLinearConv" or attribute(node, "transB") else len(tensor.shape) - 1
    grid = read_grid_at(node, index, axis)
    return None if grid is None else (Stored(tensor, grid), axis)


def same_step(first: Grid | None, second: Grid | None) -> bool:
    """Whether two grids have the same points where they overlap, whatever codes they use for them."""
    if first is None or second is None or (first.axis, first.scale.shape) != (second.axis, second.scale.shape):
        return False
    tolerance = 1e-6 if first.scale.dtype == second.scale.dtype else 1e-3
    return bool(np.allclose(first.scale.astype(np.float64), second.scale.astype(np.float64), rtol=tolerance, atol=0))


def _understood(node: ir.Node) -> Grid | None:
    grid = read_grid(node)
    return None if isinstance(grid, str) else grid


def _from_operands(
    node: ir.Node, scale_at: int, zero_at: int, codes: ir.Value | None, axis: int | None = None
) -> Grid | None:
    zero_input = optional_operand(node, zero_at)
    scale, zero = array_of(optional_operand(node, scale_at)), array_of(zero_input)
    if scale is None or scale.dtype.kind != "f" or (zero is None and zero_input is not None):
        return None
    dtype = zero.dtype if zero is not None else None if codes is None or codes.dtype is None else codes.dtype.numpy()
    storage = None if dtype is None else storage_of(dtype)
    if storage is None or scale.ndim > 1 or (scale.size != 1 and axis is None):
        return None
    return Grid.of(storage, scale, 0 if zero is None else zero, axis)
