"""A model's inputs and outputs, which come out as they went in."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from requant.graph.edit import Edit
from requant.graph.names import name_nodes, values_by_name
from requant.graph.nodes import dims, name_of
from requant.support.errors import InputError, unknown_name


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must supply."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def fix_input_shapes(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> None:
    inputs = {name_of(value): value for value in fed_inputs(model)}
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        declared = dims(inputs[name])
        fits = declared is None or (
            len(declared) == len(shape)
            and all(old is None or old < 0 or old == new for old, new in zip(declared, shape, strict=True))
        )
        if not fits or min(shape, default=0) < 0:
            message = f"input `{name}` has the shape {inputs[name].shape}, which cannot become {list(shape)}"
            raise InputError(message, "`--input-shape` fills in symbolic dimensions with sizes of 0 or more")
        inputs[name].shape = ir.Shape(shape)


@dataclass(frozen=True)
class _Port:
    name: str
    type: ir.TypeProtocol | None
    shape: ir.Shape | None
    doc_string: str | None
    metadata: dict[str, str]


class Interface:
    """Remembers what was declared, so that rewrites are free to replace the values behind the outputs."""

    def __init__(self, model: ir.Model, *, keep_output_shapes: bool = True) -> None:
        self._inputs = {name_of(value): self._port(value) for value in model.graph.inputs}
        self._outputs = [self._port(value) for value in model.graph.outputs]
        self._keep_output_shapes = keep_output_shapes

    @staticmethod
    def _port(value: ir.Value) -> _Port:
        shape = None if value.shape is None else value.shape.copy()
        return _Port(name_of(value), value.type, shape, value.doc_string, dict(value.metadata_props))

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self._outputs]

    def restore(self, edit: Edit) -> None:
        graph, holders = edit.model.graph, values_by_name(edit.model)
        name_nodes(edit.model)  # a kernel takes the name of its node, which may have had other readers
        for value in graph.inputs:
            if name_of(value) in self._inputs:
                value.shape = self._inputs[name_of(value)].shape
        for port, value in zip(self._outputs, graph.outputs, strict=True):
            holder = holders.get(port.name)
            if holder is not None and holder is not value and holder.name == port.name:
                holder.name = edit.names.value(f"{port.name}_inner")
            value.name, value.doc_string = port.name, port.doc_string
            value.metadata_props.update(port.metadata)
            value.type = value.type or port.type
            if port.shape is not None and (self._keep_output_shapes or value.shape is None):
                value.shape = port.shape
