"""Cut a model into stretches that run one after the other, so that memory is bounded by a stretch."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from requant.execution.session import Loader, run_all
from requant.graph.nodes import bodies, dims, fits, name_of, needs
from requant.grid import Array
from requant.ops import Trait, has_trait

_BUDGET = 96 << 20
"""Bytes of weights and tensors in one segment."""
_MOST_NODES = 600
_NUMPY_TYPES = frozenset(
    ir.DataType[name]
    for name in "FLOAT FLOAT16 DOUBLE BOOL STRING INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()
)


def can_cross(value: ir.Value) -> bool:
    """Whether a value can leave one session and enter another as an array."""
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype in _NUMPY_TYPES)


@dataclass
class Segment:
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    """What must be fed: graph inputs, results of earlier segments, and cuts."""
    outputs: list[ir.Value]

    def run(self, parent: ir.Model, load: Loader, count: int, inputs: Sequence[list[Array]]) -> list[list[Array]]:
        """From each input's arrays for `count` samples, to each output's."""
        model = self._model(parent, inputs)
        names = [name_of(value) for value in model.graph.inputs]
        return run_all(
            load(model),
            [{name: column[turn] for name, column in zip(names, inputs, strict=True)} for turn in range(count)],
        )

    def _model(self, parent: ir.Model, columns: Sequence[list[Array]]) -> ir.Model:
        """A model of its own. A cut that is both made and read here is an output, and also an input."""
        made = {value for node in self.nodes for value in node.outputs}
        fed = {}
        for value, arrays in zip(self.inputs, columns, strict=True):
            kind, ranks = ir.TensorType(ir.DataType.from_numpy(arrays[0].dtype)), {array.ndim for array in arrays}
            if all(fits(value, array.shape) for array in arrays):
                shape = value.shape
            else:
                shape = ir.Shape([None] * ranks.pop()) if len(ranks) == 1 else None
            fed[value] = ir.Value(name=f"{value.name}:fed" if value in made else value.name, type=kind, shape=shape)
        copies: dict[ir.Value, ir.Value] = {}

        def copy(value: ir.Value) -> ir.Value:
            if value not in copies:
                const_value = value.const_value if value.is_initializer() else None
                copies[value] = ir.Value(name=value.name, type=value.type, const_value=const_value)
            return copies[value]

        nodes = []
        for node in self.nodes:
            outer = {value: fed[value] if value in fed else copy(value) for value in needs(node)}
            inputs = [None if value is None else outer[value] for value in node.inputs]
            outputs = [copy(value) for value in node.outputs]
            attributes = [_own_attribute(attr, outer) for attr in node.attributes.values()]
            nodes.append(
                ir.Node(node.domain, node.op_type, inputs, attributes, overload=node.overload, outputs=outputs)
            )
            nodes[-1].meta.update(node.meta)
        weights = [new for old, new in copies.items() if old.is_initializer()]
        outputs = [copies[value] for value in self.outputs]
        graph = ir.Graph(
            list(fed.values()),
            outputs,
            nodes=nodes,
            initializers=weights,
            opset_imports=parent.opset_imports,
            name="part",
        )
        return ir.Model(graph, ir_version=max(parent.ir_version, 4), functions=list(parent.functions.values()))


def _own_attribute(attr: ir.Attr, outer: Mapping[ir.Value, ir.Value]) -> ir.Attr:
    """A body is copied, and reads the segment's values in place of the `outer` ones."""
    if attr.type != ir.AttributeType.GRAPH:
        return attr
    body = attr.as_graph().clone(allow_outer_scope_values=True)
    for node in body.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is not None and value in outer:
                node.replace_input_with(index, outer[value])
    return ir.AttrGraph(attr.name, body)


def plan(model: ir.Model, wanted: Iterable[ir.Value], cuts: Collection[ir.Value] = ()) -> list[Segment]:
    """Segments that compute `wanted`. Readers of a cut are fed from outside, whatever its producer computes."""
    wanted = [value for value in dict.fromkeys(wanted) if value.producer() is not None]
    kept = set(wanted)
    order = _depth_first([*model.graph.outputs, *wanted])
    constants: set[ir.Node] = set()
    repeated: set[ir.Node] = set()
    for node in order:
        steady = not bodies(node) and not has_trait(node, Trait.RANDOM)
        if steady and all(value.is_initializer() or value.producer() in constants for value in needs(node)):
            constants.add(node)
        # Kept beside their readers, these let the runtime fuse and fold as it would in the whole model.
        if node in constants or node.op_type == "DequantizeLinear" or not all(map(can_cross, node.outputs)):
            repeated.add(node)
    own = [node for node in order if node not in repeated or not kept.isdisjoint(node.outputs)]
    segments, home = [], {}
    for stretch in _stretches(own, repeated, cuts):
        nodes = _depth_first([value for node in stretch for value in node.outputs], {*stretch, *repeated}, cuts)
        inside = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in needs(node))
        inputs = [v for v in read if not v.is_initializer() and (v in cuts or v.producer() not in inside)]
        segments.append(Segment(nodes, inputs, []))
        home.update({value: segments[-1] for node in stretch for value in node.outputs})
    for value in dict.fromkeys([*wanted, *(value for segment in segments for value in segment.inputs)]):
        if value in home:
            home[value].outputs.append(value)
    return [segment for segment in segments if segment.outputs]


def region(end: ir.Value, cuts: Collection[ir.Value]) -> Segment:
    """The nodes that lead from the cuts to one value."""
    nodes = _depth_first([end], cuts=cuts)
    read = dict.fromkeys(value for node in nodes for value in needs(node))
    return Segment(nodes, [v for v in read if not v.is_initializer() and (v in cuts or v.is_graph_input())], [end])


def _depth_first(
    ends: Iterable[ir.Value], within: Collection[ir.Node] | None = None, cuts: Collection[ir.Value] = ()
) -> list[ir.Node]:
    """A running order in which each node comes right after the last input that it waits for."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()
    stack: list[tuple[ir.Node | None, Iterator[ir.Value]]] = [(None, iter(ends))]
    while stack:
        owner, pending = stack[-1]
        value = next(pending, None)
        if value is None:
            stack.pop()
            order += [] if owner is None else [owner]
            continue
        node = value.producer()
        if node is None or node in seen or (within is not None and node not in within):
            continue
        if owner is None or value not in cuts:
            seen.add(node)
            stack.append((node, iter(needs(node))))
    return order


def _stretches(nodes: list[ir.Node], repeated: set[ir.Node], cuts: Collection[ir.Value]) -> Iterator[list[ir.Node]]:
    stretch: list[ir.Node] = []
    load = 0.0
    for node in nodes:
        stretch.append(node)
        constants = [value for value in needs(node) if value.is_initializer() or value.producer() in repeated]
        load += sum(map(_size, [*node.outputs, *constants])) / _BUDGET + 1 / _MOST_NODES
        # Ending anywhere but at a cut might part nodes that the runtime fuses.
        if load >= (1 if not cuts or node.outputs[0] in cuts else 8):
            yield stretch
            stretch, load = [], 0.0
    if stretch:
        yield stretch


def _size(value: ir.Value) -> float:
    itemsize = 4 if value.dtype in (None, ir.DataType.STRING) else value.dtype.itemsize
    return math.prod(size or 32 for size in dims(value) or ()) * itemsize
