"""Bring integer inputs, outputs and data movement into the world of pairs."""

import onnx_ir as ir

from requant.frontend.lift import join_pairs
from requant.graph.constants import tensor_of
from requant.graph.lifted import DEQUANTIZE, PAIR, QUANTIZE, STATED, grid_of, node_grid
from requant.graph.nodes import name_of, nodes_of, op_of, operand, produced_by
from requant.grid import Grid
from requant.ops import Kind, Trait, has_trait, rule_of
from requant.passes.job import Job


def pair_boundaries(job: Job) -> None:
    """Afterwards each activation grid is a Pair. Those that add nothing cancel again when pairs are split."""
    _raise_movement(job)
    edit = job.editor.respell()
    for node in nodes_of(job.model, QUANTIZE, DEQUANTIZE):
        grid, source = node_grid(node), operand(node)
        if not grid.stable or tensor_of(source) is not None:
            continue
        if op_of(node) == DEQUANTIZE:
            edit.pair_for_all(node.outputs[0], grid, STATED)
        elif produced_by(source, PAIR) is None or grid_of(source) != grid:
            edit.set_input(node, 0, edit.pair(source, grid, STATED))
            edit.set_grid(node, grid.full)


def _raise_movement(job: Job) -> None:
    """Q, Transpose, DQ becomes Q, DQ, Transpose, and so a pair."""
    edit = job.editor.respell()
    raised: dict[ir.Value, ir.Value] = {}
    for node in nodes_of(job.model, DEQUANTIZE):
        grid = node_grid(node)
        moves = _moves_since_quantize(operand(node), grid) if grid.per_tensor and grid.stable else []
        if not moves:
            continue
        codes = operand(moves[0])
        if codes not in raised:
            raised[codes] = edit.lifted(DEQUANTIZE, codes, grid)
        value = raised[codes]
        for move in moves:
            codes = move.outputs[0]
            if codes not in raised:
                inputs, hint = [value, *move.inputs[1:]], f"{name_of(codes)}_real"
                raised[codes] = edit.at(move)[move.op_type](
                    *inputs, name=hint, like=codes, dtype=value.dtype, **move.attributes
                )
            value = raised[codes]
        edit.rebuild(node, edit.pair(value, grid, STATED))
    join_pairs(job.editor)


def _moves_since_quantize(codes: ir.Value, grid: Grid) -> list[ir.Node]:
    moves: list[ir.Node] = []
    while (node := codes.producer()) is not None and op_of(node) != QUANTIZE:
        rule = rule_of(node)
        plain = rule.kind == Kind.MOVE and rule.data == (0,) and not has_trait(node, Trait.FILLS)
        if len(node.outputs) > 1 or not (plain or op_of(node) == "MaxPool"):
            return []
        moves.insert(0, node)
        codes = operand(node)
    return moves if node is not None and node_grid(node).full == grid else []
