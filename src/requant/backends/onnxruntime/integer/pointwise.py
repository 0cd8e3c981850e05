"""Make pointwise ops between codes cheap: fold scale ops into the nodes around them, and requantize by table."""

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import coded, fence, has_kernels, quantizer_of, write_kernel
from requant.graph.constants import is_constant, stored_of
from requant.graph.editor import Editor
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, node_grid
from requant.graph.nodes import is_float, nodes_of, op_of, operand, readers, sole_reader
from requant.grid import Grid
from requant.kernels.layer import LAYER_OPS
from requant.ops import affine_of, rule_of
from requant.ops.patterns import decomposed_activation

_TAKE_CONSTANTS = ("Add", "Mul", "Concat", "Where")


def drop_idle_ops(editor: Editor) -> None:
    """The runtime would drop them itself, and then merge the unequal pairs that they kept apart."""
    for node in nodes_of(editor.model, "Dropout", "Add", "Sub", "Mul", "Div"):
        affine, result = affine_of(node), node.outputs[0]
        if affine is None:
            idle = rule_of(node).commutes and not any(v.uses() or v.is_graph_output() for v in node.outputs[1:])
        else:
            idle = bool((affine.factor == 1).all()) and not affine.offset.any()
        if idle and not result.is_graph_output():
            editor.respell().replace(result, operand(node, 0 if affine is None else affine.source))


def collapse_scale_ops(editor: Editor) -> None:
    """A positive factor after a Dequantize or before a Quantize is only another scale."""
    for node in nodes_of(editor.model, "Mul", "Div"):
        affine = affine_of(node)
        if affine is None or affine.axis is not None or affine.factor <= 0:
            continue
        if decomposed_activation(node) is not None:  # without its last factor, the runtime would not know it
            continue
        source, result = operand(node, affine.source), node.outputs[0]
        before, quantize = coded(source), quantizer_of(result)
        if before is not None and (grid := before.grid.times(affine.factor)).stable:
            # A scale that differs from the next in its last bit is the same scale.
            if quantize is not None and _nearly_equal(grid, node_grid(quantize).full):
                grid = node_grid(quantize).full
            if grid.scale.dtype == np.float32 and (edit := editor.exact_if(affine.exact, "collapse-scale", node)):
                edit.rebuild(node, edit.lifted(DEQUANTIZE, before.codes, grid, before=node))
        elif quantize is not None and (grid := node_grid(quantize).times(1 / affine.factor)).stable:
            # Its own pair would let ONNX Runtime take the op before it for a quantized one.
            safe = grid.scale.dtype == np.float32 and (sole_reader(source) is None or not _is_layer(source))
            if safe and (edit := editor.exact_if(affine.exact, "collapse-scale", node)):
                edit.set_grid(quantize, grid)
                edit.set_input(quantize, 0, source)


def _is_layer(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and op_of(node) in LAYER_OPS


def _nearly_equal(a: Grid, b: Grid) -> bool:
    return a.per_tensor and b.per_tensor and a.but(scale=b.scale) == b and abs(a.step - b.step) <= 3e-7 * b.step


def reads_coded_constants(node: ir.Node) -> bool:
    """Whether it is an Add, Mul, Concat or Where that fuses into an integer op, constants and all."""
    quantize = quantizer_of(node.outputs[0]) if op_of(node) in _TAKE_CONSTANTS else None
    if quantize is None or not has_kernels(grid := node_grid(quantize)):
        return False
    sources = {value: coded(value) for value in node.inputs if is_float(value)}
    return all(
        s and has_kernels(s.grid) and (is_constant(v) or s.grid.storage == grid.storage) for v, s in sources.items()
    )


def match_constant_types(editor: Editor) -> None:
    """Give an integer op's constants the type of its activations, since the kernels take one type throughout."""
    for node in filter(reads_coded_constants, nodes_of(editor.model, *_TAKE_CONSTANTS)):
        storage = node_grid(readers(node.outputs[0])[0]).storage
        for index, stored in enumerate(map(stored_of, node.inputs)):
            if stored is not None and stored.grid.storage != storage:
                edit = editor.exact("weight-type", node, f"{stored.grid.storage} to {storage}")
                edit.set_constant(node, index, stored.retyped(storage))


def requantize_by_table(editor: Editor) -> None:
    """ONNX Runtime merges two pairs in a row into one, wrongly. A LeakyRelu of slope 1 is its table lookup."""
    for node in nodes_of(editor.model, QUANTIZE):
        source, grid = coded(node.inputs[0]), node_grid(node)
        if source is None or source.grid.storage != grid.storage:
            continue
        edit = editor.exact("keep-requantization", node)
        if has_kernels(source.grid) and has_kernels(grid):
            write_kernel(edit, node, node, "QLinearLeakyRelu", [source], alpha=1.0)
        else:
            fence(edit, node)
