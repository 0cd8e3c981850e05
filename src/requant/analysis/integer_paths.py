"""The tensors that need a grid for a model to stay on integers from layer to layer."""

from collections.abc import Sequence

import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.interface import fed_inputs
from requant.graph.lifted import PAIR, QUANTIZE
from requant.graph.nodes import op_of
from requant.kernels.layer import Layer
from requant.kernels.table import Tables
from requant.ops import Trait, has_trait, rule_of
from requant.ops.geometry import reduced_axes


def on_integer_paths(model: ir.Model, layers: Sequence[Layer], *, ports: bool = False) -> set[ir.Value]:
    """The inputs of `layers`, and what lies between them, the model's inputs and its outputs on paths whose every
    op has an integer form. A grid elsewhere, as inside a normalization, would cost accuracy and gain nothing.
    With `ports`, all inputs and outputs are wanted too."""
    nodes = list(model.graph)
    tables = Tables(nodes)
    glue = [node for node in nodes if node.outputs and (node.outputs[0] in tables or _has_integer_form(node))]
    inputs = {value for layer in layers for value in (layer.input, layer.weight)}
    after = {layer.output for layer in layers} | {node.outputs[0] for node in nodes if op_of(node) == PAIR}
    for node in glue:
        if all(value in after or is_constant(value) for _, value in rule_of(node).data_inputs(node)):
            after.update(node.outputs)
    before = {*inputs, *model.graph.outputs, *(n.inputs[0] for n in nodes if op_of(n) in (PAIR, QUANTIZE))}
    for node in reversed(glue):
        if node.outputs[0] in after and not before.isdisjoint(node.outputs):
            before.update(node.inputs)
    wanted = {value for value in after & before if not tables.is_inner(value)}
    wanted |= inputs | {layer.output for layer in layers if layer.op.startswith("Conv")}
    return wanted | {*fed_inputs(model), *model.graph.outputs} if ports else wanted


def _has_integer_form(node: ir.Node) -> bool:
    op = op_of(node)
    if op == "ReduceMean":  # over one axis, it begins a normalization
        return len(reduced_axes(node) or ()) > 1
    return (
        has_trait(node, Trait.FIXED_POINT)
        or rule_of(node).commutes
        or (op == "Softmax" and node.outputs[0].is_graph_output())
    )
