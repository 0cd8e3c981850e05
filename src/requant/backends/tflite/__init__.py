"""TFLite and Circle share one writer: a model whose tensors carry their grids, and the way to it."""

from collections.abc import Mapping
from typing import ClassVar

from requant.backends.backend import Backend
from requant.backends.tflite.activations import join_activations, unround_activations
from requant.passes.decompose import decompose
from requant.passes.job import Job
from requant.passes.legalize.moves import move_real_values
from requant.passes.manager import Hook, Pass, Step


def _decompose(job: Job) -> None:
    from requant.backends.tflite.translate import has_no_translation  # the writer is imported only when asked for

    decompose(job, has_no_translation)


class TFLite(Backend):
    format, reads_qdq = "tflite", False
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (_decompose, move_real_values, Pass(unround_activations, lossy=True), join_activations),
        Hook.FOLDED: _decompose,
    }


class Circle(TFLite):
    format = "circle"


class TFLiteMicro(TFLite):
    writer = "tflite.micro"


class EthosU(TFLite):
    writer = "tflite.ethos_u"
