"""Mend files that are slightly wrong, and can mean only one thing."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from requant.graph.constants import declared_constant
from requant.graph.nodes import bodies, nodes_of
from requant.graph.opset import NEWEST_KNOWN_OPSET, opset_of, upgrade
from requant.record import Finding

_TYPES_FROM = {
    **dict.fromkeys((ir.DataType.FLOAT16, ir.DataType.BFLOAT16), 19),
    **dict.fromkeys((ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.INT4, ir.DataType.UINT4), 21),
}
"""The opset from which Q and DQ take each type."""
_PER_AXIS_FROM = 13


def first_valid_opset(node: onnx.NodeProto, opset: int) -> int | None:
    """The first from `opset` on that has the op, with these attributes and this many inputs."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    for version in range(opset, NEWEST_KNOWN_OPSET + 1):
        context.opset_imports = {"": version}
        try:
            onnx.checker.check_node(node, context)
        except (onnx.checker.ValidationError, UnicodeError):
            continue
        return version
    return None


def mend(model: ir.Model, misfits: dict[tuple[str, ...], int]) -> Iterator[str]:
    """Says what it did. `misfits` has the opset that a node needs, by the names of its outputs."""
    for domain in sorted({node.domain for node in nodes_of(model)} - {"", "ai.onnx", *model.opset_imports}):
        model.opset_imports[domain] = 1
        yield f"it uses the domain `{domain}` without declaring it"
    stamped = opset_of(model)
    if not stamped or model.functions or (not misfits and stamped >= max(_TYPES_FROM.values())):
        return
    needs = {node: _opset_needed(node, misfits) for node in nodes_of(model) if not node.domain and not bodies(node)}
    early = [node for node, version in needs.items() if version > stamped]
    if early:
        newest = max(early, key=needs.__getitem__)
        upgrade(model, needs[newest], as_they_are=early)
        yield f"it is stamped opset {stamped}, and {newest.op_type} `{newest.name}` needs {needs[newest]}"


def _opset_needed(node: ir.Node, misfits: dict[tuple[str, ...], int]) -> int:
    versions = [misfits.get(tuple(value.name or "" for value in node.outputs), 0)] if misfits else [0]
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        tensors = {at: declared_constant(value) for at, value in enumerate(node.inputs) if value is not None}
        versions += [_TYPES_FROM.get(tensor.dtype, 0) for tensor in tensors.values() if tensor is not None]
        if (scale := tensors.get(1)) is not None and scale.size > 1:
            versions.append(_PER_AXIS_FROM)
    return max(versions)


def mending_notes(model: ir.Model) -> list[Finding]:
    faults = model.meta.get("mended", ())
    return [Finding("mended-file", "note", "the file is not quite valid, and was mended", notes=faults)] * bool(faults)
