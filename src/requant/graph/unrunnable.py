"""Mark the nodes that the reference runtime cannot run. Nothing that follows them can be measured."""

import onnx_ir as ir

from requant.graph.nodes import bodies, needs

_MARK = "unrunnable"


def mark_unrunnable(node: ir.Node) -> None:
    for value in node.outputs:  # a change of opset keeps only what is noted on values
        value.meta[_MARK] = True


def is_unrunnable(node: ir.Node) -> bool:
    """True also of a node that holds such a node in a body."""
    inner = (each for body in bodies(node) for each in body)
    return any(_MARK in value.meta for value in node.outputs) or any(map(is_unrunnable, inner))


def after_unrunnable(model: ir.Model) -> set[ir.Value]:
    """The results of such nodes, and all that is computed from them."""
    found: set[ir.Value] = set()
    for node in model.graph:
        if is_unrunnable(node) or (found and not found.isdisjoint(needs(node))):
            inner = (each for body in bodies(node) for each in body.all_nodes())
            found.update(value for each in (node, *inner) for value in each.outputs)
    return found
