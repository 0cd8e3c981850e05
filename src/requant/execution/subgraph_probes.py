"""Bring tensors of If, Loop and Scan bodies up to the main graph of a copy, where they can be watched."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from requant.graph.edit import Edit
from requant.graph.names import values_by_name
from requant.graph.nodes import bodies, name_of, nodes_of, op_of


def with_probes(model: ir.Model, values: Iterable[ir.Value]) -> tuple[ir.Model, dict[ir.Value, str]]:
    """A copy of the model, and the name that stands for each value in its main graph. For a value of a body, that is a
    vector of all that it held during the run. Values that cannot be brought up are left out."""
    copy = model.clone()
    edit, known = Edit(copy), values_by_name(copy)
    result = {}
    for value in values:
        if (current := raised(edit, known[name_of(value)], known)) is not None:
            result[value] = name_of(current)
    return copy, result


def raised(edit: Edit, value: ir.Value, known: dict[str, ir.Value] | None = None) -> ir.Value | None:
    """The same for one value, in place. Outputs of a Loop move as it grows, and `known` is told their new places."""
    path, graph = [], value.graph
    owners = {} if graph is edit.model.graph else {body: n for n in nodes_of(edit.model) for body in bodies(n)}
    while graph in owners:
        path.append(owners[graph])
        graph = path[-1].graph
    # What a Scan stacks must keep its length, and a body within it gives no such promise.
    if not all(op_of(node) in ("If", "Loop") or (op_of(node), at) == ("Scan", 0) for at, node in enumerate(path)):
        return None
    for node in path:
        value = _raised(edit, node, value)
        if known is not None:
            known.update((name_of(output), output) for output in node.outputs)
    return value


def _raised(edit: Edit, node: ir.Node, value: ir.Value) -> ir.Value:
    body, dtype, hint = value.graph, value.dtype, f"{name_of(value)}_watched"
    assert body is not None and dtype is not None

    def vector() -> ir.Value:
        return ir.val(edit.names.value(hint), dtype, ir.Shape([None]))

    def appended(graph: ir.Graph, op: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        graph.append(ir.node(op, inputs, attributes, outputs=[output := vector()], name=edit.names.node(hint)))
        return output

    empty, flat_shape = edit.constant(np.zeros(0, dtype.numpy()), hint), edit.constant(np.array([-1]), hint)
    flat, result, position = appended(body, "Reshape", value, flat_shape), vector(), len(node.outputs)
    if op_of(node) == "If":
        for branch in bodies(node):
            branch.outputs.append(flat if branch is body else appended(branch, "Identity", empty))
    elif op_of(node) == "Loop":  # as one more state, since it may change its size from trip to trip
        position = len(node.inputs) - 2
        edit.set_input(node, len(node.inputs), empty)
        body.inputs.append(so_far := vector())
        body.outputs.insert(1 + position, appended(body, "Concat", so_far, flat, axis=0))
    else:
        body.outputs.append(flat)
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attributes:
                edit.set_attributes(node, **{name: [*node.attributes[name].value, 0]})
        result.shape = None
    _insert_output(node, position, result)
    return node.outputs[position]


def _insert_output(node: ir.Node, position: int, like: ir.Value) -> None:
    """A node can only grow at its end, so the later outputs each move up one place."""
    node.resize_outputs(len(node.outputs) + 1)
    for at in range(len(node.outputs) - 1, position - 1, -1):
        old, new = node.outputs[at - 1] if at > position else like, node.outputs[at]
        name, old.name = old.name, None
        new.name, new.type, new.shape = name, old.type, old.shape
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
