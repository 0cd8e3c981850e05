"""Short questions about nodes and values."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

LIFTED = "requant"
CONTRIB = "com.microsoft"
NATIVE_KERNELS = "requant.kernels_"
"""How the domain of a library of requant's custom ops starts."""
SIZE_OPS = ("Shape", "Size")
"""They read no element of their input."""
_OWN = frozenset({"", LIFTED})
_WITH_BODIES = frozenset({"If", "Loop", "Scan", "SequenceMap", "FlexAttention"})
FLOATS = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16})


def op_of(node: ir.Node | None) -> str:
    """The op type of a standard or lifted node; other domains get their prefix, so that they match nothing."""
    if node is None:
        return ""
    return node.op_type if node.domain in _OWN else f"{node.domain}.{node.op_type}"


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def nodes_of(model: ir.Model, *ops: str, reverse: bool = False) -> Iterator[ir.Node]:
    """The nodes of all graphs in running order. Nodes removed on the way are skipped; new ones are not visited."""
    nodes = _walk(model.graph, {op.rpartition(".")[2] for op in ops})
    if wanted := frozenset(ops):
        nodes = [node for node in nodes if op_of(node) in wanted]
    return (node for node in (reversed(nodes) if reverse else nodes) if node.graph is not None)


def _walk(graph: ir.Graph, types: set[str]) -> list[ir.Node]:
    """With no `types`, every node."""
    nodes = []
    for node in graph:
        if (op := node.op_type) in _WITH_BODIES or node.domain not in _OWN:  # spares most nodes a call
            for body in bodies(node):
                nodes += _walk(body, types)
        if op in types or not types:
            nodes.append(node)
    return nodes


def bodies(node: ir.Node) -> list[ir.Graph]:
    if node.domain in _OWN and node.op_type not in _WITH_BODIES:
        return []
    return [attr.value for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]


def is_in_body(node: ir.Node) -> bool:
    """Only a model's main graph imports opsets."""
    return node.graph is not None and not node.graph.opset_imports


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def produced_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if op_of(node) in ops else None


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that depend on a value's contents, as Shape and Size do not."""
    return [node for node in value.consumers() if op_of(node) not in SIZE_OPS]


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def sole_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """The only node that sees the value, if there is one and it is among `ops` (any op, if none are given)."""
    nodes = readers(value)
    if len(nodes) != 1 or value.is_graph_output() or nodes[0].graph is not value.graph:
        return None
    return nodes[0] if not ops or op_of(nodes[0]) in ops else None


def is_float(value: ir.Value | None, types: Container[ir.DataType | None] = FLOATS) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in types


def dims(value: ir.Value) -> list[int | None] | None:
    """A value's dimensions, with None for those that are not fixed; None if even the rank is unknown."""
    if value.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


def static_shape(value: ir.Value) -> tuple[int, ...] | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def count_along(value: ir.Value, axes: slice | Sequence[int]) -> float:
    """How many elements lie along some axes of a value; infinite if that is not known."""
    sizes = dims(value)
    if sizes is None:
        return math.inf
    chosen = sizes[axes] if isinstance(axes, slice) else [sizes[axis] for axis in axes]
    return math.prod(math.inf if size is None else size for size in chosen)


def sizes_of(value: ir.Value) -> list[int | None]:
    sizes = dims(value)
    assert sizes is not None
    return sizes


def producer_of(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def needs(node: ir.Node) -> list[ir.Value]:
    """What a node reads from its graph, itself or through its bodies."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        values += [value for inner in body for value in needs(inner) if value.graph is not body]
    return values


def connected(nodes: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> Iterator[list[ir.Node]]:
    """These nodes in groups that are linked among themselves, in the order of each group's first."""
    left = dict.fromkeys(nodes)
    for start in list(left):
        group = [start] if left.pop(start, True) is None else []
        for node in group:
            group += [other for other in neighbours(node) if left.pop(other, True) is None]
        if group:
            yield group


def fixed_values(model: ir.Model) -> set[ir.Value]:
    """Constants, and what is computed from them alone."""
    fixed = set(model.graph.initializers.values())
    for node in model.graph:
        if not bodies(node) and all(value is None or value in fixed for value in node.inputs):
            fixed.update(node.outputs)
    return fixed


def fits(value: ir.Value, shape: Sequence[int]) -> bool:
    """Whether a value has a known rank, and may have this shape."""
    sizes = dims(value)
    return (
        sizes is not None
        and len(sizes) == len(shape)
        and all(a in (None, b) for a, b in zip(sizes, shape, strict=True))
    )
