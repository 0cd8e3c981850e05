"""Bring integer inputs, outputs and data movement into the world of pairs."""

import onnx_ir as ir

from requant.frontend.lift import join_pairs
from requant.graph.constants import array_of, tensor_of
from requant.graph.edit import Edit
from requant.graph.lifted import DEQUANTIZE, FROM_MODEL, PAIR, QUANTIZE, grid_of, node_grid
from requant.graph.nodes import name_of, nodes_of, op_of, operand, optional_operand, produced_by
from requant.grid import Grid
from requant.ops import rule_of
from requant.passes.job import Job

_KNOW_ZERO = ("Relu", "Abs", "Trilu")
"""On codes they mean something else than on values."""


def pair_boundaries(job: Job) -> None:
    """Afterwards each activation grid is a Pair. Those that add nothing cancel again when pairs are split."""
    _raise_movement(job)
    edit = job.editor.respell()
    for node in nodes_of(job.model, QUANTIZE, DEQUANTIZE):
        grid, source = node_grid(node), operand(node)
        if not grid.stable or tensor_of(source) is not None:
            continue
        if op_of(node) == DEQUANTIZE:
            edit.pair_for_all(node.outputs[0], grid, FROM_MODEL)
        elif produced_by(source, PAIR) is None or grid_of(source) != grid:
            edit.set_input(node, 0, edit.pair(source, grid, FROM_MODEL))
            edit.set_grid(node, grid.full)


def _raise_movement(job: Job) -> None:
    """Q, Transpose, DQ becomes Q, DQ, Transpose, and so a pair."""
    edit = job.editor.respell()
    reals: dict[tuple[ir.Value, Grid], ir.Value] = {}
    for node in nodes_of(job.model, DEQUANTIZE):
        grid = node_grid(node)
        moves = _moves_since_quantize(operand(node), grid) if grid.per_tensor and grid.stable else []
        for move in (move for move in moves if (move.outputs[0], grid) not in reals):
            inputs = list(move.inputs)
            for index, codes in _moved(move):
                if (codes, grid) not in reals:
                    reals[codes, grid] = _real(edit, codes, grid, move)
                inputs[index] = reals[codes, grid]
            if op_of(move) == "Pad" and optional_operand(move, 2) is None:
                inputs[2:3] = [edit.constant(grid.dequantize(0), f"{name_of(move)}_fill")]
            real = ir.DataType.from_numpy(grid.scale.dtype)
            outputs = edit.at(move).outputs(move.op_type, inputs, move.outputs, real, move.attributes)
            reals.update({(codes, grid): value for codes, value in zip(move.outputs, outputs, strict=True)})
        if moves:
            edit.rebuild(node, edit.pair(reals[operand(node), grid], grid, FROM_MODEL))
    join_pairs(job.editor)


def _real(edit: Edit, codes: ir.Value, grid: Grid, reader: ir.Node) -> ir.Value:
    if (array := array_of(codes)) is not None and array.size == 1:
        return edit.constant(grid.dequantize(array), f"{name_of(codes)}_real")
    return edit.lifted(DEQUANTIZE, codes, grid, reader if array is not None else None)


def _moved(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs whose elements may reach the output."""
    rule = rule_of(node)
    literals = [(index, value) for index in rule.literals if (value := optional_operand(node, index)) is not None]
    return [*rule.data_inputs(node), *literals]


def _moves_since_quantize(codes: ir.Value, grid: Grid) -> list[ir.Node]:
    """In running order. None, unless all that they move are constants and codes that were rounded to this grid."""
    moves: dict[ir.Node, None] = {}
    pending, rounded = [(codes, False)], False
    while pending:
        value, visited = pending.pop()
        node = value.producer()
        if tensor_of(value) is not None or node in moves:
            continue
        if node is not None and op_of(node) == QUANTIZE and node_grid(node).full == grid:
            rounded = True
        elif node is None or not rule_of(node).commutes or op_of(node) in _KNOW_ZERO:
            return []
        elif visited:
            moves[node] = None
        else:
            pending += [(value, True), *((source, False) for _, source in _moved(node))]
    return list(moves) if rounded else []
