"""Lookup tables: for whatever is a function of one code, as activations and requantizations are, and for Softmax."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import Coded, coded, has_kernels, quantizer_of, write_kernel
from requant.backends.onnxruntime.integer.fixed_point import put_codes
from requant.execution.tabulate import tabulate
from requant.graph.edit import Edit
from requant.graph.editor import Editor
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, node_grid
from requant.graph.nodes import attribute, name_of, nodes_of, op_of, operand
from requant.grid import Array, Grid
from requant.kernels.table import Tables

_ONE = 2.0**30
_FINEST_STEP = 2.0**-20
"""With a finer grid, the numerators would not be exact in a double."""


def write_tables(editor: Editor) -> None:
    # x * Sigmoid(x) is a function of one tensor only if both read the same Dequantize.
    editor.respell().merge_twins(nodes_of(editor.model, DEQUANTIZE))
    tables = Tables(nodes_of(editor.model))
    for quantize in nodes_of(editor.model, QUANTIZE):
        table, grid = tables.ending_in(operand(quantize)), node_grid(quantize)
        source, chain = coded(table.source), table.nodes
        if source is None or not _has_table(source.grid) or not _has_table(grid):
            continue
        values = tabulate(editor.model, table, source.grid.dequantize(_codes(source.grid)))
        if values is None:
            continue
        named = chain[-1] if chain else quantize
        # A runtime's Exp or Tanh may differ in the last bit from one position in a tensor to another.
        edit = editor.exact_if(not chain, "lookup-table", named, " ".join(node.op_type for node in chain))
        if edit is None or (not editor.options.standard_ops and _write_contrib(edit, chain, source, quantize)):
            continue
        at = edit.at(quantize, hint=name_of(named))
        put_codes(edit, named, quantize, at.Gather(grid.quantize(values), at.Cast(source.codes, to=ir.DataType.INT32)))


def _has_table(grid: Grid) -> bool:
    return grid.per_tensor and grid.stable and grid.storage.bits in (8, 16)


def _codes(grid: Grid) -> Array:
    """Every code, at the index that it is: Gather counts negative ones from the end."""
    return np.arange(1 << grid.storage.bits).astype(grid.storage.dtype)


def _write_contrib(edit: Edit, chain: Sequence[ir.Node], source: Coded, quantize: ir.Node) -> bool:
    """Use ONNX Runtime's own table kernels, which are faster than a Gather. A LeakyRelu of slope 1 requantizes."""
    grid, ops = node_grid(quantize), [op_of(node) for node in chain]
    if ops not in ([], ["LeakyRelu"], ["Sigmoid"]) or source.grid.storage != grid.storage:
        return False
    if not has_kernels(grid) or not has_kernels(source.grid):
        return False
    if ops == ["Sigmoid"]:
        write_kernel(edit, chain[0], quantize, "QLinearSigmoid", [source])
    else:
        node, slope = (chain[0], attribute(chain[0], "alpha", 0.01)) if chain else (quantize, 1.0)
        write_kernel(edit, node, quantize, "QLinearLeakyRelu", [source], alpha=slope)
    return True


def write_softmaxes(editor: Editor) -> None:
    """exp(x - max) depends only on how many codes x lies under the largest. ONNX Runtime's own quantized Softmax
    is off by several steps."""
    for node in nodes_of(editor.model, "Softmax"):
        source, quantize = coded(node.inputs[0]), quantizer_of(node.outputs[0])
        if source is None or quantize is None or not has_kernels(source.grid):
            continue
        grid = node_grid(quantize)
        if not has_kernels(grid) or grid.step < _FINEST_STEP or not (edit := editor.bounded("integer-softmax", node)):
            continue
        at, axis, wide = edit.at(quantize, hint=name_of(node)), [attribute(node, "axis", -1)], ir.DataType.INT64
        under = at.Sub(at.Cast(at.reduce("ReduceMax", source.codes, axis), to=wide), at.Cast(source.codes, to=wide))
        powers = np.exp(-np.arange(256) * source.grid.step) * _ONE
        total = at.ReduceSum(at.Gather(np.rint(powers).astype(np.int64), under), axis)
        shares = at.Gather(np.rint(powers / grid.step).astype(np.int64), under)
        codes = at.Div(at.Add(shares, at.Div(total, 2)), total)
        codes = at.Add(codes, int(grid.zero_point)) if grid.zero_point else codes
        put_codes(edit, node, quantize, at.Clip(codes, grid.qmin, grid.qmax))
