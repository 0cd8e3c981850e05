"""Whatever is a function of one code becomes a lookup table: activations, chains of them, and requantizations."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from requant.analysis.integer_paths import pointwise_sources
from requant.backends.qoperator.codes import Coded, coded, has_kernels, write_kernel
from requant.backends.qoperator.fixed_point import IntegerOps
from requant.errors import RunError
from requant.graph.constants import values_of
from requant.graph.editor import Edit, Editor, producer_of
from requant.graph.lower import parameters
from requant.graph.nodes import CONTRIB, DEQUANTIZE, QUANTIZE, attribute, name_of, node_grid, nodes_of, op_of, operand
from requant.grid import Array, Grid
from requant.runtimes.session import REFERENCE, loader_for


def write_tables(editor: Editor) -> None:
    _share_dequantizers(editor.respell())
    sources = pointwise_sources(list(nodes_of(editor.model)))
    places = {value: place for place, value in enumerate(sources)}
    for quantize in nodes_of(editor.model, QUANTIZE):
        result, grid = operand(quantize), node_grid(quantize)
        start = sources.get(result, result)
        source = coded(start)
        if source is None or not _has_table(source.grid) or not _has_table(grid):
            continue
        chain = _chain(result, places)
        try:
            table = grid.quantize(_evaluate(editor.model, chain, start, source.grid.dequantize(_codes(source.grid))))
        except RunError:
            continue
        named = chain[-1] if chain else quantize
        # A runtime's Exp or Tanh may differ in the last bit from one position in a tensor to another.
        edit = editor.exact_if(not chain, "lookup-table", named, " ".join(node.op_type for node in chain))
        if edit is None or (not editor.options.standard_ops and _write_contrib(edit, chain, source, quantize)):
            continue
        ops = IntegerOps(edit, named, quantize, ir.DataType.INT32)
        entries = edit.constant(table, f"{name_of(result)}_table")
        ops.replace_with(ops("Gather", entries, ops.widened(source.codes)))


def _has_table(grid: Grid) -> bool:
    return grid.per_tensor and grid.stable and grid.storage.bits in (8, 16)


def _codes(grid: Grid) -> Array:
    """Every code, at the index that it is: Gather counts negative ones from the end."""
    return np.arange(1 << grid.storage.bits).astype(grid.storage.dtype)


def _share_dequantizers(edit: Edit) -> None:
    """x * Sigmoid(x) is a function of one tensor only if both read the same Dequantize."""
    first: dict[tuple[object, ...], ir.Value] = {}
    for node in nodes_of(edit.model, DEQUANTIZE):
        result = node.outputs[0]
        if (shared := first.setdefault((operand(node), node_grid(node), node.graph), result)) is not result:
            edit.replace(result, shared)


def _chain(end: ir.Value, places: Mapping[ir.Value, int]) -> list[ir.Node]:
    """The pointwise nodes that lead to `end`, in running order. `places` gives that order for their outputs."""
    values = [end] if end in places else []
    for value in values:
        values += {v for v in producer_of(value).inputs if v is not None and v in places}.difference(values)
    return [producer_of(value) for value in sorted(values, key=places.__getitem__)]


def _evaluate(model: ir.Model, chain: list[ir.Node], start: ir.Value, values: Array) -> Array:
    """What the reference itself makes of `values`."""
    if not chain:
        return values
    copies = {start: ir.Value(name="x", type=start.type, shape=ir.Shape(values.shape))}
    constants, nodes = [], []
    for node in chain:
        for value in node.inputs:
            if value is not None and value not in copies:
                tensor = ir.Tensor(np.asarray(values_of(value)).reshape(()))
                copies[value] = ir.Value(name=f"c{len(copies)}", const_value=tensor)
                constants.append(copies[value])
        copies[node.outputs[0]] = result = ir.Value(name=f"v{len(copies)}", type=start.type)
        inputs = [None if value is None else copies[value] for value in node.inputs]
        nodes.append(ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=[result]))
    imports = {"": model.opset_imports[""], CONTRIB: 1}
    graph = ir.Graph(
        [copies[start]], [result], nodes=nodes, initializers=constants, opset_imports=imports, name="table"
    )
    return loader_for(REFERENCE)(ir.Model(graph, ir_version=model.ir_version))({"x": values})[0]


def _write_contrib(edit: Edit, chain: list[ir.Node], source: Coded, quantize: ir.Node) -> bool:
    """These kernels are tables too, and faster than a Gather. A LeakyRelu of slope 1 requantizes."""
    grid, ops = node_grid(quantize), [op_of(node) for node in chain]
    if ops not in ([], ["LeakyRelu"], ["Sigmoid"]) or source.grid.storage != grid.storage:
        return False
    if not has_kernels(grid) or not has_kernels(source.grid):
        return False
    inputs = [*source.operands(edit), *parameters(edit, grid, name_of(quantize.outputs[0]))]
    if ops == ["Sigmoid"]:
        write_kernel(edit, chain[0], quantize, "QLinearSigmoid", inputs, domain=CONTRIB)
    else:
        node, slope = (chain[0], attribute(chain[0], "alpha", 0.01)) if chain else (quantize, 1.0)
        write_kernel(edit, node, quantize, "QLinearLeakyRelu", inputs, {"alpha": slope}, CONTRIB)
    return True
