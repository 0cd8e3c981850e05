"""Ways to change a graph. A pass gets them from the gate in `editor.py`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.graph.builder import Builder
from requant.graph.constants import Stored, stored_of
from requant.graph.lifted import DEQUANTIZE, PAIR, Origin, node_grid
from requant.graph.names import Names
from requant.graph.nodes import LIFTED, bodies, name_of, nodes_of, operand, producer_of
from requant.grid import Array, Grid, Interval


class Edit:
    """Ways to change a graph that keep it sorted, uniquely named and free of dead nodes.

    Verification matches tensors by name, so a value that keeps its name must keep its meaning.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.names = Names(model)
        self._small: dict[object, ir.Value] = {}

    def constant(self, data: Array | np.generic | ir.TensorProtocol, hint: str) -> ir.Value:
        """A new initializer. Equal small arrays share one."""
        key = None
        if isinstance(data, np.ndarray | np.generic):
            array = np.asarray(data, order="C")
            key = (array.dtype, array.shape, array.tobytes()) if array.size <= 8 else None
            known = self._small.get(key)
            if known is not None and known.is_initializer():
                return known
            data = ir.Tensor(array)
        value = ir.Value(
            name=self.names.value(hint), type=ir.TensorType(data.dtype), shape=ir.Shape(data.shape.numpy())
        )
        value.const_value = data
        self.model.graph.initializers[name_of(value)] = value
        if key is not None:
            self._small[key] = value
        return value

    def at(self, node: ir.Node | None = None, *, hint: str = "", like: ir.Value | None = None) -> Builder:
        """A builder that puts nodes before `node`, or with none, each right after its first input is made."""
        return Builder(self, node, hint, like)

    def insert(self, node: ir.Node, before: ir.Node | None = None) -> None:
        source = operand(node)
        if before is not None:
            before.prepend(node)
        elif (producer := source.producer()) is not None:
            producer.append(node)
        else:
            graph = source.graph
            assert graph is not None
            graph.insert_before(graph[0], node) if len(graph) else graph.append(node)

    def lifted(self, op: str, source: ir.Value, grid: Grid, before: ir.Node | None = None, hint: str = "") -> ir.Value:
        """A Pair, Quantize or Dequantize of `source`."""
        real = op in (PAIR, DEQUANTIZE)
        dtype = ir.DataType.from_numpy(grid.scale.dtype if real else grid.storage.dtype)
        return self.at(before)[f"{LIFTED}.{op}"](source, name=hint, like=source, dtype=dtype, grid=_attribute(grid))

    def pair(self, source: ir.Value, grid: Grid, origin: Origin, before: ir.Node | None = None) -> ir.Value:
        """A pair on `source` that nothing reads yet."""
        output = self.lifted(PAIR, source, grid, before)
        producer_of(output).meta["origin"] = origin
        return output

    def pair_for_all(self, source: ir.Value, grid: Grid, origin: Origin) -> ir.Value:
        """A pair between `source` and everything that reads it."""
        return self.interpose(source, self.pair(source, grid, origin))

    def interpose(self, source: ir.Value, result: ir.Value, *between: ir.Value) -> ir.Value:
        """Make all that reads `source` read `result`, but for the new nodes that lead from one to the other."""
        own = {value.producer() for value in (result, *between)}
        for node, index in source.uses():
            if node not in own:
                node.replace_input_with(index, result)
        if source.producer() is not None:
            self.replace_outputs(source, result)
        return result

    def stored(self, constant: Stored, before: ir.Node, hint: str) -> ir.Value:
        """The real value of an integer constant."""
        owner = self.model.graph.initializers.get(constant.tensor.name or "")
        if owner is None or owner.const_value is not constant.tensor:
            owner = self.constant(constant.tensor, f"{hint}_codes")
            constant.tensor.name = owner.name
        return self.lifted(DEQUANTIZE, owner, constant.grid, before, hint)

    def set_constant(self, node: ir.Node, index: int, data: Stored | Array | ir.TensorProtocol) -> None:
        """Give one reader another constant in the place of its own."""
        hint = name_of(operand(node, index))
        self.set_input(
            node, index, self.stored(data, node, hint) if isinstance(data, Stored) else self.constant(data, hint)
        )

    @staticmethod
    def inline(node: ir.Node, body: ir.Graph) -> list[ir.Value]:
        """Move the nodes of a branch in front of its If, and give what the branch gave."""
        results, nodes = list(body.outputs), list(body)
        body.outputs.clear()
        body.remove(nodes)
        node.prepend(nodes)
        return results

    def move_after_input(self, node: ir.Node) -> None:
        assert node.graph is not None and node.graph is operand(node).graph
        node.graph.remove(node)
        self.insert(node)

    def defer_weights(self) -> None:
        """Dequantize each constant just before its one reader, so that few are held as floats at once."""
        for node in nodes_of(self.model, DEQUANTIZE):
            after = node.successors()
            if (
                stored_of(node.outputs[0])
                and len(after) == 1
                and (graph := node.graph) is not None
                and graph is after[0].graph
            ):
                graph.remove(node)
                after[0].prepend(node)

    def merge_twins(self, nodes: Iterable[ir.Node]) -> None:
        """Of nodes with one output that do the same to the same inputs, keep the first."""
        first: dict[object, ir.Node] = {}
        for node in nodes:
            attributes = sorted((name, attr.value) for name, attr in node.attributes.items())
            if (twin := first.setdefault((node.graph, node.op_type, *node.inputs, *attributes), node)) is not node:
                self.replace(node.outputs[0], twin.outputs[0])

    def set_grid(self, node: ir.Node, grid: Grid) -> None:
        """A clamp that is dropped because an earlier pair does it is still part of what the codes mean."""
        old = node_grid(node)
        limits = node.meta.pop("limits", Interval())
        if old.per_tensor and grid.per_tensor and old.step == grid.step:
            node.meta["limits"] = Interval(*old.bounds).clamped(limits) if old.narrowed else limits
        node.attributes["grid"] = _attribute(grid)

    def set_attributes(self, node: ir.Node, **values: Any) -> None:
        """Set attributes; None removes one."""
        for name, value in values.items():
            node.attributes.pop(name, None)
            if value is not None:
                node.attributes[name] = ir.convenience.convert_attribute(name, value)

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        node.replace_input_with(index, value)
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
        self.prune(old)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make everything that reads `old` read `new`."""
        for node, index in old.uses():
            node.replace_input_with(index, new)
        self.replace_outputs(old, new)
        self.prune(old)

    def supersede(self, old: ir.Value, new: ir.Value) -> None:
        """Replace `old` with a value that means the same, and that takes its name."""
        name = name_of(old)
        old.name = self.names.value(f"{name}_old")
        self.replace(old, new)
        new.name = name

    def rebuild(self, node: ir.Node, new: ir.Value, result: ir.Value | None = None) -> None:
        """Put the producer of `new` in the place and under the name of `node`, whose work ends in `result`."""
        producer_of(new).name = node.name
        self.supersede(node.outputs[0] if result is None else result, new)

    def rebuild_all(self, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        """The same for a new node with as many outputs."""
        producer_of(outputs[0]).name = node.name
        for old, new in zip(tuple(node.outputs), outputs, strict=True):
            if old.name:
                self.supersede(old, new)

    def prune(self, value: ir.Value | None) -> None:
        """Remove the nodes that served only to make `value`, if nothing reads it."""
        pending = [value]
        while pending:
            candidate = pending.pop()
            node = None if candidate is None else candidate.producer()
            if node is None or node.graph is None or any(v.uses() or v.is_graph_output() for v in node.outputs):
                continue
            pending += _detach(node)
            node.graph.remove(node)

    def prune_all(self) -> None:
        for node in nodes_of(self.model, reverse=True):
            if node.outputs:
                self.prune(node.outputs[0])

    def expose(self, values: Iterable[ir.Value]) -> None:
        """Make copies of these values the only outputs."""
        outputs = self.model.graph.outputs
        old, outputs[:] = list(outputs), [self.at().Identity(value, like=value) for value in values]
        for value in old:
            self.prune(value)

    def replace_outputs(self, old: ir.Value, new: ir.Value) -> None:
        graph = old.graph
        if graph is None or not old.is_graph_output():
            return
        for position, output in enumerate(graph.outputs):
            if output is old:
                # An output must be made in its own graph, and be listed once.
                maker, value = new.producer(), new
                if maker is None or maker.graph is not graph or new.is_graph_output():
                    value = ir.Value(name=self.names.value(name_of(old)), type=new.type, shape=new.shape)
                    graph.append(ir.node("Identity", [new], outputs=[value], name=self.names.node(name_of(value))))
                graph.outputs[position] = value


def _detach(node: ir.Node) -> list[ir.Value | None]:
    """Disconnect a node, and the nodes of its bodies, from what they read."""
    inputs = list(node.inputs)
    for index in range(len(inputs)):
        node.replace_input_with(index, None)
    for body in bodies(node):
        for inner in body:
            inputs += [value for value in _detach(inner) if value is not None and value.graph is not body]
    return inputs


def _attribute(grid: Grid) -> ir.Attr:
    """Such an attribute prints and compares, but ONNX has no type for it. A lifted graph is lowered before it is
    saved."""
    return ir.Attr("grid", ir.AttributeType.UNDEFINED, grid)


def copy_of(model: ir.Model) -> ir.Model:
    copy = model.clone()
    copy.meta.update(model.meta)
    return copy
