"""The nodes whose results depend on how long an input is."""

import onnx_ir as ir

from requant.decoders.attention import FUSED
from requant.graph.constants import array_of
from requant.graph.nodes import attribute, dims, is_float, nodes_of, op_of, operand
from requant.ops import Trait, has_trait
from requant.ops.geometry import reduced_axes

_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
_MEANS = ("ReduceMean", "ReduceMax", "ReduceMin")


def length_readers(model: ir.Model) -> dict[ir.Node, bool]:
    """The nodes that work along a symbolic axis. True marks those that sum over it, and so may grow with it."""
    found = {}
    for node in nodes_of(model):
        if has_trait(node, Trait.RECURRENT) or op_of(node) in ("Loop", "Scan", "Range", *FUSED):
            found[node] = False
        elif node.inputs and is_float(node.inputs[0]) and _runs_along_length(node):
            found[node] = op_of(node) in (*_SUMS, "CumSum", "MatMul", "Einsum")
    return found


def _runs_along_length(node: ir.Node) -> bool:
    op, sizes = op_of(node), dims(operand(node))
    axes: list[int] | None
    if op in (*_SUMS, *_MEANS):
        axes = reduced_axes(node)
    elif op in ("Softmax", "LogSoftmax"):
        axes = [attribute(node, "axis", -1)]
    elif op == "CumSum":
        axes = None if (axis := array_of(operand(node, 1))) is None else [int(axis.item())]
    elif op == "MatMul":
        axes = [-1] if None in (dims(operand(node, 1)) or [None])[-2:][:1] else []
    elif op in ("GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization", "Einsum"):
        axes = list(range(1, len(sizes or ())))
    else:
        return False
    return axes is None or (bool(axes) if sizes is None else any(sizes[axis] is None for axis in axes))
