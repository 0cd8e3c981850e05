"""Mend files that are slightly wrong, and can mean only one thing."""

import functools
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from requant.frontend.lift import RAW_OPS
from requant.graph.constants import declared_constant
from requant.graph.nodes import bodies, nodes_of, optional_operand
from requant.graph.opset import NEWEST_KNOWN_OPSET, opset_of, takes_type, upgrade
from requant.ops import rule_of
from requant.record import Finding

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
    if not stamped or model.functions:
        return
    nodes = [node for node in nodes_of(model) if not node.domain and not bodies(node)]
    forms = {node: version for node in nodes if (version := _opset_of_form(node, misfits)) > stamped}
    needs, types = dict(forms), dict[ir.Value, ir.DataType]()
    for node in nodes:
        given = tuple(None if value is None else _narrow_type(value, types) for value in node.inputs)
        if any(given) and (version := _opset_of_types(node.op_type, given, stamped)) > needs.get(node, stamped):
            needs[node] = version
        if node.outputs and (written := _written_type(node, given)):
            types[node.outputs[0]] = written
    if needs:
        newest = max(needs, key=needs.__getitem__)
        upgrade(model, needs[newest], as_they_are=[n for n in needs if n in forms or n.op_type in RAW_OPS])
        yield f"it is stamped opset {stamped}, and {newest.op_type} `{newest.name}` needs {needs[newest]}"


def _opset_of_form(node: ir.Node, misfits: dict[tuple[str, ...], int]) -> int:
    version = misfits.get(tuple(value.name or "" for value in node.outputs), 0) if misfits else 0
    scale = optional_operand(node, 1) if node.op_type in RAW_OPS else None
    per_axis = scale is not None and (tensor := declared_constant(scale)) is not None and tensor.size > 1
    return max(version, _PER_AXIS_FROM * per_axis)


def _narrow_type(value: ir.Value, types: dict[ir.Value, ir.DataType]) -> ir.DataType | None:
    """Shapes and types are not inferred yet, so only constants, inputs and what follows from codes are known."""
    tensor = declared_constant(value)
    dtype = tensor.dtype if tensor is not None else value.dtype if value.is_graph_input() else types.get(value)
    return dtype if dtype and dtype not in (ir.DataType.STRING, ir.DataType.BOOL) and dtype.bitwidth <= 16 else None


def _written_type(node: ir.Node, given: tuple[ir.DataType | None, ...]) -> ir.DataType | None:
    if node.op_type == "QuantizeLinear":
        return given[2] if len(given) > 2 else None
    return given[0] if given and rule_of(node).commutes and node.op_type != "Where" else None


@functools.cache
def _opset_of_types(op: str, given: tuple[ir.DataType | None, ...], stamped: int) -> int:
    """The first from `stamped` on in which the op takes these inputs, or 0."""
    for version in range(stamped, NEWEST_KNOWN_OPSET + 1):
        if onnx.defs.has(op, version) and (formals := (schema := onnx.defs.get_schema(op, version)).inputs):
            typed = ((formals[min(at, len(formals) - 1)], dtype) for at, dtype in enumerate(given) if dtype)
            if all(takes_type(schema, formal, dtype) for formal, dtype in typed):
                return version
    return 0


def mending_notes(model: ir.Model) -> list[Finding]:
    faults = model.meta.get("mended", ())
    return [Finding("mended-file", "note", "the file is not quite valid, and was corrected", notes=faults)] * bool(
        faults
    )
