"""Move a model to a newer opset."""

import onnx
import onnx_ir as ir

from requant.errors import InputError
from requant.graph.names import name_nodes, values_by_name
from requant.graph.nodes import attribute, name_of, nodes_of
from requant.graph.save import serialize

DIVIDES_AS_SCALE_FROM = 23
"""From this opset on, QuantizeLinear divides in the type of its scale unless its `precision` says otherwise."""
_SMALL = 64


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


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


def upgrade(model: ir.Model, version: int) -> None:
    """Raise the standard opset to at least `version`. Values keep their names, and what is noted on them."""
    old = opset_of(model)
    if old >= version:
        return
    before = values_by_name(model)
    skeleton = model.clone()
    inputs = {name_of(value) for value in model.graph.inputs}
    weights = strip_weights(skeleton)
    try:
        proto = onnx.version_converter.convert_version(onnx.ModelProto.FromString(serialize(skeleton)), version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[-1].split("failed: ")[-1]
        message = f"cannot move the model from opset {old} to {version}: {cause}"
        raise InputError(message, f"export it at opset {version} or later") from error
    graph = ir.serde.deserialize_model(proto).graph
    for value in list(graph.inputs):
        if name_of(value) in weights:
            if name_of(value) not in inputs:
                graph.inputs.remove(value)
            value.const_value = weights[name_of(value)]
            graph.initializers[name_of(value)] = value
    graph.metadata_props.update(model.graph.metadata_props)
    model.graph = graph
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    )
    for name, value in values_by_name(model).items():
        if name in before:
            value.meta.update(before[name].meta)
    if old < 11:
        _keep_old_resize_coordinates(model)
    name_nodes(model)


def _keep_old_resize_coordinates(model: ir.Model) -> None:
    """Opset 11 changed Resize's defaults, and the converter does not spell out the old ones."""
    for node in nodes_of(model, "Resize"):
        node.attributes["coordinate_transformation_mode"] = ir.AttrString(
            "coordinate_transformation_mode", "asymmetric"
        )
        if attribute(node, "mode", "nearest") == "nearest":
            scales = node.inputs[2].const_value if node.inputs[2] is not None else None
            shrinks = scales is not None and bool((scales.numpy() < 1).any())
            node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "ceil" if shrinks else "floor")
