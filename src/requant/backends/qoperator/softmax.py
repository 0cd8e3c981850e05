"""Softmax on codes, by table. ONNX Runtime's own quantized Softmax is off by several steps."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant.backends.qoperator.codes import coded, has_kernels, quantizer_of
from requant.backends.qoperator.fixed_point import IntegerOps
from requant.graph.editor import Editor
from requant.graph.nodes import attribute, node_grid, nodes_of
from requant.graph.opset import opset_of

_ONE = 2.0**30
_FINEST_STEP = 2.0**-20
"""With a finer grid, the numerators would not be exact in a double."""


def write_softmaxes(editor: Editor) -> None:
    """exp(x - max) depends only on how many codes x lies under the largest."""
    for node in nodes_of(editor.model, "Softmax"):
        source, quantize = coded(node.inputs[0]), quantizer_of(node.outputs[0])
        if source is None or quantize is None or not has_kernels(source.grid):
            continue
        grid = node_grid(quantize)
        if not has_kernels(grid) or grid.step < _FINEST_STEP or not (edit := editor.bounded("integer-softmax", node)):
            continue
        ops, axis = IntegerOps(edit, node, quantize, ir.DataType.INT64), [attribute(node, "axis", -1)]
        if opset_of(editor.model) < 18:
            largest = ops("ReduceMax", source.codes, axes=axis)
        else:
            largest = ops("ReduceMax", source.codes, axis)
        under = ops("Sub", ops.widened(largest), ops.widened(source.codes))
        powers = np.exp(-np.arange(256) * source.grid.step) * _ONE
        total = ops("ReduceSum", ops("Gather", np.rint(powers), under), axis)
        shares = ops("Gather", np.rint(powers / grid.step), under)
        codes = ops("Div", ops("Add", shares, ops("Div", total, 2)), total)
        codes = ops("Add", codes, int(grid.zero_point)) if grid.zero_point else codes
        ops.finish(ops("Clip", codes, grid.qmin, grid.qmax))
