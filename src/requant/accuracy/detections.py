"""Read a detector's outputs as boxes, and match them with another's."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from requant.accuracy.outputs import are_probabilities, log_probabilities
from requant.execution.executable import Outputs
from requant.grid import Array

_CONFIDENT = 0.25
_SAME_OBJECT = 0.5
"""Intersection over union, for suppression and for matching."""
_MOST = 1000


class Candidates(NamedTuple):
    """The boxes, scores and classes that a detector proposes for one image."""

    boxes: Array
    scores: Array
    classes: Array


@dataclass(frozen=True)
class Layout:
    """How a model writes its detections. It is read from the reference's outputs, and serves for all models."""

    kind: Literal["separate", "listed", "rows", "joined", "objectness"]
    names: tuple[str, ...]
    transposed: bool = False
    activation: Literal["", "sigmoid", "softmax"] = ""
    background: int | None = None

    def candidates(self, outputs: Outputs) -> Iterator[Candidates]:
        first, *others = (np.nan_to_num(outputs[name].astype(np.float32)) for name in self.names)
        first = first.swapaxes(-1, -2) if self.transposed else first
        batched = first.ndim == 3
        for at, table in enumerate(first if batched else [first]):
            rest = [each[at] if batched else each for each in others]
            if self.kind == "rows":
                yield Candidates(table[:, :4], table[:, 4], table[:, 5])
            elif self.kind == "listed":
                yield Candidates(table, rest[0], rest[1] if len(rest) > 1 else np.zeros(len(table)))
            else:
                scores = self._activated(rest[0] if rest else table[:, 4:])
                scores = scores[:, :1] * scores[:, 1:] if self.kind == "objectness" else scores
                scores = scores if self.background is None else np.delete(scores, self.background, -1)
                yield Candidates(table[:, :4], scores.max(-1), scores.argmax(-1))

    def _activated(self, scores: Array) -> Array:
        if self.activation == "softmax":
            return np.exp(log_probabilities(scores, normalized=False))
        return np.asarray(1 / (1 + np.exp(-scores.clip(-60, 60)))) if self.activation else scores


def layout_of(outputs: Outputs) -> Layout | None:
    tables = {name: array for name, array in outputs.items() if array.ndim in (2, 3) and array.dtype.kind == "f"}
    # With three classes and a background, scores have four columns too.
    for name in sorted(tables, key=lambda key: (not re.search("box|loc", key.lower()), are_probabilities(tables[key]))):
        if tables[name].shape[-1] == 4 and (found := _beside(name, outputs)) is not None:
            return found
    for name, table in tables.items():
        if table.shape[-1] == 6 and _are_shares(table[..., 4]) and _are_whole(table[..., 5]):
            return Layout("rows", (name,))
        rows = table.swapaxes(-1, -2) if (transposed := table.shape[-2] < table.shape[-1]) else table
        if rows.ndim == 3 and rows.shape[-1] > 4 and _are_shares(rows[..., 4:]) and not are_probabilities(table):
            # Beside an objectness, class scores are conditional, and so are high even on the background.
            gated = rows.shape[-1] > 5 and not transposed and np.median(rows[..., 5:].max(-1)) > 0.1
            return Layout("objectness" if gated else "joined", (name,), transposed)
    return None


def look_like_detections(outputs: Outputs) -> bool:
    """Any table of values from 0 to 1 could be scores beside boxes, but most of a detector's anchors see nothing."""
    if (layout := layout_of(outputs)) is None or layout.kind not in ("joined", "objectness"):
        return layout is not None
    scores = [image.scores for image in layout.candidates(outputs) if image.scores.size]
    return any(each.any() and np.mean(each >= _CONFIDENT) < 0.5 for each in scores)


def _beside(name: str, outputs: Outputs) -> Layout | None:
    """For boxes that have an output of their own."""
    places = outputs[name].shape[:-1]
    columns = {other: array for other, array in outputs.items() if array.shape == places}
    classes = [other for other, array in columns.items() if _are_whole(array) and "score" not in other.lower()]
    if scores := [other for other, array in columns.items() if other not in classes[:1] and _are_shares(array)]:
        return Layout("listed", (name, scores[0], *classes[:1]))
    tables = {
        other: each for other, each in outputs.items() if other != name and each.size and each.shape[:-1] == places
    }
    if not tables or len(places) < 2:
        return None
    # Landmarks have as many rows, but no background to make most of them alike.
    other = max(tables, key=lambda key: (_are_shares(tables[key]), np.bincount(tables[key].argmax(-1).ravel()).max()))
    table, commonest = tables[other], int(np.bincount(tables[other].argmax(-1).ravel()).argmax())
    if _are_shares(table):
        exclusive = table.shape[-1] > 1 and np.allclose(table.sum(-1), 1, atol=0.1)
        return Layout("separate", (name, other), background=commonest if exclusive else None)
    if table.shape[-1] == 1 or np.median(table.max(-1)) < 0:
        return Layout("separate", (name, other), activation="sigmoid")
    return Layout("separate", (name, other), activation="softmax", background=commonest)


def _are_shares(array: Array) -> bool:
    return bool(array.dtype.kind == "f" and ((array >= 0) & (array <= 1.01)).all())


def _are_whole(array: Array) -> bool:
    return bool(array.dtype.kind in "fiu" and (array == np.rint(array)).all())


def matches(want: Candidates, got: Candidates) -> tuple[int, int]:
    """How many detections of both have a partner, and how many there are."""
    sure, found = (np.argsort(-each.scores, kind="stable")[:_MOST] for each in (want, got))
    sure, found = sure[want.scores[sure] >= _CONFIDENT], found[got.scores[found] >= _CONFIDENT]
    shown = want.boxes[sure] if sure.size else got.boxes[found]
    if np.mean(shown[:, 2:] > shown[:, :2] if shown.size else 1) >= 0.98 and _mostly_ordered(want.boxes):
        corners = [want.boxes[sure], got.boxes[found]]
    elif (want.boxes[:, 2:] >= 0).all():
        corners = [
            np.hstack([b[:, :2] - b[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2]) for b in (want.boxes[sure], got.boxes[found])
        ]
    else:  # offsets from anchors that only the application knows: a detection is then an anchor and a class
        both = np.intersect1d(sure, found)
        return 2 * int((want.classes[both] == got.classes[both]).sum()), sure.size + found.size
    (theirs, their_classes), (ours, our_classes) = map(_suppressed, corners, (want.classes[sure], got.classes[found]))
    overlaps, pairs = _overlaps(theirs, ours) * (their_classes[:, None] == our_classes), 0
    for row in overlaps if ours.size else ():
        if row[best := row.argmax()] >= _SAME_OBJECT:
            overlaps[:, best], pairs = 0, pairs + 1
    return 2 * pairs, len(theirs) + len(ours)


def _mostly_ordered(boxes: Array) -> bool:
    return not boxes.size or bool(np.mean(boxes[:, 2:] >= boxes[:, :2]) >= 0.9)


def _suppressed(boxes: Array, classes: Array) -> tuple[Array, Array]:
    """Non-maximum suppression, of boxes in falling order of their scores."""
    rivals, kept = (_overlaps(boxes, boxes) > _SAME_OBJECT) & (classes[:, None] == classes), np.ones(len(boxes), bool)
    for at in range(len(boxes)):
        if kept[at]:
            kept[at + 1 :] &= ~rivals[at, at + 1 :]
    return boxes[kept], classes[kept]


def _overlaps(first: Array, second: Array) -> Array:
    a, b = first[:, None].astype(np.float64), second[None].astype(np.float64)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    areas = sum((each[..., 2:] - each[..., :2]).clip(0).prod(-1) for each in (a, b))
    return np.where((a == b).all(-1), 1.0, shared / np.maximum(areas - shared, 1e-30))
