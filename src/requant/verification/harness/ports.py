"""Give a model plain arrays as inputs and outputs, where it has sequences, optionals or types that NumPy lacks."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from requant.execution.segments import can_cross
from requant.graph.edit import Edit
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of, producer_of
from requant.grid import Interval, storage_of
from requant.support.errors import RunError

_FLOAT, _INT64, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
CONTAINER_OPSET = 16
"""The first in which If and Loop carry sequences and optionals."""


def odd_ports(model: ir.Model) -> list[ir.Value]:
    return [value for value in (*fed_inputs(model), *model.graph.outputs) if not can_cross(value)]


def make_ports_plain(edit: Edit) -> None:
    """A new input takes the name of the old one. An output may become several."""
    graph = edit.model.graph
    for value in odd_ports(edit.model):
        if value.dtype is None or isinstance(value.type, ir.SparseTensorType):
            raise RunError(f"`{value.name}` is of a type that holds no dense tensors.")
    while odd := [value for value in fed_inputs(edit.model) if not can_cross(value)]:
        _replace_input(edit, odd[0])
    graph.outputs[:] = [each for value in list(graph.outputs) for each in _plain_outputs(edit, value)]


def _replace_input(edit: Edit, old: ir.Value) -> None:
    """Takes off one layer of the type."""
    graph, name, kind = edit.model.graph, name_of(old), old.type
    assert kind is not None and kind.dtype is not None
    port, old.name = ir.Value(name=name, shape=old.shape), edit.names.value(f"{name}/replaced")
    graph.inputs[graph.inputs.index(old)] = port
    if isinstance(kind, ir.OptionalType):  # a flag says whether it is given, and is varied like any other
        port.type = kind.elem_type
        graph.inputs.append(flag := ir.val(edit.names.value(f"{name}/given"), _BOOL, ir.Shape([])))
        element = ir.serde.serialize_value(ir.Value(name=name, type=port.type)).type
        absent = ir.Attr("type", ir.AttributeType.TYPE_PROTO, ir.serde.from_proto(element))
        given, missing = _node(edit, name, "Optional", [port], kind), _node(edit, name, "Optional", [], kind, absent)
        new = _node(edit, name, "If", [flag], kind, *_branches([given], [missing]))
        edit.insert(new)
        result = new.outputs[0]
    elif isinstance(kind, ir.SequenceType):  # its elements are the rows of one array
        port.type = kind.elem_type
        port.shape = None if old.shape is None else ir.Shape([f"{name}_length", *old.shape])
        result = _rows_as_sequence(edit, port, kind)
    else:
        port.type = ir.TensorType(_FLOAT)
        if (storage := storage_of(kind.dtype.numpy())) and kind.dtype.is_integer():
            port.meta["span"] = Interval(storage.lowest, storage.highest)
        build, one = edit.at(hint=f"{name}/port"), np.float32(1)
        if _holds_codes(kind.dtype):  # older runtimes cannot cast to these
            result = build.QuantizeLinear(port, one, np.zeros((), kind.dtype.numpy()), like=old)
        else:
            result = build.Cast(port, to=kind.dtype, like=old)
    edit.replace(old, result)


def _plain_outputs(edit: Edit, value: ir.Value) -> list[ir.Value]:
    if can_cross(value) or (kind := value.type) is None or kind.dtype is None:
        return [value]
    graph, name = edit.model.graph, name_of(value)
    build = edit.at(hint=f"{name}/port")
    if isinstance(kind, ir.SequenceType):
        flat, shapes = _sequence_flattened(edit, value, kind.dtype)
        return [*_plain_outputs(edit, flat), shapes]
    if not isinstance(kind, ir.OptionalType):
        codes = _holds_codes(kind.dtype)
        real = build.DequantizeLinear(value, np.float32(1), dtype=_FLOAT) if codes else build.Cast(value, to=_FLOAT)
        return [real]
    element = _node(edit, name, "OptionalGetElement", [value], kind.elem_type)
    if isinstance(kind.elem_type, ir.SequenceType):
        nothing = _node(edit, name, "SequenceEmpty", [], kind.elem_type, ir.AttrInt64("dtype", kind.dtype))
    else:
        nothing = _node(edit, name, "Identity", [_empty(edit, kind.dtype)], kind.elem_type)
    given = build.OptionalHasElement(value, dtype=_BOOL)
    graph.append(choice := _node(edit, name, "If", [given], kind.elem_type, *_branches([element], [nothing])))
    return [*_plain_outputs(edit, choice.outputs[0]), given]


def _holds_codes(dtype: ir.DataType) -> bool:
    return dtype.bitwidth <= 8


def _rows_as_sequence(edit: Edit, rows: ir.Value, kind: ir.SequenceType) -> ir.Value:
    """SplitToSequence would do, but has kernels for few types."""
    assert kind.dtype is not None
    name, build = name_of(rows), edit.at(hint=f"{rows.name}/port")
    count = build.Gather(build.Shape(rows), np.int64(0))
    start = _node(edit, name, "SequenceEmpty", [], kind, ir.AttrInt64("dtype", kind.dtype))
    trip, so_far = _trip(edit), ir.Value(name=edit.names.value(f"{name}/so_far"), type=kind)
    row = _node(edit, name, "Gather", [rows, trip], kind.elem_type)
    longer = _node(edit, name, "SequenceInsert", [so_far, row.outputs[0]], kind)
    loop = _loop(edit, count, trip, {so_far: start.outputs[0]}, [row, longer])
    producer_of(count).append([start, loop])
    return loop.outputs[0]


def _sequence_flattened(edit: Edit, sequence: ir.Value, dtype: ir.DataType) -> Sequence[ir.Value]:
    """All its values in one vector, and the shapes of its elements in another."""
    name, trip = name_of(sequence), _trip(edit)
    values, shapes = (ir.val(edit.names.value(f"{name}/so_far"), each, ir.Shape([None])) for each in (dtype, _INT64))
    element = _node(edit, name, "SequenceAt", [sequence, trip], values.type)
    flat = _node(edit, name, "Reshape", [element.outputs[0], edit.constant(np.array([-1]), "flat")], values.type)
    shape = _node(edit, name, "Shape", element.outputs, shapes.type)
    joins = [
        _node(edit, name, "Concat", [so_far, node.outputs[0]], so_far.type, ir.AttrInt64("axis", 0))
        for so_far, node in ((values, flat), (shapes, shape))
    ]
    count = edit.at(hint=f"{name}/port").SequenceLength(sequence, dtype=_INT64)
    starts = {values: _empty(edit, dtype), shapes: _empty(edit, _INT64)}
    edit.model.graph.append(loop := _loop(edit, count, trip, starts, [element, flat, shape, *joins]))
    return loop.outputs


def _empty(edit: Edit, dtype: ir.DataType) -> ir.Value:
    tensor = ir.StringTensor([], shape=ir.Shape([0])) if dtype == ir.DataType.STRING else np.zeros(0, dtype.numpy())
    return edit.constant(tensor, "empty")


def _trip(edit: Edit) -> ir.Value:
    return ir.val(edit.names.value("port/trip"), _INT64, ir.Shape([]))


def _loop(
    edit: Edit, count: ir.Value, trip: ir.Value, starts: dict[ir.Value, ir.Value], nodes: Sequence[ir.Node]
) -> ir.Node:
    """`starts` has the first value of each state. The last of the `nodes` give the next ones."""
    going = ir.val(edit.names.value("port/going"), _BOOL, ir.Shape([]))
    again = _node(edit, name_of(count), "Identity", [going], going.type)
    results = [node.outputs[0] for node in (again, *nodes[-len(starts) :])]
    body = ir.Graph([trip, going, *starts], results, nodes=[again, *nodes], name="port")
    outputs = [ir.Value(name=edit.names.value(f"{state.name}/all"), type=state.type) for state in starts]
    inputs = [count, None, *starts.values()]
    return ir.node("Loop", inputs, {"body": body}, outputs=outputs, name=edit.names.node(name_of(outputs[0])))


def _branches(then: Sequence[ir.Node], otherwise: Sequence[ir.Node]) -> list[ir.Attr]:
    sides = {"then_branch": then, "else_branch": otherwise}
    return [
        ir.AttrGraph(name, ir.Graph([], nodes[-1].outputs, nodes=nodes, name=name)) for name, nodes in sides.items()
    ]


def _node(
    edit: Edit, port: str, op: str, inputs: Sequence[ir.Value], kind: ir.TypeProtocol | None, *attributes: ir.Attr
) -> ir.Node:
    """A node that is in no graph yet. The builder makes only tensors, and only in graphs that exist."""
    output = ir.Value(name=edit.names.value(f"{port}/port_{op.lower()}"), type=kind)
    return ir.Node("", op, inputs, attributes, outputs=[output], name=edit.names.node(name_of(output)))
