"""Where a model spends time, space or precision for nothing."""

from collections.abc import Iterator

import onnx_ir as ir

from requant.backends.backend import Backend
from requant.backends.kernel_graph import KernelGraph
from requant.graph.constants import LAZY_FROM, is_constant, stored_of
from requant.graph.lifted import DEQUANTIZE, PAIR, grid_of, node_grid
from requant.graph.nodes import name_of, nodes_of, operand, produced_by, sole_reader
from requant.ops import Kind, before_moves
from requant.ops.qoperators import is_layer
from requant.record import Finding, Report, RewriteName


def requantizations(model: ir.Model, backend: Backend) -> Iterator[Finding]:
    for pair in nodes_of(model, PAIR):
        source, grid = operand(pair), node_grid(pair)
        earlier = grid_of(before_moves(source, [Kind.MOVE]))
        if earlier is None or earlier == grid or is_constant(source) or not (earlier.per_tensor and grid.per_tensor):
            continue
        name, notes = name_of(source), (f"first to {earlier}", f"then to {grid}")
        adjacent = produced_by(source, PAIR) is not None and sole_reader(source) is pair
        if adjacent and backend.merges(earlier, grid):
            message = f"`{name}` is rounded twice, and ONNX Runtime rounds it once at a third scale"
            yield Finding("merged-pairs", "warning", message, name_of(pair), notes, "`requant optimize` keeps both")
        elif earlier.storage.bits == grid.storage.bits and earlier.step != grid.step:
            message = f"`{name}` is rounded twice, with no arithmetic in between"
            remedy = "give both tensors one scale and zero point when quantizing"
            yield Finding("needless-requantization", "note", message, name_of(pair), notes, remedy)


def unrounded_weights(model: ir.Model, lifting: Report) -> Iterator[Finding]:
    """`model` is the one that was given, and `lifting` the record of lifting a copy of it."""
    rounded = {rewrite.node for rewrite in lifting.rewrites if rewrite.name == RewriteName.ROUND_CONSTANT}
    for node in nodes_of(model):
        shape = operand(node).shape if node.name in rounded else None
        if shape is not None and len(shape) > 1:
            message = f"`{operand(node).name}` is stored as floats, and rounded when the model is loaded"
            remedy = "`requant optimize` stores the integers, at a quarter of the size for 8 bits"
            yield Finding("unrounded-weights", "note", message, name_of(node), help=remedy)


def dequantized_tables(model: ir.Model, kernels: KernelGraph, names: set[str]) -> Iterator[Finding]:
    """Large constants of ops other than layers; for a layer, that time counts as its own."""
    for node in nodes_of(model, DEQUANTIZE):
        value = node.outputs[0]
        stored = stored_of(value)
        if stored is None or stored.tensor.size < LAZY_FROM or any(is_layer(n.op_type) for n in value.consumers()):
            continue
        kernel = kernels.of(name_of(node)) if node.name in names else None
        if kernel is not None and kernel.constant:
            message = f"all {stored.tensor.size:,} values of `{value.name}` are dequantized at every inference"
            remedy = "`requant optimize` gathers the integers first, or dequantizes ahead of time"
            yield Finding("repeated-dequantization", "warning", message, name_of(node), help=remedy)
