"""Bring the original to the dialect of the result, so that their layers can be compared."""

import onnx_ir as ir

from requant.analysis.dynamic import unrounded
from requant.frontend.dialects import standardize
from requant.graph.edit import Edit, copy_of
from requant.graph.names import values_by_name
from requant.graph.nodes import nodes_of, operand
from requant.options import Options
from requant.record import Report


def spelled_like(original: ir.Model, result: ir.Model) -> ir.Model:
    """The ops that the result has too stay as they are."""
    ops, nodes = {node.op_type for node in nodes_of(result)}, {node.name: node.op_type for node in nodes_of(result)}

    def keeps(node: ir.Node) -> bool:
        return nodes[node.name] == node.op_type if node.name in nodes else node.op_type in ops

    return standardize(original, keeps, Options(), Report())


def as_static_as(original: ir.Model, result: ir.Model) -> ir.Model:
    """Without the roundings on measured scales that the result no longer has."""
    measured = [node for node in nodes_of(original, "DequantizeLinear") if unrounded(node.outputs[0])]
    if not measured:
        return original
    names, edit = values_by_name(result), Edit(copy := copy_of(original))
    inputs = {operand(node).name for node in nodes_of(result) if node.op_type.startswith("DynamicQuantize")}
    for node in nodes_of(copy, "DequantizeLinear"):
        source = unrounded(node.outputs[0])
        if source is not None and operand(node, 1).name not in names and source.name not in inputs:
            edit.replace(node.outputs[0], source)
    return copy
