"""Which release of ONNX Runtime a model needs. The tables come from the CPU kernels of 1.18 to 1.32."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from requant.graph.nodes import CONTRIB, attribute, name_of, nodes_of
from requant.graph.opset import opset_of
from requant.passes.job import Job
from requant.record import Finding

OLDEST = 18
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
_PACKED_BITS = {8: 22, 2: 24}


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
            yield Need(_PACKED_BITS.get(bits, OLDEST), f"MatMulNBits of {bits} bits", name_of(node))


def report_version(job: Job) -> None:
    """For a lowered model. Its opset and IR version are the input's, and so need no word."""
    if (need := newest_need(job.model)).node:
        message = f"the result needs {need} or newer"
        job.editor.find(Finding("runtime-version", "note", message, need.node, (f"older ones have no {need.cause}",)))
