"""How values pass between an If, Loop or Scan and its bodies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from requant.graph.nodes import attribute, bodies, is_float, op_of, rank
from requant.ops.rule import Link

CONTROL_OPS = ("If", "Loop", "Scan")


class Port(NamedTuple):
    """An input of the node, or an output of one of its bodies."""

    owner: ir.Node | ir.Graph
    position: int

    @property
    def value(self) -> ir.Value:
        value = (self.owner.inputs if isinstance(self.owner, ir.Node) else self.owner.outputs)[self.position]
        assert value is not None
        return value


@dataclass(frozen=True)
class BodyEdge:
    """Every element of each of `results` is an element that was handed to one of `ports`."""

    ports: tuple[Port, ...]
    results: tuple[ir.Value, ...]
    stacked_on: int | None = None
    """The axis that the result has and the port lacks."""
    sliced_on: int | None = None
    """The axis that the port has and the result lacks."""

    def links(self, port: Port) -> list[Link]:
        count = rank(port.value) or 0
        before, after = list(range(count)), list(range(count))
        if self.stacked_on is not None:
            after = [axis for axis in range(count + 1) if axis != self.stacked_on % (count + 1)]
        elif self.sliced_on is not None:
            before = [axis for axis in before if axis != self.sliced_on % count]
        return [Link(*axes) for axes in zip(before, after, strict=False)]


def body_edges(node: ir.Node) -> list[BodyEdge]:
    """The edges of floats. A loop's state has two ports, its first value and its next, and two results."""
    op = op_of(node)
    edges = _branches(node) if op == "If" else _iterations(node) if op in CONTROL_OPS else ()
    return [edge for edge in edges if all(is_float(port.value) for port in edge.ports)]


def _branches(node: ir.Node) -> Iterator[BodyEdge]:
    for position, output in enumerate(node.outputs):
        yield BodyEdge(tuple(Port(body, position) for body in bodies(node)), (output,))


def _iterations(node: ir.Node) -> Iterator[BodyEdge]:
    (body,) = bodies(node)
    # A Loop's trip count and condition come first.
    first_in, first_out = (2, 1) if op_of(node) == "Loop" else (0, 0)
    scanned = attribute(node, "num_scan_inputs", 0)
    states = len(node.inputs) - first_in - scanned
    for at in range(states):
        ports = Port(node, first_in + at), Port(body, first_out + at)
        yield BodyEdge(ports, (body.inputs[first_in + at], *node.outputs[at : at + 1]))
    for at, axis in enumerate(attribute(node, "scan_input_axes", [0] * scanned), states):
        yield BodyEdge((Port(node, at),), (body.inputs[at],), sliced_on=axis)
    for at, axis in enumerate(attribute(node, "scan_output_axes", [0] * (len(node.outputs) - states)), states):
        yield BodyEdge((Port(body, first_out + at),), (node.outputs[at],), stacked_on=axis)
