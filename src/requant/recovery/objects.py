"""Judge a detector by the objects that it finds. Its anchors' scores are noisy even when it is healthy."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from requant.accuracy.detector_outputs import layout_of, look_like_detections
from requant.accuracy.metrics import METRICS, compared_images
from requant.accuracy.outputs import Run
from requant.execution.executable import Outputs
from requant.execution.session import Feed
from requant.recovery.judging import as_reference
from requant.recovery.other_outputs import OtherOutputs
from requant.support.errors import InputError

_LEAST_SIGNAL = 1.0
"""Squared scores: one sure object, or four doubtful ones. With less, a single stray box would count as ruin."""


class ObjectNoise:
    """Noise over signal in the scores and shapes of the objects that a reference finds."""

    def __init__(self, feeds: Sequence[Feed], wants: Sequence[Outputs], others_weight: float) -> None:
        """The noise of an output that is no part of the detections counts `others_weight` times."""
        self._feeds, self._wants, self._others_weight = feeds, wants, others_weight
        self.has_objects = _sums(map(Run, feeds, wants, wants))[1] >= _LEAST_SIGNAL

    @staticmethod
    def of(reference: ir.Model, feeds: Sequence[Feed], others_weight: float) -> "ObjectNoise | None":
        """None unless the model is a detector."""
        run = as_reference(reference).run
        try:
            first = run(feeds[0])
        except InputError:  # an output is no tensor
            return None
        if not look_like_detections(first, feeds[0]):
            return None
        wants = [first, *map(run, feeds[1:])]
        return ObjectNoise(feeds, wants, others_weight) if all(map(layout_of, wants, feeds)) else None

    def __call__(self, model: ir.Model) -> float:
        gots = map(as_reference(model).run, self._feeds, self._wants)
        runs, others = list(map(Run, self._feeds, gots, self._wants)), OtherOutputs()
        for run in runs:
            others.add(run, METRICS["detections"])
        noise, signal = _sums(runs)
        return max(noise / max(signal, _LEAST_SIGNAL), self._others_weight * others.worst_noise())


def _sums(runs: Iterable[Run]) -> tuple[float, float]:
    noise, signal = np.sum([(0, 0), *(image.noise() for run in runs for image in compared_images(run))], 0)
    return float(noise), float(signal)
