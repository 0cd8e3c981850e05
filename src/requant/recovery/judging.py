"""Score a result against the model that it came from, in the user's metric."""

import contextlib
from collections.abc import Callable, Sequence

import onnx_ir as ir

from requant.accuracy.labels import Labels
from requant.accuracy.metrics import Metric
from requant.accuracy.scoring import Predictor, labels_by_sample, tally
from requant.compilation import Attempt, Compilation
from requant.decoders.roles import Roles
from requant.execution.executable import Executable, Outputs
from requant.execution.session import Feed
from requant.execution.stepper import reference_session
from requant.graph.save import weight_bytes
from requant.record import Score
from requant.samples.samples import Samples
from requant.support.errors import InputError, RunError
from requant.verification.reference import MOST_SAMPLES
from requant.verification.runtime import REFERENCE

_GLANCE, _LARGE = 32, 256 << 20
"""How many samples are scored when nobody asked. With more bytes of weights, only those that were verified are."""
_MOST_KEPT = 256 << 20
"""Bytes of the input model's outputs."""


def as_reference(model: ir.Model) -> Executable:
    return Executable(model, REFERENCE.name, reference_session(model))


def as_shipped(compilation: Compilation, attempt: Attempt) -> Executable:
    """In the target's runtime. A format that none here loads is scored by the function that it was verified to be."""
    with contextlib.suppress(InputError, RunError):
        if (executable := attempt.artifact.load(compilation.backend.runtime)) is not None:
            return executable
    assert attempt.baseline is not None
    return as_reference(attempt.baseline.intended)


class Judge:
    """With no metric, it takes the one that fits the outputs. After a repair, `model` is the unrounded one, and the
    `ruined` input is scored beside the result."""

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        metric: Metric | None,
        labels: Labels | None,
        ruined: ir.Model | None = None,
    ) -> None:
        self._metrics: Sequence[Metric] = [metric] if metric else []
        self._original, self._ruined, self._kept = as_reference(model), ruined, dict[int, Outputs]()
        self._tokens = Roles(model).token_inputs
        self._like = self._original.run(next(iter(samples)))
        self._labels = None if labels is None else labels_by_sample(labels, samples, self._like)

    def scores(self, result: Executable, samples: Samples, *, final: bool = False) -> list[Score]:
        """The standard's first, and the result's last."""
        models = {"input": as_reference(self._ruined)} if final and self._ruined else {}
        models["result"] = result
        predictors = [self._wanted, *map(self._predictor, models.values())]
        (first,), *others = tally(predictors, self._metrics, samples, self._labels, self._tokens)
        return [
            first.score("unrounded model" if self._ruined else "input", REFERENCE.name),
            *(
                each.score(name, model.runtime, first)
                for (name, model), (each,) in zip(models.items(), others, strict=True)
            ),
        ]

    def _wanted(self, position: int, feed: Feed) -> Outputs:
        outputs = self._kept.get(position) or self._original.run(feed)
        if (len(self._kept) + 1) * sum(array.nbytes for array in outputs.values()) < _MOST_KEPT:
            self._kept[position] = outputs
        return outputs

    def _predictor(self, result: Executable) -> Predictor:
        return lambda position, feed: result.run(result.fitted(feed) or feed, self._like)


def add_scores(compilation: Compilation, attempt: Attempt, judge: Callable[[], Judge], *, asked: bool) -> None:
    """A metric that was asked for is taken on all the samples. One that was not must never stop the run."""
    samples, report = compilation.samples, attempt.report
    if samples is None or not report.verification.passed:
        return
    with contextlib.suppress(*(() if asked else (InputError, RunError))):
        samples = (
            samples
            if asked
            else samples.at_most(MOST_SAMPLES if weight_bytes(compilation.original) > _LARGE else _GLANCE)
        )
        report.scores = judge().scores(as_shipped(compilation, attempt), samples, final=True)
