"""Move a model to a newer opset."""

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

from requant.graph.maps import hide_maps
from requant.graph.names import Names, name_nodes, values_by_name
from requant.graph.nodes import attribute, name_of, nodes_of, operand
from requant.graph.save import serialize
from requant.support.errors import InputError

DIVIDES_AS_SCALE_FROM = 23
"""From this opset on, QuantizeLinear divides in the type of its scale unless its `precision` says otherwise."""
NEWEST_KNOWN_OPSET = 27
"""The oldest ONNX Runtime that requant takes runs Q and DQ up to here."""
_HIDDEN = "requant.hidden"
_SMALL = 64
_COORDINATES, _SHIFTED = "coordinate_transformation_mode", "tf_half_pixel_for_nn"


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def takes_type(schema: onnx.defs.OpSchema, formal: Any, dtype: ir.DataType) -> bool:
    """For one of the schema's inputs or outputs. Its own `types` cannot be read in onnx 1.20."""
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return f"tensor({dtype.name.lower()})" in allowed.get(formal.type_str, [formal.type_str])


def strip_weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Turn large initializers into inputs: onnx's own tools copy every weight, and fail beyond 2 GB."""
    weights = {}
    for name, value in list(model.graph.initializers.items()):
        if value.const_value is not None and value.const_value.size > _SMALL:
            weights[name], value.const_value = value.const_value, None
            del model.graph.initializers[name]
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return weights


def upgrade(model: ir.Model, version: int, as_they_are: Iterable[ir.Node] = ()) -> None:
    """Raise the standard opset to at least `version`. Values keep their names, and what is noted on them.
    Nodes that the old opset lacks stay `as_they_are`."""
    old = opset_of(model)
    if old >= version:
        return
    before = values_by_name(model)
    skeleton = model.clone()
    inputs = {name_of(value) for value in model.graph.inputs}
    weights = strip_weights(skeleton)
    exact_only = {node.name for node in as_they_are}
    for node in nodes_of(skeleton):
        if not node.domain and (node.name in exact_only or not onnx.defs.has(node.op_type, old)):
            node.domain, skeleton.opset_imports[_HIDDEN] = _HIDDEN, 1
    shifted = {
        name_of(node.outputs[0]): node
        for node in nodes_of(skeleton, "Resize")
        if attribute(node, _COORDINATES) == _SHIFTED
    }
    for node in shifted.values():
        node.attributes[_COORDINATES] = ir.AttrString(_COORDINATES, "half_pixel")
    upsamples = {name_of(node.outputs[0]) for node in nodes_of(model, "Upsample")}
    try:
        proto = onnx.version_converter.convert_version(onnx.ModelProto.FromString(serialize(skeleton)), version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[-1].split("failed: ")[-1]
        message = f"cannot move the model from opset {old} to {version}: {cause}"
        raise InputError(message, f"export it at opset {version} or later") from error
    hide_maps(proto.graph)
    graph = ir.serde.deserialize_model(proto).graph
    for value in list(graph.inputs):
        if name_of(value) in weights:
            if name_of(value) not in inputs:
                graph.inputs.remove(value)
            value.const_value = weights[name_of(value)]
            graph.initializers[name_of(value)] = value
    graph.metadata_props.update(model.graph.metadata_props)
    model.graph = graph
    if model.opset_imports.pop(_HIDDEN, None):
        for node in nodes_of(model):
            node.domain = "" if node.domain == _HIDDEN else node.domain
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    )
    for name, value in values_by_name(model).items():
        if name in before:
            value.meta.update(before[name].meta)
    for node in nodes_of(model, "Resize"):
        if old < 11:
            _keep_old_coordinates(model, node, may_shrink=name_of(node.outputs[0]) not in upsamples)
        elif name_of(node.outputs[0]) in shifted:
            _keep_shifted_coordinates(node)
    name_nodes(model)


def _keep_shifted_coordinates(node: ir.Node) -> None:
    """Opset 13 dropped this mode. Rounded down it has another name; otherwise ONNX Runtime still takes the old one."""
    if attribute(node, "mode", "nearest") == "nearest" and attribute(node, "nearest_mode") == "floor":
        node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "round_prefer_ceil")
    else:
        node.attributes[_COORDINATES] = ir.AttrString(_COORDINATES, _SHIFTED)


def _keep_old_coordinates(model: ir.Model, node: ir.Node, *, may_shrink: bool) -> None:
    """Opset 11 changed Resize's defaults, and the converter does not spell out the old ones. The nearest pixel was
    found by rounding up on an axis that shrinks, and down on any other."""
    node.attributes[_COORDINATES] = ir.AttrString(_COORDINATES, "asymmetric")
    if attribute(node, "mode", "nearest") != "nearest":
        return
    tensor = ir.convenience.get_const_tensor(scales := operand(node, 2))
    shrinks = may_shrink if tensor is None else (tensor.numpy() < 1).any()
    grows = tensor is None or (tensor.numpy() > 1).any()
    node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "ceil" if shrinks and not grows else "floor")
    if shrinks and grows:
        names = Names(model)

        def before(op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
            output = ir.Value(name=names.value(f"{name_of(node.outputs[0])}_{op.lower()}"))
            node.prepend(ir.node(op, inputs, attributes, outputs=[output]))
            return output

        one, how = before("Constant", value=ir.tensor(1.0, ir.DataType.FLOAT)), {_COORDINATES: "asymmetric"}
        smaller = before("Resize", *node.inputs[:2], before("Min", scales, one), nearest_mode="ceil", **how)
        node.replace_input_with(2, before("Max", scales, one))
        node.replace_input_with(0, smaller)
