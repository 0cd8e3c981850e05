"""A Circle file. It is verified in onert where that can run it, and else in the interpreter."""

from collections.abc import Callable, Sequence
from functools import partial

from requant.backends.backend import Artifact
from requant.backends.tflite.artifact import FlatArtifact, Runner, kept_for
from requant.backends.tflite.dialect import CIRCLE
from requant.backends.tflite.runtimes import onert
from requant.backends.tflite.serialize import serialize
from requant.graph.interface import Interface
from requant.grid import Array
from requant.passes.job import Job
from requant.program.ir import FLOAT, Operator, Program, Tensor
from requant.program.ops import LAYERS, Kind

_MIXED = ("int16", "int8")


def emit(job: Job, interface: Interface) -> Artifact:
    return FlatArtifact(job, interface, CIRCLE, _runners)


def _runners(program: Program, notes: list[str]) -> list[Runner]:
    runners = []
    if any(
        op.kind in LAYERS and (op.outputs[0].dtype.name, op.inputs[1].dtype.name) == _MIXED for op in program.operators
    ):
        notes.append("ONE's own tools refuse int16 activations with int8 weights; `--target circle-int16` suits them")
    obstacle = next(filter(None, map(_beyond_onert, program.operators)), None)
    if not onert.is_installed():
        notes.append("onert is not installed; the `onert` extra brings it")
    elif obstacle is not None:
        notes.append(f"onert cannot run the model: it has no {obstacle}")
    else:
        runners.append(Runner("onert", partial(_run_in_onert, kept_for(program, _with_float_ports)), optional=True))
    return runners


def _with_float_ports(program: Program) -> bytes:
    """onert's Python binding cannot feed codes, so they cross as the floats that they stand for."""
    inputs, outputs = ([_real(x) for x in ports] for ports in (program.inputs, program.outputs))
    operators = [
        *(Operator([real], [x], Kind.QUANTIZE) for real, x in zip(inputs, program.inputs, strict=True) if x.grid),
        *program.operators,
        *(Operator([x], [real], Kind.DEQUANTIZE) for real, x in zip(outputs, program.outputs, strict=True) if x.grid),
    ]
    return serialize(Program(inputs, outputs, operators), CIRCLE)


def _run_in_onert(
    write: Callable[[Program], bytes], program: Program, feeds: Sequence[Sequence[Array]]
) -> list[list[Array]]:
    fed = [[x.grid.dequantize(a) if x.grid else a for x, a in zip(program.inputs, feed, strict=True)] for feed in feeds]
    rows = onert.run(write(program), fed)
    return [[x.grid.quantize(a) if x.grid else a for x, a in zip(program.outputs, row, strict=True)] for row in rows]


def _real(x: Tensor) -> Tensor:
    return x if x.grid is None else Tensor(x.name, FLOAT, x.shape)


def _beyond_onert(operator: Operator) -> str | None:
    """What onert is known to lack, or to get wrong without a word."""
    coded = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor.grid is not None]
    if other := next((x.dtype.name for x in coded if x.dtype.name not in ("uint8", "int32")), None):
        return f"full set of {other} kernels"
    return None
