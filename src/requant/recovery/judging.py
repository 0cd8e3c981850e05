"""Score a result against the model that it came from, in the user's metric."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from requant.accuracy.chance import at_chance
from requant.accuracy.fixed_noise import with_fixed_noise
from requant.accuracy.labels import Labels
from requant.accuracy.metrics import Metric
from requant.accuracy.outputs import fed_back_outputs
from requant.accuracy.scoring import Predictor, labels_by_sample, tally
from requant.compilation import Attempt, Compilation
from requant.decoders.roles import Roles
from requant.execution.executable import Executable, Outputs
from requant.execution.session import Feed
from requant.execution.stepper import reference_session
from requant.graph.save import weight_bytes
from requant.record import Finding, Score
from requant.recovery.other_outputs import OtherOutputs
from requant.samples.samples import Samples
from requant.support.errors import InputError, RunError
from requant.verification.reference import MOST_SAMPLES
from requant.verification.runtime import REFERENCE

_GLANCE, _LARGE = 32, 256 << 20
"""How many samples are scored when nobody asked. With more bytes of weights, only those that were verified are."""
_MOST_KEPT = 256 << 20
"""Bytes of the input model's outputs."""


def as_reference(model: ir.Model) -> Executable:
    return Executable(model, REFERENCE.name, reference_session(with_fixed_noise(model)))


def as_shipped(compilation: Compilation, attempt: Attempt) -> Executable:
    """In the target's runtime. A format that none here loads is scored by the function that it was verified to be."""
    with contextlib.suppress(InputError, RunError):
        if (executable := attempt.artifact.load(compilation.backend.runtime)) is not None:
            steady, runtime = with_fixed_noise(executable.model), compilation.backend.runtime
            return executable if steady is executable.model else Executable(steady, runtime.name, runtime.load(steady))
    assert attempt.baseline is not None
    return as_reference(attempt.baseline.intended)


class Judgement(NamedTuple):
    scores: list[Score]
    """The standard's first, and the result's last."""
    others_db: dict[str, float]
    """What the result keeps of each output that the metric does not read."""
    counted: float
    """How many rows, tokens, pixels or detections stand behind a share."""
    chance: Finding | None
    """If the standard is no better than chance."""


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
        self._tokens, self.fed_back = Roles(model).token_inputs, fed_back_outputs(model)
        self._like = self._original.run(next(iter(samples)))
        self._labels = None if labels is None else labels_by_sample(labels, samples, self._like)

    def judge(self, result: Executable | None, samples: Samples, *, final: bool = False) -> Judgement:
        """With no result, the standard is scored alone."""
        models = {"input": as_reference(self._ruined)} if final and self._ruined else {}
        models |= {"result": result} if result else {}
        predictors = [self._wanted, *map(self._predictor, models.values())]
        standard, unread = "unrounded model" if self._ruined else "input", OtherOutputs()
        (first,), *others = tally(
            predictors, self._metrics, samples, self._labels, self._tokens, self.fed_back, unread.add
        )
        scores = [
            each.score(name, model.runtime, first)
            for (name, model), (each,) in zip(models.items(), others, strict=True)
        ]
        counted, chance = float(first.rows[:, 1].sum()), at_chance(first, self._like, f"the {standard}")
        return Judgement([first.score(standard, REFERENCE.name), *scores], unread.decibels(), counted, chance)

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
        judgement = judge().judge(as_shipped(compilation, attempt), samples, final=True)
        report.scores = judgement.scores
        report.findings += filter(None, [judgement.chance])
