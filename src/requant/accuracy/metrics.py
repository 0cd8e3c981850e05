"""The metrics. Each tallies a few sums for each row of a batch, and makes its figure from their totals."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from requant.accuracy import MetricSource
from requant.accuracy.detections import Comparison
from requant.accuracy.detector_outputs import Layout, layout_of, look_like_detections
from requant.accuracy.outputs import (
    Run,
    are_probabilities,
    class_scores,
    divergences,
    holds_classes,
    log_probabilities,
    main_name,
    token_ids,
    token_mask,
    with_both_classes,
)
from requant.execution.metrics import differences
from requant.grid import Array
from requant.record import Unit
from requant.support.errors import InputError, unknown_name
from requant.support.importing import imported


def _ratio(sums: Array) -> Array:
    return np.asarray(sums[..., 0] / sums[..., 1])


def _worst_ratio(sign: int, sums: Array) -> Array:
    """From a sum and a count for each output. One with no count is left out."""
    return np.asarray(sign * np.fmin.reduce(sign * sums[..., ::2] / sums[..., 1::2], -1))


def _every_output(run: Run) -> Collection[str]:
    return run.reference


def _main_output(run: Run) -> Collection[str]:
    return [main_name(run.reference)]


@dataclass(frozen=True)
class Metric:
    name: str
    tally: Callable[[Run], Array]
    """Rows by sums."""
    figure: Callable[[Array], Array] = _ratio
    """From totals on the last axis."""
    unit: Unit = "number"
    sign: int = 1
    """-1 where less is better."""
    compares: bool = True
    """Whether it needs the first model's outputs."""
    reads: Callable[[Run], Collection[str]] = _every_output
    """The outputs that it judges."""


def _summed(values: Array, counted: Array | None = None) -> Array:
    """From rows by places."""
    counted = np.ones(values.shape, bool) if counted is None else counted
    return np.stack([np.where(counted, values, 0).sum(1, dtype=np.float64), counted.sum(1)], 1)


def _picked(output: Array, like: Array) -> Array:
    if holds_classes(output):
        return output.reshape(len(output) if output.ndim else 1, -1)
    return np.asarray(with_both_classes(class_scores(output), like).argmax(-1))


def _next_tokens(run: Run, scores: Array, metric: str) -> tuple[Array, Array, Array]:
    """The scores for each next token, that token, and whether it counts."""
    ids, mask = token_ids(run.inputs, run.tokens, scores), token_mask(run.inputs, run.tokens, scores)
    if ids is None or mask is None or not 0 <= ids.min(initial=0) <= ids.max(initial=0) < scores.shape[-1]:
        if metric == "perplexity":
            remedy = "it needs token ids as an input, and a score for each word at each position as the first output"
            raise InputError("`perplexity` does not fit this model", remedy)
        raise InputError(f"`{metric}` needs labels", "give `--labels FILE`, or one subfolder of images per class")
    return scores[:, :-1], ids[:, 1:], mask[:, 1:] & mask[:, :-1]


def _own_output(run: Run, metric: str) -> Array:
    return replace(run, reference=run.outputs).main(metric)[1]


def _top(k: int, run: Run) -> Array:
    output, metric = _own_output(run, f"top{k}"), f"top{k}"
    if run.labels is None:
        scores, labels, counted = _next_tokens(run, output, metric)
    else:
        scores = _picked(output, output)[..., None] if holds_classes(output) else class_scores(output)
        scores = scores if holds_classes(output) else with_both_classes(scores, scores)
        labels = _class_numbers(run.labels, scores)
        counted = labels >= 0  # as in training, a negative label leaves its place out
        if holds_classes(output):
            if k > 1:
                raise InputError(f"`{metric}` needs scores, and the model gives a class", "use `top1`")
            return _summed(scores[..., 0] == labels, counted)
        if labels.max(initial=0) >= scores.shape[-1]:
            message = f"a label is {labels.max()}, but the model has {scores.shape[-1]} classes"
            raise InputError(message, "labels count from 0")
    own = np.take_along_axis(scores, labels.clip(0)[..., None], -1)
    # Ties are common on a grid. They go to the first class, as with argmax.
    ahead = ~(scores <= own) | ((scores == own) & (np.arange(scores.shape[-1]) < labels[..., None]))
    return _summed(ahead.sum(-1) < k, counted)


def _class_numbers(labels: Array, scores: Array) -> Array:
    if labels.size == scores.size and scores.shape[-1] > 1:  # one-hot
        return np.asarray(labels.reshape(scores.shape).argmax(-1))
    if labels.size != scores[..., 0].size or (labels != np.rint(labels)).any():
        message = f"the labels of a sample, {list(labels.shape)}, are not one whole number for each row of scores"
        raise InputError(message, "check the shape and the values of the labels")
    return labels.reshape(scores.shape[:2]).astype(np.int64)


def _perplexity(run: Run) -> Array:
    scores, tokens, counted = _next_tokens(run, _own_output(run, "perplexity"), "perplexity")
    logs = log_probabilities(scores, normalized=are_probabilities(scores))
    return _summed(-np.take_along_axis(logs, tokens[..., None], -1)[..., 0], counted)


def _agreement(run: Run) -> Array:
    want, got = run.main("agreement")
    return _summed(_picked(want, want) == _picked(got, want), token_mask(run.inputs, run.tokens, want))


def _kl(run: Run) -> Array:
    want, got = run.main("kl")
    return _summed(divergences(class_scores(want), class_scores(got)), token_mask(run.inputs, run.tokens, want))


def _cosine(run: Run) -> Array:
    want, got = (np.nan_to_num(np.atleast_2d(each).astype(np.float32)) for each in run.main("cosine"))
    if (mask := token_mask(run.inputs, run.tokens, want)) is not None:
        want, got = ((each * mask[..., None]).sum(1, dtype=np.float64) for each in (want, got))
    a, b = (each.reshape(len(each), -1).astype(np.float64) for each in (want, got))
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return _summed(np.where((a == b).all(1), 1.0, (a * b).sum(1) / lengths.clip(1e-300))[:, None])


def _of_each_output(
    name: str, tally: Callable[[Run], Array], suits: Callable[[Run, str], bool], unit: Unit = "number", sign: int = 1
) -> Metric:
    """A metric that is taken on the main output and on each other that it `suits`. Its figure is the worst one's."""

    def reads(run: Run) -> list[str]:
        main = main_name(run.reference)
        others = (x for x, want in run.reference.items() if want.dtype.kind in "fiub" and want.size and x != main)
        return [main, *(x for x in others if x not in run.fed_back and _has_one_shape(run, x) and suits(run, x))]

    def tally_each(run: Run) -> Array:
        sums = {output: tally(run.only(output)) for output in reads(run)}
        rows = len(sums[main_name(run.reference)])
        columns = (sums.get(output, np.zeros((rows, 2))) for output in run.reference if output not in run.fed_back)
        shared = [each if len(each) == rows else np.tile(each.sum(0) / rows, (rows, 1)) for each in columns]
        return np.hstack(shared) if shared else sums[main_name(run.reference)]

    return Metric(name, tally_each, partial(_worst_ratio, sign), unit, sign, reads=reads)


def _has_one_shape(run: Run, output: str) -> bool:
    return run.reference[output].shape == run.outputs[output].shape


def _holds_vectors(run: Run, output: str) -> bool:
    want = np.atleast_2d(run.reference[output])
    return not holds_classes(want) and want[0].size > 1


def _holds_scores(run: Run, output: str) -> bool:
    """Where nothing shows what an output holds, it is taken for a second head if it is laid out as the main one is."""
    want, main = run.reference[output], run.reference[main_name(run.reference)]
    if holds_classes(want):
        return False
    fitting = fitting_metric(run.only(output)).name
    is_twin = want.shape[:-1] == main.shape[:-1] and class_scores(want).shape[-1] > 1
    return fitting == "agreement" or (fitting == "sqnr" and is_twin)


def _picks_classes(run: Run, output: str) -> bool:
    return holds_classes(run.reference[output]) or _holds_scores(run, output)


def _detector_layout(run: Run) -> Layout:
    if (layout := layout_of(run.reference, run.inputs)) is None:
        remedy = "give your own metric as `--metric module:function`; requant's docs/accuracy.md lists what is read"
        raise InputError("`detections` finds no boxes and scores in the outputs", remedy)
    return layout


def compared_images(run: Run) -> Iterator[Comparison]:
    layout = _detector_layout(run)
    for want, got in zip(layout.candidates(run.reference), layout.candidates(run.outputs), strict=True):
        yield Comparison(want, got, layout.image)


def _detections(run: Run) -> Array:
    return np.array([image.matches() for image in compared_images(run)], np.float64).reshape(-1, 2)


def _powers(run: Run) -> Array:
    """Signal and noise of each output."""
    sums: list[float] = []
    for name, want in run.reference.items():
        if want.dtype.kind in "fiub":
            got, signal = run.outputs[name], np.square(want[np.isfinite(want)], dtype=np.float64).sum()
            sums += [signal, np.square(differences(want, got)).sum() if want.shape == got.shape else signal]
    if not sums:
        raise InputError("`sqnr` needs numbers, and no output holds any", "give `--metric module:function`")
    return np.array([sums])


def _worst_decibels(sums: Array) -> Array:
    signal, noise = sums[..., ::2], sums[..., 1::2]
    return np.asarray(np.where(noise > 0, 10 * np.log10(signal / noise), np.inf).min(-1))


METRICS = {
    metric.name: metric
    for metric in (
        Metric("top1", partial(_top, 1), unit="share", compares=False, reads=_main_output),
        Metric("top5", partial(_top, 5), unit="share", compares=False, reads=_main_output),
        Metric("perplexity", _perplexity, lambda x: np.exp(_ratio(x)), sign=-1, compares=False, reads=_main_output),
        _of_each_output("agreement", _agreement, _picks_classes, "share"),
        _of_each_output("cosine", _cosine, _holds_vectors),
        _of_each_output("kl", _kl, _holds_scores, sign=-1),
        Metric("detections", _detections, unit="share", reads=lambda run: _detector_layout(run).outputs),
        Metric("sqnr", _powers, _worst_decibels, unit="dB"),
    )
}


def find_metric(source: MetricSource) -> Metric:
    if not callable(source) and ":" not in source:
        if source not in METRICS:
            raise unknown_name("metric", source, [*METRICS, "module:function"])
        return METRICS[source]
    name = source if isinstance(source, str) else getattr(source, "__name__", "metric")
    return Metric(name, partial(_users_own, name, source if callable(source) else imported(source, "metric")))


def _users_own(name: str, function: Callable[..., Any], run: Run) -> Array:
    remedy = "it takes (outputs, reference, inputs, labels), and gives a number or one for each row"
    try:
        values = np.asarray(function(run.outputs, run.reference, run.inputs, run.labels), np.float64)
    except Exception as error:  # whatever the user's function raises
        raise InputError(f"the metric `{name}` failed: {type(error).__name__}: {error}", remedy) from error
    if not np.isfinite(values).all():
        raise InputError(f"the metric `{name}` gave no finite number", remedy)
    return _summed(values.reshape(-1, 1))


def fitting_metric(run: Run) -> Metric:
    """The one that needs no labels and suits what the reference's outputs look like."""
    if look_like_detections(run.reference, run.inputs):
        return METRICS["detections"]
    want = run.reference[name := main_name(run.reference)]
    if want.dtype.kind not in "fiub" or not want.size:
        return METRICS["sqnr"]
    if holds_classes(want) or re.search("logit|prob|class|label", name.lower()):
        return METRICS["agreement"]
    _, places, classes = (scores := class_scores(want).astype(np.float64)).shape
    if classes > 1 and are_probabilities(scores):
        return METRICS["agreement"]
    has_unit_length = np.allclose(np.linalg.norm(scores, axis=-1), 1, 0.05)
    if (
        has_unit_length
        or token_mask(run.inputs, run.tokens, want) is not None
        or re.search("embed|hidden|feature|pool", name.lower())
    ):
        return METRICS["cosine"]
    sees_images = any(array.ndim == 4 for array in run.inputs.values())
    return METRICS["agreement" if sees_images and places == 1 < classes else "sqnr"]
