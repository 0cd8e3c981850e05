"""A chain of elementwise ops on one tensor. Between two grids, it is one lookup table."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant, values_of
from requant.graph.evaluate import Evaluator
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import dims, is_float, op_of, producer_of, rank, readers
from requant.grid import Array
from requant.ops import Trait, has_trait

_LONGEST_CHAIN = 12


@dataclass(frozen=True)
class Table:
    source: ir.Value
    nodes: Sequence[ir.Node]
    """In running order. Their other inputs are single numbers. With none, the table only changes the grid."""

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0] if self.nodes else self.source

    def estimate(self, values: Array, opset: int, *, rounding: bool = True) -> Array:
        """In NumPy, which is quick and may differ from the reference in the last bit. `tabulate` gives the exact
        entries. Without `rounding`, pairs in the chain are skipped."""
        known: dict[ir.Value | None, Array | None] = {self.source: values, None: None}
        for node in self.nodes:
            inputs = [known[value] if value in known else _number(value, values) for value in node.inputs]
            if op_of(node) != PAIR:
                known[node.outputs[0]] = Evaluator(node, opset)(inputs)[0]
            else:
                known[node.outputs[0]] = node_grid(node).round(np.asarray(inputs[0])) if rounding else inputs[0]
        return np.asarray(known[self.output])


def _number(constant: ir.Value | None, like: Array) -> Array:
    array = np.asarray(values_of(constant))
    return array.astype(like.dtype).reshape(()) if array.size == 1 else array


class Tables:
    """Every chain among some nodes, found in one pass."""

    def __init__(self, nodes: Iterable[ir.Node]) -> None:
        self._sources: dict[ir.Value, ir.Value] = {}
        for node in nodes:
            varying = {self._sources.get(value, value) for value in _varying(node)}
            if len(varying) == 1 and _is_elementwise(node, Trait.ELEMENTWISE, *varying):
                self._sources[node.outputs[0]] = varying.pop()
        self._places = {value: place for place, value in enumerate(self._sources)}

    def __contains__(self, value: object) -> bool:
        """Whether the value is a function of one other tensor, element by element."""
        return value in self._sources

    def ending_in(self, end: ir.Value) -> Table:
        values = [end] if end in self else []
        for value in values:
            values += {each for each in _varying(producer_of(value)) if each in self}.difference(values)
        nodes = [producer_of(value) for value in sorted(values, key=self._places.__getitem__)]
        return Table(self._sources.get(end, end), nodes)

    def is_inner(self, value: ir.Value) -> bool:
        """Whether only later steps of a chain read the value, so that it needs no grid."""
        inner = value in self and not value.is_graph_output()
        return inner and all(node.outputs[0] in self for node in value.consumers())


def table_after(source: ir.Value, trait: Trait = Trait.ELEMENTWISE) -> Table:
    """The longest chain of ops with this trait that is all that the rest of the graph sees of `source`."""
    nodes: list[ir.Node] = []
    values, closed = [source], 0
    while len(nodes) < _LONGEST_CHAIN:
        ready = (n for v in values for n in readers(v) if n not in nodes and _continues(n, trait, values, source))
        if (node := next(ready, None)) is None:
            break
        nodes.append(node)
        if not any(value.is_graph_output() or not set(readers(value)).issubset(nodes) for value in values):
            closed = len(nodes)
        values.append(node.outputs[0])
    return Table(source, nodes[:closed])


def _continues(node: ir.Node, trait: Trait, known: Container[ir.Value], source: ir.Value) -> bool:
    return all(value in known for value in _varying(node)) and _is_elementwise(node, trait, source)


def _varying(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and not is_constant(value)]


def _is_elementwise(node: ir.Node, trait: Trait, source: ir.Value) -> bool:
    """Whether it has the trait, and its constants are single numbers that add no axis to `source`."""
    if not has_trait(node, trait) or not is_float(node.outputs[0]):
        return False
    shapes = (dims(value) for value in node.inputs if value is not None and is_constant(value))
    return all(sizes is not None and set(sizes) <= {1} and len(sizes) <= (rank(source) or 0) for sizes in shapes)
