"""The kernel that a node belongs to."""

from collections.abc import Callable

import onnx_ir as ir

from requant.graph.nodes import is_float, op_of
from requant.kernels.epilogue import Epilogue
from requant.kernels.layer import LAYER_OPS, Layer
from requant.kernels.move import Move, match_move
from requant.kernels.sum import Sum, match_sum
from requant.kernels.table import Table, Tables

Kernel = Epilogue | Table | Move | Sum


def match(node: ir.Node, tables: Tables, epilogue: Callable[[Layer], Epilogue]) -> Kernel | None:
    """A layer is matched at its first node, with the epilogue that the back end takes. A table is matched at its last
    node, and gives way to a move or a sum if it has no other."""
    if op_of(node) in LAYER_OPS:
        return epilogue(Layer(node)) if is_float(node.inputs[1]) else None
    table = tables.ending_in(node.outputs[0]) if node.outputs and node.outputs[0] in tables else None
    if table is not None and len(table.nodes) > 1:
        return table
    return match_move(node) or match_sum(node) or table
