"""Cut out a node that cannot be run: what it reads becomes outputs, and what it gives comes from new inputs."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from requant.execution.subgraph_probes import raised
from requant.graph.constants import declared_constant, read
from requant.graph.edit import Edit
from requant.graph.interface import fed_inputs
from requant.graph.nodes import is_read, name_of, op_of, rank
from requant.support.errors import RunError

_NOISE = 4099
"""So many values are repeated to fill a shape that is known only at run time. A prime keeps the rows different."""
_COMMON_TYPES = (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.UINT8, ir.DataType.BOOL, ir.DataType.STRING)


@dataclass(frozen=True)
class StandIn:
    node: ir.Node
    """As the input model has it, with a type for each output that is read."""
    like_input: bool = True
    """Whether the sizes that the file does not declare are taken from the node's first input, or are left free."""

    @property
    def guesses_sizes(self) -> bool:
        return any(
            is_read(value) and (value.shape is None or not value.shape.is_static()) for value in self.node.outputs
        )

    def replace(self, edit: Edit, node: ir.Node) -> None:
        """`node` is the same node in the model that is edited."""
        if not self._matches(node):
            raise RunError(f"{self.node.op_type} `{self.node.name}` cannot be run, and differs from the original's.")
        for theirs, ours in zip(self.node.inputs, node.inputs, strict=False):
            if theirs is not None and ours is not None and is_tensor(theirs) and declared_constant(theirs) is None:
                ours.type = ours.type or theirs.type
                _expose(edit, ours)
        for at, (theirs, ours) in enumerate(zip(self.node.outputs, tuple(node.outputs), strict=False)):
            if is_read(theirs) and is_tensor(theirs):
                new, name = self._value(edit, node, theirs, f"{self.node.name}/stand_in_{at}"), name_of(ours)
                ours.name = edit.names.value(f"{name}/replaced")
                ir.convenience.replace_all_uses_with(ours, new, replace_graph_outputs=True)
                new.name, new.shape = name, ours.shape

    def _matches(self, node: ir.Node) -> bool:
        def spelling(each: ir.Node) -> object:
            attributes = {name: ir.serde.serialize_attribute(attr) for name, attr in each.attributes.items()}
            return op_of(each), [at for at, value in enumerate(each.inputs) if value is not None], attributes

        def same_constant(theirs: ir.Value | None, ours: ir.Value | None) -> bool:
            old, new = (None if value is None else declared_constant(value) for value in (theirs, ours))
            if old is None or new is None or old is new:
                return old is None or old is new
            return old.dtype == new.dtype and np.array_equal(read(old), read(new))

        return spelling(node) == spelling(self.node) and all(map(same_constant, self.node.inputs, node.inputs))

    def _value(self, edit: Edit, node: ir.Node, like: ir.Value, name: str) -> ir.Value:
        build, port = edit.at(node, hint=name), ir.Value(name=name, type=like.type, shape=like.shape)
        known = {size for value in fed_inputs(edit.model) for size in value.shape or () if str(size) != "None"}
        edit.model.graph.inputs.append(port)
        varying = [at for at, value in enumerate(self.node.inputs) if value and declared_constant(value) is None]
        first = self.node.inputs[varying[0]] if varying else None
        declared = like.shape is not None and all(isinstance(size, int) or size in known for size in like.shape)
        fits = first is not None and is_tensor(first) and rank(like) in (None, rank(first))
        if declared or not fits or not self.like_input:
            return build.Identity(port)
        port.shape, sizes = ir.Shape([_NOISE]), build.Shape(node.inputs[varying[0]])
        if like.shape is not None:
            fixed = np.array([size if isinstance(size, int) else 0 for size in like.shape])
            sizes = build.Add(build.Mul(sizes, (fixed == 0).astype(np.int64)), fixed)
        count = build.ReduceProd(sizes, keepdims=0)
        places = build.Mod(build.Range(np.int64(0), count, np.int64(1)), _NOISE)
        return build.Reshape(build.Gather(port, places), sizes)


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def likely_type(model: ir.Model, value: ir.Value) -> ir.DataType:
    """For a result that declares none: the type that its readers take, or else that of its node's first input."""
    node = value.producer()
    first = [each.dtype for each in node.inputs if each is not None and each.dtype is not None][:1] if node else []
    choices = [*first, *_COMMON_TYPES]
    for reader, index in value.uses():
        if onnx.defs.has(reader.op_type, version := model.opset_imports.get(reader.domain, 1), reader.domain):
            formals = onnx.defs.get_schema(reader.op_type, version, reader.domain).inputs
            roles = [formals[min(at, len(formals) - 1)] for at in range(len(reader.inputs))]
            alike = (v for v, role in zip(reader.inputs, roles, strict=True) if role.type_str == roles[index].type_str)
            if dtype := next((each.dtype for each in alike if each is not None and each.dtype), None):
                return dtype
            choices = [each for each in choices if f"tensor({each.name.lower()})" in roles[index].types] or choices
    return choices[0]


def _expose(edit: Edit, value: ir.Value) -> None:
    graph = edit.model.graph
    if value.graph is not graph and (value := raised(edit, value) or value).graph is not graph:
        raise RunError(f"`{value.name}` lies in nested Scans, where it cannot be watched.")
    direct = value.producer() is not None and not value.is_graph_output()
    graph.outputs.append(value if direct else edit.at(hint=f"{value.name}/read").Identity(value, like=value))
