"""Move a model to an older opset, where each of its nodes means the same there."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.edit import Edit
from requant.graph.nodes import attribute, dims, nodes_of, operand, optional_operand, rank
from requant.graph.opset import DIVIDES_AS_SCALE_FROM, opset_of, takes_type

_NEW_MEANINGS = {"DFT": 20, "GroupNormalization": 21, "RoiAlign": 16}
"""The opsets that changed an op's result or a default, though its signature may still fit."""
_NEW_CHOICES: dict[tuple[str, str, object], int] = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", how): 18 for op in ("ScatterElements", "ScatterND") for how in ("max", "min")},
    **{(op, "ceil_mode", 1): 22 for op in ("AveragePool", "MaxPool", "LpPool")},
}
_NEWEST_COMPARED = 26
"""The two tables above know the changes up to this opset."""
_OLD_SAMPLINGS = {"linear": "bilinear", "cubic": "bicubic"}


def too_new(model: ir.Model, version: int) -> list[ir.Node]:
    """The nodes that cannot be written at that opset."""
    own = opset_of(model)
    return [node for node in nodes_of(model) if not node.domain and _older_form(node, own, version) is None]


def downgrade(edit: Edit, version: int) -> None:
    """No node may be `too_new`."""
    model = edit.model
    for node in (node for node in nodes_of(model) if not node.domain):
        form = _older_form(node, opset_of(model), version)
        assert form is not None
        for index in reversed(range(form[0], len(node.inputs))):
            edit.set_input(node, index, None)
        edit.set_attributes(node, **form[1])
    model.opset_imports[""] = version
    if list(model.opset_imports) == [""]:  # an importer that is this old refuses a newer IR too
        oldest = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
        model.ir_version = min(model.ir_version, oldest)


def _older_form(node: ir.Node, own: int, version: int) -> tuple[int, dict[str, Any]] | None:
    """How many inputs it keeps, and the attributes that change."""
    op = node.op_type
    if not (onnx.defs.has(op, version) and onnx.defs.has(op, own)):
        return None
    old, new = (onnx.defs.get_schema(op, each) for each in (version, own))
    if old.since_version == new.since_version:
        return len(node.inputs), {}
    if old.deprecated or new.since_version > _NEWEST_COMPARED or version < _meant_since(node, own) <= own:
        return None
    count, changes = _respelled(node, version)
    for name in node.attributes.keys() - old.attributes.keys() - changes.keys():
        default = new.attributes[name].default_value if name in new.attributes else None
        if (
            default is None
            or not default.name
            or ir.serde.deserialize_attribute(default).value != attribute(node, name)
        ):
            return None
        changes[name] = None
    fits = _takes(old, old.inputs, node.inputs[:count]) and _takes(old, old.outputs, node.outputs)
    return (count, changes) if fits else None


def _meant_since(node: ir.Node, own: int) -> int:
    op = node.op_type
    versions = [
        since for (of, name, value), since in _NEW_CHOICES.items() if of == op and attribute(node, name) == value
    ]
    if op in ("QuantizeLinear", "DequantizeLinear"):
        real = operand(node) if op == "QuantizeLinear" else node.outputs[0]
        if {real.dtype, operand(node, 1).dtype} != {ir.DataType.FLOAT}:
            versions.append(DIVIDES_AS_SCALE_FROM if own >= DIVIDES_AS_SCALE_FROM else 19)
    if op == "GridSample" and rank(operand(node)) != 4:
        versions.append(20)
    if op == "BatchNormalization" and len({value.dtype for value in node.inputs if value}) > 1:
        versions.append(15)
    return max([_NEW_MEANINGS.get(op, 0), *(since for since in versions if since <= own)])


def _respelled(node: ir.Node, version: int) -> tuple[int, dict[str, Any]]:
    op, count = node.op_type, len(node.inputs)
    if op.startswith("Reduce") and op != "ReduceSum" and version < 18:
        axes = array_of(optional_operand(node, 1))
        if axes is not None and axes.size:
            return 1, {"axes": np.ravel(axes).tolist(), "noop_with_empty_axes": None}
    if op == "Split" and version < 18 and "num_outputs" in node.attributes and (shape := dims(operand(node))):
        size = shape[attribute(node, "axis", 0)]
        return count, {"num_outputs": None} if size and size % len(node.outputs) == 0 else {}
    if op == "GridSample" and version < 20 and attribute(node, "mode") in _OLD_SAMPLINGS:
        return count, {"mode": _OLD_SAMPLINGS[attribute(node, "mode")]}
    return count, {}


def _takes(schema: onnx.defs.OpSchema, formals: Any, values: Any) -> bool:
    options = onnx.defs.OpSchema.FormalParameterOption
    if any(formal.option == options.Single for formal in formals[len(values) :]):
        return False
    for index, value in enumerate(values):
        formal = formals[min(index, len(formals) - 1)]
        if value is None or not value.name:
            if index >= len(formals) or formal.option == options.Single:
                return False
        elif (
            (index >= len(formals) and formal.option != options.Variadic)
            or not isinstance(value.type, ir.TensorType)
            or not takes_type(schema, formal, value.type.dtype)
        ):
            return False
    return True
