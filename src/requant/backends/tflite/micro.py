"""A TFLite file for microcontrollers, verified in TFLite Micro."""

import math
from collections.abc import Sequence

from requant.backends.backend import Artifact
from requant.backends.tflite.artifact import FlatArtifact, Runner
from requant.backends.tflite.dialect import MICRO, TFLITE
from requant.backends.tflite.model import Model
from requant.backends.tflite.runtimes import litert, tflite_micro
from requant.backends.tflite.serialize import serialize
from requant.backends.tflite.simulate import SIMULATED, run_simulated
from requant.graph.interface import Interface
from requant.grid import Array
from requant.passes.job import Job

_SCRATCH = 8
"""Bytes for each element of a result: a kernel may want an int64 accumulator for each."""


def emit(job: Job, interface: Interface) -> Artifact:
    return FlatArtifact(job, interface, MICRO, runners)


def runners(model: Model, notes: list[str]) -> list[Runner]:
    missing = sorted({operator.kind for operator in model.operators if not MICRO.takes(operator)})
    if missing:
        notes.append(f"TFLite Micro runs the file only once the NPU has taken over its {', '.join(missing)}")
    elif not tflite_micro.is_installed():
        notes.append("TFLite Micro is not installed; the `tflite-micro` extra brings it")
    else:
        return [Runner("tflite-micro", _run)]
    in_litert = Runner("litert", lambda part, feeds: litert.run(serialize(part, TFLITE), feeds), optional=True)
    return [in_litert, Runner("read-back", run_simulated, SIMULATED)]


def _run(model: Model, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    content, held = serialize(model, MICRO), [x for x in model.tensors() if x.data is None]
    counts = [math.prod(map(int, x.shape)) for x in held]
    arena = sum(count * x.dtype.itemsize + 1024 for count, x in zip(counts, held, strict=True))
    return tflite_micro.run(
        content, feeds, len(model.outputs), arena + _SCRATCH * max(counts) + 4 * len(content) + 2**16
    )
