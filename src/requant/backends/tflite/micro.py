"""A TFLite file for microcontrollers, verified in TFLite Micro."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from requant.backends.backend import Artifact
from requant.backends.tflite.artifact import FlatArtifact, Runner, kept_for
from requant.backends.tflite.dialect import MICRO, TFLITE, Dialect
from requant.backends.tflite.encoding import encode
from requant.backends.tflite.runtimes import litert, tflite_micro
from requant.backends.tflite.serialize import serialize
from requant.graph.interface import Interface
from requant.grid import Array
from requant.passes.job import Job
from requant.program.footprint import peak_bytes, port_layouts
from requant.program.ir import Program
from requant.record import Footprint, Verification
from requant.verification.baseline import Baseline

_NAME = "tflite-micro"
_SCRATCH = 8
"""Bytes for each element of a result: a kernel may want an int64 accumulator for each."""


def emit(job: Job, interface: Interface) -> Artifact:
    return MicroArtifact(job, interface, MICRO)


class MicroArtifact(FlatArtifact):
    def __init__(self, job: Job, interface: Interface, dialect: Dialect) -> None:
        super().__init__(job, interface, dialect, runners)
        program = self._lowered.program
        constants = sum(x.size * x.dtype.itemsize for x in program.tensors() if x.is_constant)
        names = tuple(sorted({operator.kind for operator in encode(program, dialect).operators}))
        job.editor.report.footprint = Footprint(
            constants, peak_bytes(program), list(port_layouts(program)), None, names
        )

    def verify(self, baseline: Baseline) -> Verification:
        record, report = super().verify(baseline), self._job.editor.report
        if record.passed and record.runtime == _NAME and not self._dialect.for_npu and report.footprint:
            bounds = report.footprint.workspace_bytes, _ample_arena(self._lowered.program, self.model)
            report.footprint = replace(report.footprint, arena_bytes=tflite_micro.least_arena(self.model, *bounds))
        return record


def runners(program: Program, notes: list[str]) -> list[Runner]:
    missing = sorted({MICRO.name_of(operator.kind) for operator in program.operators if not MICRO.takes(operator)})
    if missing:
        notes.append(f"TFLite Micro runs the file only once the NPU has taken over its {', '.join(missing)}")
    elif not tflite_micro.is_installed():
        notes.append("TFLite Micro is not installed; the `tflite-micro` extra brings it")
    else:
        return [Runner(_NAME, partial(_run, kept_for(program, lambda part: serialize(part, MICRO))))]
    write = kept_for(program, lambda part: serialize(part, TFLITE))
    in_litert = Runner("litert", lambda part, feeds: litert.run(write(part), feeds), optional=True)
    return [in_litert]


def _run(write: Callable[[Program], bytes], program: Program, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    content = write(program)
    return tflite_micro.run(content, feeds, len(program.outputs), _ample_arena(program, content))


def _ample_arena(program: Program, content: bytes) -> int:
    held = [x for x in program.tensors() if not x.is_constant]
    counts = [math.prod(map(int, x.shape)) for x in held]
    arena = sum(count * x.dtype.itemsize + 1024 for count, x in zip(counts, held, strict=True))
    return arena + _SCRATCH * max(counts) + 4 * len(content) + 2**16
