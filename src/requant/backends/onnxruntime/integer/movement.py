"""Run data movement and selection on the codes themselves."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import coded, has_kernels, quantizer_of, replace_quantizer
from requant.graph.constants import is_constant, values_of
from requant.graph.edit import Edit
from requant.graph.editor import Editor
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, grid_of, node_grid
from requant.graph.nodes import SIZE_OPS, is_float, name_of, nodes_of, op_of, operand, producer_of, readers
from requant.grid import Grid
from requant.kernels.move import match_move
from requant.ops import TABLE, Rule, clamp_limits, rule_of
from requant.ops.geometry import reduced_axes

_ANY_WIDTH = frozenset(
    "Compress Concat Expand Flatten Gather GatherElements GatherND Identity Reshape ScatterElements ScatterND "
    "Slice Split Squeeze Tile Transpose Unsqueeze".split()
)
_EIGHT_BITS = _ANY_WIDTH | frozenset(
    "Clip DepthToSpace Max MaxPool Min Pad ReduceMax ReduceMin Relu Resize SpaceToDepth Where".split()
)
_OPS_BY_BITS = {8: _EIGHT_BITS, 16: _ANY_WIDTH}
"""What ONNX Runtime implements for integers."""
_JOINS = [op for op, (rule, *_) in TABLE.items() if rule.commutes and (rule.data is None or len(rule.data) > 1)]


def move_codes(editor: Editor, leaving: Container[ir.Node] = ()) -> None:
    for node in nodes_of(editor.model, QUANTIZE, *_EIGHT_BITS):
        if op_of(node) == QUANTIZE:
            _cancel(editor, node)
        elif node in leaving:
            continue
        elif (move := match_move(node)) and op_of(node) in _OPS_BY_BITS.get(move.grid.storage.bits, ()):
            _move(editor.exact("move-codes", node), node, rule_of(node), move.grid)
    for node in nodes_of(editor.model, *SIZE_OPS):
        if (source := coded(node.inputs[0])) is not None:
            editor.respell().set_input(node, 0, source.codes)
    _share_quantizers(editor)
    # The model may already do on codes what was just moved onto them.
    moved = nodes_of(editor.model, QUANTIZE, *_EIGHT_BITS)
    editor.respell().merge_twins(node for node in moved if len(node.outputs) == 1 and not is_float(node.outputs[0]))


def _share_quantizers(editor: Editor) -> None:
    """A narrow range of codes is a Clip of the full one, where the tensor is rounded to that too."""
    edit = editor.respell()
    for node in nodes_of(editor.model, QUANTIZE):
        grid, source = node_grid(node), operand(node)
        if not grid.narrowed or grid.storage.bits != 8:
            continue
        siblings = [other for other in readers(source) if op_of(other) == QUANTIZE and other.graph is node.graph]
        full = next((other for other in siblings if node_grid(other) == grid.full), None)
        if full is not None and source.graph is node.graph:
            edit.move_after_input(full)
            replace_quantizer(edit, node, full.outputs[0])


def _cancel(editor: Editor, quantize: ir.Node) -> None:
    source, grid = coded(quantize.inputs[0]), node_grid(quantize)
    if (
        source is not None
        and source.grid == grid.full
        and grid.stable
        and (grid.storage.bits == 8 or not grid.narrowed)
    ):
        replace_quantizer(editor.respell(), quantize, source.codes)


def _move(edit: Edit, node: ir.Node, rule: Rule, grid: Grid) -> None:
    def as_codes(values: object) -> ir.Value:
        return edit.constant(grid.quantize(np.asarray(values)), f"{name_of(node)}_codes")

    inputs, op = list(node.inputs), node.op_type
    for index, value in rule.data_inputs(node):
        source = coded(value)
        inputs[index] = source.codes if source is not None and source.grid == grid else as_codes(values_of(value))
    if op == "Identity":
        assert inputs[0] is not None
        return edit.rebuild(node, edit.lifted(DEQUANTIZE, inputs[0], grid, before=node))
    if (limits := clamp_limits(node)) is not None:
        op, inputs = "Clip", [inputs[0], *map(as_codes, limits)]
    elif op == "Pad":
        inputs[2:3] = [as_codes((rule.literal_values(node) or [0.0])[0])]
    dtype, old = ir.DataType.from_numpy(grid.storage.dtype), tuple(node.outputs)
    hint = f"{name_of(old[0])}_codes"
    moved = producer_of(edit.at(node)[op](*inputs, name=hint, like=old[0], dtype=dtype, **node.attributes))
    moved.name = node.name
    moved.resize_outputs(len(old))
    for codes, real in zip(moved.outputs[1:], old[1:], strict=True):
        codes.name, codes.dtype, codes.shape = edit.names.value(f"{name_of(real)}_codes"), dtype, real.shape
    results = [edit.lifted(DEQUANTIZE, codes, grid, before=node) for codes in moved.outputs]
    for real, result in zip(old, results, strict=True):
        edit.supersede(real, result)
    for result in results:
        edit.prune(result)


def read_codes(editor: Editor) -> None:
    """Codes have the shape of their values, and the same order."""
    for node in nodes_of(editor.model, *SIZE_OPS, "ArgMax", "ArgMin"):
        source = coded(node.inputs[0])
        if source is not None and has_kernels(source.grid):
            editor.exact("read-codes", node).set_input(node, 0, source.codes)


def spell_global_max_pools(editor: Editor) -> None:
    """ReduceMax takes integers, as GlobalMaxPool does not."""
    edit = editor.respell()
    for node in nodes_of(editor.model, "GlobalMaxPool"):
        if axes := reduced_axes(node):
            edit.rebuild(node, edit.at(node, like=node.outputs[0]).reduce("ReduceMax", operand(node), axes))


def align_joins(editor: Editor) -> None:
    """Rounding commutes with these ops, so it may as well come first."""
    for node in nodes_of(editor.model, *_JOINS):
        rule, quantize = rule_of(node), quantizer_of(node.outputs[0])
        if not rule.commutes or quantize is None or not has_kernels(grid := node_grid(quantize).full):
            continue
        for index, value in rule.data_inputs(node):
            if not is_constant(value) and grid_of(value) != grid:
                edit = editor.exact("align-grids", node, name_of(value))
                codes = edit.lifted(QUANTIZE, value, grid, before=node)
                edit.set_input(node, index, edit.lifted(DEQUANTIZE, codes, grid, before=node))
