"""True float16 arithmetic on a CPU.

ONNX Runtime computes a run of float16 ops in float32 and rounds only at its end, which hides overflow. Here each
op is wrapped in Casts of its own, so that every tensor is rounded, as it is on a device.
"""

from functools import partial

import onnx_ir as ir

from requant.graph.edit import Edit
from requant.graph.nodes import bodies, is_float, name_of, nodes_of, op_of

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def rounding_every_op(model: ir.Model) -> ir.Model:
    """A copy for the reference runtime, in which every tensor keeps its name and its type."""
    copy = model.clone()
    edit = Edit(copy)
    for node in nodes_of(copy):
        if bodies(node) or node.domain or op_of(node) in ("Cast", "CastLike", "Constant", "ConstantOfShape"):
            continue
        values = [value for value in (*node.inputs, *node.outputs) if value is not None]
        if not any(map(_is_half, node.inputs)) or not all(isinstance(v.type, ir.TensorType) for v in values):
            continue
        for index, value in enumerate(node.inputs):
            if _is_half(value):
                node.replace_input_with(index, edit.at(node).Cast(value, to=_FLOAT))
        for value in filter(_is_half, node.outputs):
            _round(edit, value)
    return copy


_is_half = partial(is_float, types=[_HALF])


def _round(edit: Edit, value: ir.Value) -> None:
    name = name_of(value)
    value.name, value.type = edit.names.value(f"{name}_unrounded"), ir.TensorType(_FLOAT)
    edit.interpose(value, edit.at().Cast(value, like=value, to=_HALF)).name = name
