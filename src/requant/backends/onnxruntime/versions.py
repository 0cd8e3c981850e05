"""Which release of ONNX Runtime a model needs. The tables come from the CPU kernels of 1.18 to 1.32."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import Coded, may_end_empty, qoperator
from requant.graph.edit import Edit
from requant.graph.nodes import CONTRIB, attribute, name_of, nodes_of, operand
from requant.graph.opset import opset_of
from requant.grid import UINT8, Grid
from requant.ops.unsigned import ADDS_BYTES, BYTE_SUMS_OPSET, unsign_weights
from requant.passes.job import Job
from requant.record import Finding
from requant.support.installed import onnxruntime_minor
from requant.targets import Target

OLDEST = 18
_OLDEST_SUPPORTED = 22
_OPSETS = {22: 21, 23: 23, 24: 24, 25: 24, 26: 25, 27: 32}
_IR_VERSIONS = {11: 23, 12: 24, 13: 24, 14: 32}
_NARROW = ("int8", "uint8", "int16", "uint16")
_BY_TYPE = {
    **{
        (op, name): 21
        for op in "Add Sub Mul Div Equal Less Greater LessOrEqual GreaterOrEqual".split()
        for name in _NARROW
    },
    **{(op, name): 24 for op in ("Max", "Min") for name in ("int8", "uint8")},
    **{(op, name): 19 for op in ("QuantizeLinear", "DequantizeLinear") for name in ("int4", "uint4")},
    **{("Cast", name): 23 for name in ("int4", "uint4")},
    **{("ArgMin", name): 20 for name in ("int8", "uint8")},
    **{("SpaceToDepth", name): 28 for name in ("int8", "uint8")},
    **{("GatherBlockQuantized", name): 20 for name in ("int4", "uint4")},
    ("GatherBlockQuantized", "uint8"): 22,
    ("DepthToSpace", "uint8"): 21,
    ("DepthToSpace", "int8"): 28,
    ("ConvInteger", "int8"): 24,
    ("Where", "int8"): 31,
    ("MatMulNBits", "float16"): 20,
}
"""By op and the type of an input or output, the minor version that first has a kernel."""
PACKED_BITS = {2: 24, 4: OLDEST, 8: 22}
_ON_FLOATS_TOO = {
    **dict.fromkeys(("Max", "Min", "Where", "DepthToSpace", "SpaceToDepth"), ir.DataType.FLOAT),
    "ArgMin": ir.DataType.INT64,
}
"""The ops that requant moves onto codes, each with the type that it then writes."""


class Need(NamedTuple):
    minor: int
    cause: str
    node: str = ""

    def __str__(self) -> str:
        return f"ONNX Runtime 1.{self.minor}"


def first_with(op: str, type_name: str) -> int:
    return _BY_TYPE.get((op, type_name), OLDEST)


def newest_need(model: ir.Model) -> Need:
    return max(_needs(model), key=lambda need: need.minor)


def _needs(model: ir.Model) -> Iterator[Need]:
    yield Need(_OPSETS.get(min(opset_of(model), max(_OPSETS)), OLDEST), f"opset {opset_of(model)}")
    yield Need(_IR_VERSIONS.get(min(model.ir_version, max(_IR_VERSIONS)), OLDEST), f"IR version {model.ir_version}")
    for node in nodes_of(model, *{f"{domain}{op}" for op, _ in _BY_TYPE for domain in ("", f"{CONTRIB}.")}):
        for dtype in {value.dtype for value in (*node.inputs, *node.outputs) if value is not None and value.dtype}:
            name = dtype.name.lower()
            yield Need(first_with(node.op_type, name), f"{node.op_type} on {name}", name_of(node))
        if node.op_type == "MatMulNBits":
            bits = attribute(node, "bits", 4)
            yield Need(PACKED_BITS.get(bits, OLDEST), f"MatMulNBits of {bits} bits", name_of(node))


def with_oldest_version(target: Target, model: ir.Model) -> Target:
    """A portable result loads wherever its input does, among the releases that requant supports."""
    if not target.portable or target.oldest_version:
        return target
    return replace(target, oldest_version=f"1.{max(_OLDEST_SUPPORTED, newest_need(model).minor)}")


def serves(target: Target, minor: int) -> bool:
    """Whether what came with this release is in the target's oldest, and in the installed one, which verifies."""
    return onnxruntime_minor() >= minor and _target_has(target, minor)


def _target_has(target: Target, minor: int) -> bool:
    return not target.oldest_version or int(target.oldest_version.split(".")[1]) >= minor


def serve_oldest(edit: Edit, job: Job) -> None:
    """For a lowered model. What the oldest release cannot do on narrow integers, it does on wide ones."""
    for node in nodes_of(edit.model, *_ON_FLOATS_TOO, "ConvInteger"):
        narrow = {
            index: value
            for index, value in enumerate(node.inputs)
            if value and value.dtype and not serves(job.target, first_with(node.op_type, value.dtype.name.lower()))
        }
        if node.op_type == "ConvInteger":
            if list(narrow)[:1] == [1]:
                permit_byte_sums(edit.model, job.target)
                unsign_weights(edit, node)
        elif narrow and _takes_saturating_sums(job, node):
            _compare_by_saturating(edit, job, node)
        elif narrow:
            at, result = edit.at(node), node.outputs[0]
            inputs = [at.Cast(v, to=ir.DataType.FLOAT, like=v) if i in narrow else v for i, v in enumerate(node.inputs)]
            wide = at[node.op_type](*inputs, like=result, dtype=_ON_FLOATS_TOO[node.op_type], **node.attributes)
            _put_in_place(edit, node, at.cast(wide, result.dtype))


def _takes_saturating_sums(job: Job, node: ir.Node) -> bool:
    if node.op_type not in ("Max", "Min") or len(node.inputs) != 2 or job.editor.options.standard_ops:
        return False
    return node.outputs[0].dtype == ir.DataType.UINT8 and not any(may_end_empty(operand(node, at)) for at in (0, 1))


def _compare_by_saturating(edit: Edit, job: Job, node: ir.Node) -> None:
    """With d = a - b cut off at zero, the maximum is b + d and the minimum a - d. Floats take twice as long."""
    at, (first, second) = edit.at(node, like=node.outputs[0]), (operand(node, index) for index in (0, 1))
    plus, minus = Grid.of(UINT8, 1.0), Grid.of(UINT8, -1.0)
    excess = qoperator(at, "QLinearAdd", [Coded(first, plus), Coded(second, minus)], plus)
    base, sign, op = (second, plus, "Add") if node.op_type == "Max" else (first, minus, "Sub")
    if permit_byte_sums(edit.model, job.target):
        _put_in_place(edit, node, at[op](base, excess))
    else:
        _put_in_place(edit, node, qoperator(at, "QLinearAdd", [Coded(base, plus), Coded(excess, sign)], plus))


def _put_in_place(edit: Edit, node: ir.Node, new: ir.Value) -> None:
    new.shape = node.outputs[0].shape
    new.meta.update(node.outputs[0].meta)
    edit.rebuild(node, new)


def permit_byte_sums(model: ir.Model, target: Target) -> bool:
    """Make Add and Sub of uint8 tensors available, if the target has them. Opset 14 brought them, and changed the
    meaning of nothing but BatchNormalization's outputs for training."""
    model.meta[ADDS_BYTES] = available = serves(target, first_with("Add", "uint8"))
    just_short = available and opset_of(model) == BYTE_SUMS_OPSET - 1 and not model.functions
    if just_short and all(len(node.outputs) == 1 for node in nodes_of(model, "BatchNormalization")):
        model.opset_imports[""] = BYTE_SUMS_OPSET
    return available and opset_of(model) >= BYTE_SUMS_OPSET


def report_version(job: Job) -> None:
    """For a lowered model. Its opset and IR version are the input's, and so need no word unless they are too new."""
    need = newest_need(job.model)
    message, notes = f"the result needs {need} or newer", (f"older ones have no {need.cause}",)
    if not serves(job.target, need.minor):
        if _target_has(job.target, need.minor):
            message += f", and 1.{onnxruntime_minor()} is installed"
        else:
            message += f", and {job.target.name} asks for {job.target.oldest_version}"
        job.editor.find(Finding("runtime-version", "error", message, need.node, notes, "export the model without it"))
    elif need.node and not (job.target.portable and need.minor <= _OLDEST_SUPPORTED):
        job.editor.find(Finding("runtime-version", "note", message, need.node, notes))
