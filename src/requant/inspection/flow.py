"""The nodes that compute on activations, how they connect, and in which arithmetic each runs."""

from collections.abc import Container, Iterator, Mapping

import onnx_ir as ir

from requant.backends.kernel_graph import KernelGraph
from requant.graph.lifted import PAIR, QUANTIZE, grid_after, grid_of
from requant.graph.nodes import SIZE_OPS, attribute, is_float, name_of, needs, nodes_of, op_of, readers
from requant.ops import clamp_limits, rule_of
from requant.ops.qoperators import CONVERSIONS, is_layer, multiplies_codes
from requant.record import Arithmetic, LayerStatus, NodeStatus


def activation_nodes(model: ir.Model) -> Iterator[tuple[ir.Node, tuple[str, ...]]]:
    """Each node that computes on activations, with the names of the nodes that it reads."""
    live: dict[ir.Value, tuple[str, ...]] = {
        value: () for graph in model.graphs() for value in graph.inputs if not value.is_initializer()
    }
    for node in nodes_of(model):
        sources = [live[value] for value in needs(node) if value in live]
        if not sources or node.op_type in SIZE_OPS:
            continue
        inputs = tuple(dict.fromkeys(name for names in sources for name in names))
        if node.op_type in (*CONVERSIONS, "Identity"):
            live.update(dict.fromkeys(node.outputs, inputs))
        else:
            live.update(dict.fromkeys(node.outputs, (name_of(node),)))
            yield node, inputs


def node_statuses(
    model: ir.Model,
    lifted: ir.Model,
    layers: Mapping[str, LayerStatus],
    floats: Container[str] | None,
    kernels: KernelGraph | None,
    timed: bool,
) -> list[NodeStatus]:
    """`floats` names the other nodes that are in float, where a writer has said so."""
    twins = {name_of(node): node for node in nodes_of(lifted)}
    statuses: dict[str, NodeStatus] = {}
    charged = set()
    for node, inputs in activation_nodes(model):
        name = name_of(node)
        kernel, twin = None if kernels is None else kernels.of(name), twins.get(name)
        before = [statuses[source].arithmetic for source in inputs]
        arithmetic: Arithmetic
        if name in layers:
            arithmetic = "integer" if layers[name].integer else "float"
        elif floats is not None:
            arithmetic = "float" if name in floats else "integer"
        elif kernel is not None:
            arithmetic = kernel.arithmetic
        elif kernels is not None:  # the optimizer found it implied by a neighbour
            arithmetic = before[0] if before else "convert"
        else:
            arithmetic = _predicted(twin or node, before)
        cause = layers[name].cause if name in layers else ""
        if arithmetic == "float" and not cause and twin is not None:
            if kernel is not None and (kernel in charged or is_layer(kernel.op)):
                cause = next((statuses[source].cause for source in inputs if statuses[source].cause), "no-kernel")
            else:
                cause = _missing(twin) if kernels is None or kernel is None else kernels.op_cause(twin, kernel).code
        seconds = kernel.cost if timed and kernel is not None and kernel not in charged else None
        charged.add(kernel)
        statuses[name] = NodeStatus(name, node.op_type, arithmetic, inputs, kernel.op if kernel else "", cause, seconds)
    return list(statuses.values())


def _predicted(node: ir.Node, before: list[Arithmetic]) -> Arithmetic:
    """By the rule of QDQ back ends: an op is integer if it lies between grids, or can be merged into one that does."""
    if multiplies_codes(node.op_type, attribute(node, "accuracy_level", 0)):
        return "integer"
    rule = rule_of(node)
    data = [value for _, value in rule.data_inputs(node) if is_float(value)]
    if not data:
        return "integer"
    after = [reader for value in node.outputs for reader in readers(value)]
    rounded = bool(after) and all(op_of(n) in (PAIR, QUANTIZE) or clamp_limits(n) is not None for n in after)
    if all(grid_of(value) for value in data) and (rounded or rule.commutes):
        return "integer"
    return "integer" if rule.commutes and rounded and set(before) == {"integer"} else "float"


def _missing(node: ir.Node) -> str:
    if any(is_float(value) and grid_of(value) is None for _, value in rule_of(node).data_inputs(node)):
        return "no-input-grid"
    return "no-kernel" if grid_after(node.outputs[0]) else "no-output-grid"
