"""A TFLite file for microcontrollers, verified in TFLite Micro."""

import math
from collections.abc import Sequence

from requant.backends.backend import Artifact
from requant.backends.tflite.artifact import FlatArtifact, Runner
from requant.backends.tflite.dialect import MICRO, TFLITE
from requant.backends.tflite.runtimes import litert, tflite_micro
from requant.backends.tflite.serialize import serialize
from requant.graph.interface import Interface
from requant.grid import Array
from requant.passes.job import Job
from requant.program.ir import Program

_SCRATCH = 8
"""Bytes for each element of a result: a kernel may want an int64 accumulator for each."""


def emit(job: Job, interface: Interface) -> Artifact:
    return FlatArtifact(job, interface, MICRO, runners)


def runners(program: Program, notes: list[str]) -> list[Runner]:
    missing = sorted({MICRO.name_of(operator.kind) for operator in program.operators if not MICRO.takes(operator)})
    if missing:
        notes.append(f"TFLite Micro runs the file only once the NPU has taken over its {', '.join(missing)}")
    elif not tflite_micro.is_installed():
        notes.append("TFLite Micro is not installed; the `tflite-micro` extra brings it")
    else:
        return [Runner("tflite-micro", _run)]
    in_litert = Runner("litert", lambda part, feeds: litert.run(serialize(part, TFLITE), feeds), optional=True)
    return [in_litert]


def _run(program: Program, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    content, held = serialize(program, MICRO), [x for x in program.tensors() if not x.is_constant]
    counts = [math.prod(map(int, x.shape)) for x in held]
    arena = sum(count * x.dtype.itemsize + 1024 for count, x in zip(counts, held, strict=True))
    return tflite_micro.run(
        content, feeds, len(program.outputs), arena + _SCRATCH * max(counts) + 4 * len(content) + 2**16
    )
