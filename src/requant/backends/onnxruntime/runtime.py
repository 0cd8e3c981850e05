"""ONNX Runtime with its optimizer on."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from requant.backends.onnxruntime.overflow import overflow_of
from requant.execution import ort
from requant.execution.executable import Executable
from requant.graph.nodes import producer_of, readers
from requant.targets import Target
from requant.verification.runtime import Runtime


def _fuses_pair(codes: ir.Value) -> bool:
    """ONNX Runtime fuses int8 only after turning a Q and its one DQ into uint8, and merges a DQ and a Q only if a DQ
    follows."""
    if any(node.op_type == "DequantizeLinear" for node in producer_of(codes).predecessors()):
        return True
    after = codes.consumers()
    return codes.dtype == ir.DataType.INT8 and len(after) == 1 and len(readers(after[0].outputs[0])) < 2


_ON_THIS_CPU = Runtime(
    "onnxruntime",
    ort.load_optimized,
    fuses_pair=_fuses_pair,
    timed=True,
    takes_empty=True,
    threaded=True,
    has_reference_kernels=True,
    load_file=ort.load_file,
)


def runtime(target: Target | None) -> Runtime:
    """A runtime that gives the results of the target's CPU, whichever CPU this is."""
    if target is None or target.portable:
        return _ON_THIS_CPU
    return replace(_ON_THIS_CPU, load=partial(ort.load_optimized, without=~overflow_of(target)))


def load(path: Path, like: ir.Model, threads: int) -> Executable:
    return Executable(like, _ON_THIS_CPU.name, ort.load_file(path, threads))
