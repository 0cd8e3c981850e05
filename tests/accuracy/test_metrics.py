import contextlib
import itertools

import numpy as np
import pytest
from graphs import floats

import requant
from requant.accuracy.metrics import METRICS, fitting_metric
from requant.accuracy.outputs import Run
from requant.accuracy.scoring import Tally
from requant.decoders.roles import TokenInputs
from requant.report.units import figure

TOKENS = TokenInputs("ids", "mask")


def tallied(metric, got, want=None, inputs=None, labels=None):
    got, want = ({"y": each} if isinstance(each, np.ndarray) else each for each in (got, want))
    return Tally(METRICS[metric], [METRICS[metric].tally(Run(inputs or {}, got, want or got, labels, TOKENS))])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_top_k_breaks_ties_as_argmax_does():
    scores, labels = np.rint(floats(200, 10)), np.arange(200) % 10
    order = np.argsort(-scores, kind="stable")
    for k in (1, 5):
        assert tallied(f"top{k}", scores, labels=labels).value() == (order[:, :k] == labels[:, None]).any(1).mean()
    assert (
        tallied("top1", scores, labels=np.eye(10)[labels]).value()
        == tallied("top1", order[:, 0], labels=labels).value()
    )


def test_the_error_is_that_of_paired_differences():
    labels, first = np.arange(200) % 4, floats(200, 4)
    second = first + floats(200, 4, spread=0.5, seed=1)
    gains = (second.argmax(1) == labels).astype(float) - (first.argmax(1) == labels)
    score = tallied("top1", second, labels=labels).score("b", "", tallied("top1", first, labels=labels))
    assert (score.difference, score.error) == pytest.approx((gains.mean(), gains.std(ddof=1) / 200**0.5))


def test_token_metrics_leave_padding_out():
    ids, mask = np.array([[1, 2, 3, 0], [0, 4, 5, 6]]), np.array([[1, 1, 1, 0], [0, 1, 1, 1]])
    inputs = {"ids": ids, "mask": mask, "position_ids": ids * 0}
    logits, chances = floats(2, 4, 7), softmax(floats(2, 4, 7))
    right = [chances[0, 0, 2], chances[0, 1, 3], chances[1, 1, 5], chances[1, 2, 6]]
    assert tallied("perplexity", logits, inputs=inputs).value() == pytest.approx(np.exp(-np.log(right).mean()))
    other = np.where(mask[..., None], logits, -logits)
    for metric, value in {"cosine": 1, "agreement": 1, "kl": 0}.items():
        assert tallied(metric, other, logits, inputs).value() == pytest.approx(value)


def test_kl_is_the_same_for_logits_and_probabilities():
    a, b = floats(5, 6), floats(5, 6, seed=1)
    wanted = (softmax(a) * np.log(softmax(a) / softmax(b))).sum(1).mean()
    assert tallied("kl", b, a).value() == pytest.approx(wanted, 1e-4)
    assert tallied("kl", softmax(b), softmax(a)).value() == pytest.approx(wanted, 1e-4)


def test_sqnr_is_that_of_the_worst_output():
    want = {"loud": floats(9) * 100, "faint": floats(9)}
    assert tallied("sqnr", {"loud": want["loud"], "faint": want["faint"] * 1.1}, want).value() == pytest.approx(
        20, 1e-4
    )


def _detector(form, confidences):
    """Among 40 anchors, three objects, the first of which two anchors see."""
    centres = np.hstack([np.arange(40)[:, None] * [30.0, 0] + 50, np.full((40, 2), 20.0)])
    centres[1] = centres[0] + 1
    corners = np.hstack([centres[:, :2] - 10, centres[:, :2] + 10])
    scores, classes = np.full((40, 3), 0.01), [0, 0, 1, 2]
    scores[range(4), classes] = confidences
    best, which = scores.max(1, keepdims=True), scores.argmax(1)[:, None]
    exclusive = np.hstack([1 - scores.sum(1, keepdims=True), scores])
    forms = {
        "yolov8": {"y": np.hstack([centres, scores]).T},
        "yolov5": {"y": np.hstack([centres, best, 0.3 + 0.7 * (which == range(3))])},
        "end to end": {"y": np.hstack([corners, best, which])},
        "ssd": {"scores": exclusive, "boxes": corners},
        "detr": {"logits": np.log(exclusive[:, ::-1]) + 5, "boxes": centres / 2000},
        "listed": {"boxes": corners, "labels": which[:, 0], "scores": best[:, 0]},
    }
    return {name: array[None].astype(np.float32) for name, array in forms[form].items()}


@pytest.mark.parametrize("form", ["yolov8", "yolov5", "end to end", "ssd", "detr", "listed"])
def test_detections_are_matched_after_suppression(form):
    want, got = _detector(form, [0.9, 0.8, 0.7, 0.6]), _detector(form, [0.5, 0.8, 0.7, 0.1])
    assert fitting_metric(Run({}, want, want)).name == "detections"
    assert tallied("detections", got, want).rows.tolist() == [[4, 5]]


@pytest.mark.parametrize(
    ("name", "output", "inputs", "metric"),
    [
        ("y", floats(1, 10), {"x": floats(1, 3, 8, 8)}, "agreement"),
        ("y", softmax(floats(1, 9, 10)), {}, "agreement"),
        ("logits", floats(1, 5, 99), {"ids": np.ones((1, 5), int)}, "agreement"),
        ("y", floats(1, 5, 16), {"ids": np.ones((1, 5), int)}, "cosine"),
        ("embedding", floats(1, 16), {"x": floats(1, 3, 8, 8)}, "cosine"),
        ("y", 1 / (1 + np.exp(floats(1, 40, 9))), {}, "sqnr"),
        ("y", floats(1, 3, 8, 8), {"x": floats(1, 3, 8, 8)}, "sqnr"),
    ],
)
def test_the_default_metric_fits_the_outputs(name, output, inputs, metric):
    assert fitting_metric(Run(inputs, {name: output}, {name: output}, tokens=TOKENS)).name == metric


ODD_SHAPES = [(), (1,), (0,), (0, 4), (2, 0), (3, 4), (2, 6), (1, 0, 6), (0, 2, 9), (1, 5, 4), (1, 5, 1), (1, 1, 1, 1)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", ODD_SHAPES, ids=str)
def test_any_output_is_scored_or_refused(shape):
    inputs = {"ids": np.zeros(shape[:2], int), "x": floats(1, 1, 1, 1)}
    kinds = [(0.5, np.float32), (np.nan, np.float16), (-np.inf, np.float64), (1, bool), (3, np.uint8), ("a", object)]
    for (fill, dtype), second in itertools.product(kinds, [None, shape[:-1], (*shape[:-1], 3), (*shape[:-1], 0)]):
        outputs = {"y": np.full(shape, fill, dtype)} | ({} if second is None else {"z": np.full(second, fill, dtype)})
        for metric in [fitting_metric(Run(inputs, outputs, outputs, tokens=TOKENS)).name, *METRICS]:
            with contextlib.suppress(requant.InputError):
                tally = tallied(metric, outputs, inputs=inputs)
                score = tally.score("", "", tally)
                assert not score.difference and figure(score.value, score.unit)


@pytest.mark.parametrize("metric", ["cosine", "agreement", "kl"])
def test_the_worst_output_gives_the_figure(metric):
    want = {"first": floats(9, 6), "second": floats(9, 4, seed=1), "present": floats(9, 6, seed=2)}
    got = want | {"second": floats(9, 4, seed=3), "present": -want["present"]}
    both = Tally(METRICS[metric], [METRICS[metric].tally(Run({}, got, want, fed_back=frozenset({"present"})))])
    assert both.value() == tallied(metric, got["second"], want["second"]).value() != tallied(metric, want).value()


def _anchors(count=84):
    """Boxes by centre and size, and scores, with an object at every 21st anchor."""
    centres = np.hstack([np.abs(floats(count, 2, spread=8)) + 20, np.full((count, 2), 16.0)])
    return centres, np.where(np.arange(count) % 21, 0.01, 0.9)[:, None] * np.eye(4)[np.arange(count) % 4]


def _with_details(form, harm):
    """`harm` is applied to the part that the form is named for."""
    boxes, scores = _anchors()
    points = np.dstack([boxes[:, :2, None].swapaxes(1, 2) + floats(84, 5, 2), np.full((84, 5), 0.9)])
    coefficients, prototypes = floats(84, 8), floats(8, 16, 16, seed=1)
    moved = np.dstack([boxes[:, None, :2] + 5 * (harm(floats(84, 5, 2)) - floats(84, 5, 2)), np.zeros((84, 5))])
    moved[..., :2] += points[..., :2] - boxes[:, None, :2]
    moved[..., 2] = 0.9
    forms = {
        "offsets": {"boxes": harm(floats(84, 4)), "scores": scores},
        "landmarks": {"boxes": floats(84, 4), "scores": scores, "marks": harm(floats(84, 10))},
        "keypoints": {"y": np.hstack([boxes, scores, moved.reshape(84, -1)]).T},
        "coefficients": {"y": np.hstack([boxes, scores, harm(coefficients)]).T, "masks": prototypes},
        "prototypes": {"y": np.hstack([boxes, scores, coefficients]).T, "masks": harm(prototypes)},
        "cells": {"y": np.hstack([harm(floats(84, 4)), scores.max(1, keepdims=True), scores.clip(0.3)])},
    }
    return {name: array[None].astype(np.float32) for name, array in forms[form].items()}


@pytest.mark.parametrize("form", ["offsets", "landmarks", "keypoints", "coefficients", "prototypes", "cells"])
def test_detections_are_wrong_if_any_part_of_them_is(form):
    want, inputs = _with_details(form, lambda x: x), {"image": floats(1, 3, 64, 64)}
    assert fitting_metric(Run(inputs, want, want)).name == "detections"
    assert tallied("detections", _with_details(form, lambda x: x + 0.02), want, inputs).value() == 1
    assert tallied("detections", _with_details(form, lambda x: -x), want, inputs).value() < 0.3
