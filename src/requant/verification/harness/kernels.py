"""Find the nodes for which ONNX Runtime has no kernel, and compute them in types for which it has."""

import functools

import numpy as np
import onnx_ir as ir

from requant.execution.ort import load_reference
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import computed, declared_constant, read, shape_of
from requant.graph.edit import Edit
from requant.graph.nodes import attribute, name_of, op_of, operand
from requant.support.errors import RunError

Signature = tuple[str, tuple[ir.DataType | None, ...]]
"""An op and the types of its inputs, by which a runtime picks a kernel."""
Widening = dict[ir.DataType, ir.DataType]
"""The type to compute in, for each type that has no kernel."""

_SMALL = 64
_TYPE = ir.DataType
_WIDER: tuple[Widening, ...] = (
    {_TYPE.BFLOAT16: _TYPE.FLOAT, _TYPE.DOUBLE: _TYPE.FLOAT, _TYPE.FLOAT16: _TYPE.FLOAT},
    dict.fromkeys((_TYPE.INT4, _TYPE.UINT4, _TYPE.INT8, _TYPE.UINT8, _TYPE.INT16, _TYPE.UINT16), _TYPE.INT32),
    dict.fromkeys((_TYPE.BOOL, _TYPE.UINT32, _TYPE.UINT64), _TYPE.INT32),
    {each: _TYPE.FLOAT for each in _TYPE if each.name.startswith(("FLOAT8", "INT", "UINT")) and each != _TYPE.INT64},
)
_SUPERSETS: Widening = {_TYPE.FLOAT4E2M1: _TYPE.FLOAT8E4M3FN, _TYPE.FLOAT8E8M0: _TYPE.FLOAT}
"""Stored codes and scales mean the same in these."""


def signature(node: ir.Node) -> Signature:
    return op_of(node), tuple(None if value is None else value.dtype for value in node.inputs)


@functools.cache
def loadable_ir_version(stamped: int) -> int:
    """The newest up to a model's own that ONNX Runtime loads. The onnx package may stamp a newer one."""
    for version in range(stamped, 3, -1):
        node = ir.node("Identity", [x := ir.val("x", _TYPE.FLOAT)], outputs=[ir.val("y")])
        if _loads(ir.Model(ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": 13}), ir_version=version)):
            return version
    return stamped


def has_kernel(model: ir.Model, node: ir.Node) -> bool:
    return _loads(_alone(model, node))


def widening_for(model: ir.Model, node: ir.Node) -> Widening | None:
    """The types in which the node loads. Integer codes are never widened, since their type is part of their meaning."""
    if op_of(node) == "Identity":
        return {}
    on_codes = "uantize" in node.op_type or "QLinear" in node.op_type
    for widening in (_WIDER[0], _WIDER[0] | _SUPERSETS) if on_codes else _WIDER:
        if not widening.keys().isdisjoint(signature(node)[1]):
            widen(Edit(probe := _alone(model, node)), probe.graph[0], widening)
            if _loads(probe):
                return widening
    return None


def keeps_values(widening: Widening, signature: Signature) -> bool:
    """False where large integers would wrap or be rounded. A double loses only digits that no quantized value has.
    Microscaling types stay, as a target may have kernels for them."""
    if not _SUPERSETS.keys().isdisjoint(signature[1]):
        return False
    return all(each.bitwidth < 32 or each == _TYPE.DOUBLE for each in signature[1] if each and each in widening)


def widen(edit: Edit, node: ir.Node, widening: Widening) -> None:
    """Cast a node's inputs up and its outputs back. An Identity needs no kernel, and is passed over."""
    if op_of(node) == "Identity" and not node.outputs[0].is_graph_output():
        edit.replace(node.outputs[0], operand(node))
        return
    for index, value in enumerate(node.inputs):
        if value is None or value.dtype not in widening:
            continue
        if value.dtype in _SUPERSETS and (tensor := declared_constant(value)) is not None:  # Cast has no kernel either
            wide = computed(functools.partial(read, tensor), widening[value.dtype].numpy(), shape_of(tensor))
            node.replace_input_with(index, edit.constant(wide, f"{name_of(value)}_wide"))
        else:
            node.replace_input_with(
                index, edit.at(node, hint=f"{node.name}/wide").Cast(value, to=widening[value.dtype])
            )
    for name in ("output_dtype", "precision") if op_of(node) in RAW_OPS else ():
        if attribute(node, name) in widening:
            edit.set_attributes(node, **{name: int(widening[attribute(node, name)])})
    for value in node.outputs:
        if value.dtype in widening and (name := name_of(value)):
            value.name = edit.names.value(f"{name}/wide")
            narrow = edit.at().Cast(value, to=value.dtype, like=value)
            narrow.name, value.type = name, ir.TensorType(widening[value.dtype])
            narrow.meta.update(value.meta)
            value.meta.clear()
            edit.interpose(value, narrow)


def _alone(model: ir.Model, node: ir.Node) -> ir.Model:
    """A model of one node. Only small constants come along, as a kernel may read those while it loads."""
    copies = {}
    for at, value in enumerate(dict.fromkeys(filter(None, node.inputs))):
        copy = copies[value] = ir.Value(name=f"input_{at}", type=value.type)
        if (tensor := declared_constant(value)) is not None:
            copy.type, copy.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            if (tensor.size <= _SMALL and tensor.dtype != _TYPE.STRING) or tensor.dtype in _SUPERSETS:
                copy.const_value = ir.Tensor(np.array(tensor.numpy()), tensor.dtype)
    outputs = [ir.Value(name=value.name and f"output_{at}", type=value.type) for at, value in enumerate(node.outputs)]
    inputs = [value and copies[value] for value in node.inputs]
    graph = ir.Graph(
        [value for value in copies.values() if value.const_value is None],
        [value for value in outputs if value.name],
        nodes=[ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name="node")],
        initializers=[value for value in copies.values() if value.const_value is not None],
        opset_imports={"": 13, **model.opset_imports},
        name="probe",
    )
    return ir.Model(graph, ir_version=loadable_ir_version(max(model.ir_version, 4)))


def _loads(model: ir.Model) -> bool:
    try:
        load_reference(model)
    except RunError:
        return False
    return True
