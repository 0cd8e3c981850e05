"""A TFLite file, verified in LiteRT."""

from requant.backends.backend import Artifact
from requant.backends.tflite.artifact import FlatArtifact, Runner, kept_for
from requant.backends.tflite.dialect import TFLITE
from requant.backends.tflite.runtimes import litert
from requant.backends.tflite.serialize import serialize
from requant.graph.interface import Interface
from requant.passes.job import Job
from requant.program.ir import Program


def emit(job: Job, interface: Interface) -> Artifact:
    return FlatArtifact(job, interface, TFLITE, _runners)


def _runners(program: Program, notes: list[str]) -> list[Runner]:
    write = kept_for(program, lambda part: serialize(part, TFLITE))
    return [Runner("litert", lambda part, feeds: litert.run(write(part), feeds))]
