"""The tensors that need a grid for a model to stay on integers from layer to layer."""

from collections.abc import Sequence

import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.interface import fed_inputs
from requant.graph.lifted import PAIR, QUANTIZE
from requant.graph.nodes import dims, is_float, op_of, rank
from requant.kernels.layer import Layer
from requant.ops import Trait, has_trait, rule_of
from requant.ops.geometry import reduced_axes


def pointwise_sources(nodes: Sequence[ir.Node]) -> dict[ir.Value, ir.Value]:
    """For each value that is a function of one tensor, element by element, that tensor."""
    sources: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        if not has_trait(node, Trait.ELEMENTWISE) or not is_float(node.outputs[0]):
            continue
        inputs = [value for value in node.inputs if value is not None]
        varying = {sources.get(value, value) for value in inputs if not is_constant(value)}
        if len(varying) == 1 and all(_is_scalar(value, *varying) for value in inputs if is_constant(value)):
            sources[node.outputs[0]] = varying.pop()
    return sources


def _is_scalar(constant: ir.Value, source: ir.Value) -> bool:
    sizes = dims(constant)
    return sizes is not None and set(sizes) <= {1} and len(sizes) <= (rank(source) or 0)


def on_integer_paths(model: ir.Model, layers: Sequence[Layer], *, ports: bool = False) -> set[ir.Value]:
    """The inputs of `layers`, and what lies between them, the model's inputs and its outputs on paths whose every
    op has an integer form. A grid elsewhere, as inside a normalization, would cost accuracy and gain nothing.
    With `ports`, all inputs and outputs are wanted too."""
    nodes = list(model.graph)
    sources = pointwise_sources(nodes)
    glue = [node for node in nodes if node.outputs and (node.outputs[0] in sources or _has_integer_form(node))]
    inputs = {value for layer in layers for value in (layer.input, layer.weight)}
    after = {layer.output for layer in layers} | {node.outputs[0] for node in nodes if op_of(node) == PAIR}
    for node in glue:
        if all(value in after or is_constant(value) for _, value in rule_of(node).data_inputs(node)):
            after.update(node.outputs)
    before = {*inputs, *model.graph.outputs, *(n.inputs[0] for n in nodes if op_of(n) in (PAIR, QUANTIZE))}
    for node in reversed(glue):
        if node.outputs[0] in after and not before.isdisjoint(node.outputs):
            before.update(node.inputs)
    wanted = {value for value in after & before if not _is_inside_table(value, sources)}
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


def _is_inside_table(value: ir.Value, sources: dict[ir.Value, ir.Value]) -> bool:
    """A chain of pointwise ops is one table, and needs grids at its ends alone."""
    inner = value in sources and not value.is_graph_output()
    return inner and all(node.outputs[0] in sources for node in value.consumers())
