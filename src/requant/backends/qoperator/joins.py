"""Bring the inputs of a Concat, Max or Where onto the grid of its result, so that it can run on codes."""

from __future__ import annotations

from requant.backends.qoperator.codes import has_kernels, quantizer_of
from requant.graph.constants import is_constant
from requant.graph.editor import Editor
from requant.graph.nodes import DEQUANTIZE, QUANTIZE, grid_of, name_of, node_grid, nodes_of
from requant.ops import rule_of


def align_joins(editor: Editor) -> None:
    """Rounding commutes with these ops, so it may as well come first."""
    for node in nodes_of(editor.model, "Concat", "Max", "Min", "Where", "ScatterElements", "ScatterND"):
        rule, quantize = rule_of(node), quantizer_of(node.outputs[0])
        if not rule.commutes or quantize is None or not has_kernels(grid := node_grid(quantize).full):
            continue
        for index, value in rule.data_inputs(node):
            if not is_constant(value) and grid_of(value) != grid:
                edit = editor.exact("align-grids", node, name_of(value))
                codes = edit.lifted(QUANTIZE, value, grid, before=node)
                edit.set_input(node, index, edit.lifted(DEQUANTIZE, codes, grid, before=node))
