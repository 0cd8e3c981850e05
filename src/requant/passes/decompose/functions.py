"""Write an op as the function body that the ONNX standard defines it by."""

from functools import partial

import onnx
import onnx_ir as ir

from requant.passes.decompose.expansion import Expansion, Recipe, Results


def function_body(node: ir.Node, opset: int) -> Recipe | None:
    if node.domain or not onnx.defs.has(node.op_type, opset) or any(v and v.type is None for v in node.inputs):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    plain, dependent = (
        max((version for version in versions if version <= opset), default=None)
        for versions in (schema.function_opset_versions, schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
    )
    if dependent is not None:
        types = [onnx.TypeProto() if v is None else ir.serde.serialize_value(v).type for v in node.inputs]
        context = ir.serde.serialize_node(node).SerializeToString(), [each.SerializeToString() for each in types]
        content = schema.get_context_dependent_function_with_opset_version(dependent, *context)  # type: ignore[attr-defined]
    else:
        content = b"" if plain is None else schema.get_function_with_opset_version(plain)  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(content)
    if not function.node or any(each.HasField("g") for inner in function.node for each in inner.attribute):
        return None
    defaults = (each.default_value for each in schema.attributes.values() if each.default_value.name)
    attributes = {each.name: ir.serde.deserialize_attribute(each) for each in defaults} | dict(node.attributes)
    return partial(_inline, node, function, attributes)


def _inline(node: ir.Node, function: onnx.FunctionProto, attributes: dict[str, ir.Attr], at: Expansion) -> Results:
    names, values = at.edit.names, dict(zip(function.input, node.inputs, strict=False))
    for inner in function.node:
        given = {
            each.name: attributes.get(each.ref_attr_name)
            if each.ref_attr_name
            else ir.serde.deserialize_attribute(each)
            for each in inner.attribute
        }
        copy = ir.Node(
            inner.domain,
            inner.op_type,
            [values.get(name) for name in inner.input],
            [ir.Attr(name, each.type, each.value) for name, each in given.items() if each is not None],
            outputs=[ir.Value(name=names.value(f"{at.hint}_{name}")) for name in inner.output],
            name=names.node(f"{at.hint}_{inner.output[0]}"),
        )
        node.prepend(copy)
        values.update(zip(inner.output, at.adopt(copy), strict=True))
    return [values.get(name) for name in function.output]
