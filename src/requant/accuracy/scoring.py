"""Score models side by side, one sample at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from requant.accuracy.labels import Labels
from requant.accuracy.metrics import Metric, fitting_metric
from requant.accuracy.outputs import Run, class_scores, holds_classes, main_name
from requant.decoders.roles import TokenInputs
from requant.execution.executable import Outputs
from requant.execution.session import Feed
from requant.grid import Array
from requant.record import Score
from requant.samples.samples import Samples
from requant.samples.streams import on_own_state
from requant.support import progress
from requant.support.errors import InputError

Predictor = Callable[[int, Feed], Outputs]
"""From a sample's position and feed to outputs, under the first model's names and in its layout."""


@dataclass
class Tally:
    """What one metric has counted for one model."""

    metric: Metric
    parts: list[Array] = field(default_factory=list)

    @property
    def rows(self) -> Array:
        return np.concatenate(self.parts)

    def value(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.metric.figure(self.rows.sum(0)))

    def error_against(self, other: "Tally") -> float | None:
        """The standard error of the difference: a jackknife that leaves the same row out of both."""
        ours, theirs = self._without_each(), other._without_each()
        if ours.shape != theirs.shape or len(ours) < 2:
            return None
        # Against a model that is identical to itself, the figure's own error is all there is.
        differences = ours - (theirs if np.isfinite(theirs).all() else 0)
        return float(np.sqrt((len(ours) - 1) * differences.var())) if np.isfinite(differences).all() else None

    def score(self, model: str, runtime: str, first: "Tally | None" = None) -> Score:
        score = Score(model, runtime, self.metric.name, self.metric.unit, self.value(), len(self.rows))
        if first is None:
            return score
        difference = score.value - first.value() if math.isfinite(first.value()) else None
        return replace(score, difference=difference, error=self.error_against(first))

    def _without_each(self) -> Array:
        with np.errstate(all="ignore"):
            return self.metric.figure((rows := self.rows).sum(0) - rows)


def tally(
    predictors: Sequence[Predictor],
    metrics: Sequence[Metric],
    samples: Samples,
    labels: Mapping[int, Array] | None,
    tokens: TokenInputs,
    fed_back: frozenset[str] = frozenset(),
    watch: Callable[[Run, Metric], None] = lambda run, metric: None,
) -> list[list[Tally]]:
    """By model, and then by metric. With no metrics, the one that fits the first model's outputs is taken.
    `watch` sees each run of the last model, with the first metric."""
    tallies: list[list[Tally]] = []
    predictors = list(map(on_own_state, predictors))
    for done, (position, feed) in enumerate(zip(samples.positions, samples, strict=True)):
        progress.step(f"scoring sample {done + 1} of {len(samples)}")
        images = len(samples.files_of(position))
        outputs = [_first_rows(predict(position, feed), images, feed) for predict in predictors]
        truth = None if labels is None else labels[position]
        runs = [Run(feed, each, outputs[0], truth, tokens, fed_back) for each in outputs]
        tallies = tallies or [[Tally(metric) for metric in metrics or [fitting_metric(runs[0])]] for _ in runs]
        for run, own in zip(runs, tallies, strict=True):
            for each in own:
                each.parts.append(each.metric.tally(run))
        watch(runs[-1], tallies[0][0].metric)
    return tallies


def _first_rows(outputs: Outputs, images: int, feed: Feed) -> Outputs:
    """Without the rows that only fill up the last batch of images."""
    batch = next(iter(feed.values())) if images else None
    if batch is None or batch.ndim < 4 or len(batch) == images:
        return outputs
    return {name: array[:images] if array.shape[:1] == batch.shape[:1] else array for name, array in outputs.items()}


def labels_by_sample(labels: Labels, samples: Samples, first: Outputs) -> dict[int, Array]:
    """`first` is what the model makes of the first sample."""
    output = first[main_name(first)]
    if (
        labels.names
        and output.size
        and not holds_classes(output)
        and (width := max(class_scores(output).shape[-1], 2)) != labels.names
    ):
        message = f"the labels name {labels.names} classes, and the model has {width}, so their numbers are not known"
        raise InputError(message, "give each class its number, in a CSV of `file,label` or as its folder's name")
    counts = [len(samples.files_of(position)) for position in samples.positions]
    counts = counts if all(counts) else list(_row_counts(samples, output))
    if sum(counts) != len(labels.values):
        raise InputError(f"there are {len(labels.values)} labels for {sum(counts)} samples", "give one for each")
    return dict(zip(samples.positions, np.split(labels.values, np.cumsum(counts)[:-1]), strict=True))


def _row_counts(samples: Samples, output: Array) -> Iterator[int]:
    """A model has a batch axis if its output begins with the size that an input does."""
    batched = None
    for feed in samples:
        batched = batched or [name for name, array in feed.items() if array.shape[:1] == output.shape[:1] != ()] or [""]
        yield len(feed[batched[0]]) if batched[0] else 1
