"""Compare what two versions of a detector find in one image."""

import numpy as np

from requant.accuracy.detector_outputs import CONFIDENT, Candidates
from requant.grid import Array

_SAME_OBJECT = 0.5
"""Intersection over union, for suppression and for matching. Masks, keypoints and offsets need the same likeness."""
_FAINT, _FAINTEST = 0.1, 0.02
"""The scores from which `noise` counts an object, and looks for its partner."""
_OTHER_CLASS = 0.6
"""What a box of another class is worth as a partner. Two classes often score nearly alike."""
_MOST = 1000
_KEYPOINT_SPREAD = 0.14
"""Over the root of the box's area: about the mean of the constants in COCO's keypoint similarity."""


class Comparison:
    """`image` is the input's height and width, if they are known."""

    def __init__(self, want: Candidates, got: Candidates, image: tuple[int, ...] = ()) -> None:
        shown = want.boxes[_best(want, CONFIDENT)]
        shown = shown if shown.size else got.boxes[_best(got, CONFIDENT)]
        are_corners = _share_ordered(shown, strictly=True) >= 0.98 and _share_ordered(want.boxes) >= 0.9
        # Offsets are from anchors that only the application knows. A box can then be compared only at its own anchor.
        self._are_offsets = not are_corners and not (want.boxes[:, 2:] >= 0).all()
        if not are_corners and not self._are_offsets:
            want, got = (each._replace(boxes=_corners(each.boxes)) for each in (want, got))
        self._want, self._got, self._image = want, got, image

    def matches(self) -> tuple[int, int]:
        """How many detections of both have a partner, and how many there are."""
        want, got = self._want, self._got
        theirs, ours = _best(want, CONFIDENT), _best(got, CONFIDENT)
        if self._are_offsets:
            same = (at for at in np.intersect1d(theirs, ours) if want.classes[at] == got.classes[at])
            return 2 * sum(self._likeness(at, at) >= _SAME_OBJECT for at in same), theirs.size + ours.size
        theirs, ours = self._suppressed(want, theirs), self._suppressed(got, ours)
        overlaps, pairs = self._overlaps(want, theirs, got, ours), 0
        for at, row in zip(theirs, overlaps, strict=True) if ours.size else ():
            if row[best := row.argmax()] >= _SAME_OBJECT and self._likeness(at, ours[best]) >= _SAME_OBJECT:
                overlaps[:, best], pairs = 0, pairs + 1
        return 2 * pairs, theirs.size + ours.size

    def noise(self) -> tuple[float, float]:
        """The squared errors of the objects' scores and shapes, and their squared scores. Unlike a count of matches,
        it does not jump where a score crosses a threshold. Duplicates that suppression would drop do not count."""
        want, got = self._want, self._got
        objects, found = (self._suppressed(each, _best(each, _FAINT)) for each in (want, got))
        (scores, _), (seen, partners) = (self._seen_as(want, objects, each) for each in (want, got))
        errors = np.square(scores - seen).sum()
        for at, score, partner in zip(objects, scores, partners, strict=True):
            errors += (score * (1 - self._likeness(at, partner))) ** 2 if partner >= 0 else 0
        spurious = found[~(self._overlaps(got, found, want, objects) >= _SAME_OBJECT).any(1)]
        errors += np.square((got.scores[spurious] - self._seen_as(got, spurious, want)[0]).clip(0)).sum()
        return float(errors), float(np.square(scores).sum())

    def _seen_as(self, first: Candidates, objects: Array, second: Candidates) -> tuple[Array, Array]:
        """The score that the second model gives each object, and its closest box or else -1."""
        if not (others := _best(second, _FAINTEST)).size:
            return np.zeros(objects.size), np.full(objects.size, -1)
        if self._are_offsets:
            overlaps = np.maximum(self._overlaps(first, objects, second, others) / 2, objects[:, None] == others)
        else:
            overlaps = _overlaps(first.boxes[objects], second.boxes[others])
        weights = np.where(first.classes[objects][:, None] == second.classes[others], 1.0, _OTHER_CLASS)
        scores = (second.scores[others] * weights * (overlaps >= _SAME_OBJECT)).max(1)
        closest = objects if self._are_offsets else others[overlaps.argmax(1)]
        return scores, np.where((scores > 0) & (closest < len(second.scores)), closest, -1)

    def _overlaps(self, first: Candidates, rows: Array, second: Candidates, columns: Array) -> Array:
        """Of boxes of one class. Where places are not known, all of a class count as one object."""
        alike = first.classes[rows][:, None] == second.classes[columns]
        return np.asarray(alike * (1.0 if self._are_offsets else _overlaps(first.boxes[rows], second.boxes[columns])))

    def _suppressed(self, each: Candidates, ranked: Array) -> Array:
        """Non-maximum suppression."""
        rivals, kept = self._overlaps(each, ranked, each, ranked) > _SAME_OBJECT, np.ones(len(ranked), bool)
        for at in range(len(ranked)):
            if kept[at]:
                kept[at + 1 :] &= ~rivals[at, at + 1 :]
        return np.asarray(ranked[kept])

    def _likeness(self, theirs: int, ours: int) -> float:
        """From 0 to 1, for the least alike of two detections' boxes and details."""
        want, got = self._want, self._got
        box = want.boxes[theirs]
        if self._are_offsets:
            found = [_closeness(want.boxes, theirs, got.boxes[ours])]
        else:
            found = [float(_overlaps(box[None], got.boxes[ours][None])[0, 0])]
        for place, (table, other) in enumerate(zip(want.details, got.details, strict=True)):
            if not place and want.prototypes is not None and got.prototypes is not None:
                masks = np.tensordot(table[theirs], want.prototypes, 1), np.tensordot(other[ours], got.prototypes, 1)
                found.append(_mask_overlap(*(self._inside(mask, box) > 0 for mask in masks)))
            elif not self._are_offsets and _are_keypoints(table):
                found.append(_keypoint_similarity(table[theirs], other[ours], box))
            else:
                found.append(_closeness(table, theirs, other[ours]))
        return min(found)

    def _inside(self, mask: Array, box: Array) -> Array:
        """The part of a mask that its box covers. Nothing has trained the rest."""
        if self._are_offsets or not self._image:
            return mask
        whole = self._image if np.abs(self._want.boxes).max() > 4 else (1, 1)  # boxes are in pixels or in shares
        (left, top), (right, bottom) = (box.reshape(2, 2) * np.divide(mask.shape, whole)[::-1]).clip(0, 1e6)
        return mask[int(top) : int(bottom) + 1, int(left) : int(right) + 1]


def _best(each: Candidates, least: float) -> Array:
    """In falling order of their scores."""
    chosen = np.flatnonzero(each.scores >= least)
    return chosen[np.argsort(-each.scores[chosen], kind="stable")[:_MOST]]


def _share_ordered(boxes: Array, *, strictly: bool = False) -> float:
    ordered = boxes[:, 2:] > boxes[:, :2] if strictly else boxes[:, 2:] >= boxes[:, :2]
    return float(ordered.mean()) if boxes.size else 1.0


def _corners(boxes: Array) -> Array:
    """From centres and sizes."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _overlaps(first: Array, second: Array) -> Array:
    a, b = first[:, None].astype(np.float64), second[None].astype(np.float64)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    areas = sum((each[..., 2:] - each[..., :2]).clip(0).prod(-1) for each in (a, b))
    return np.where((a == b).all(-1), 1.0, shared / np.maximum(areas - shared, 1e-30))


def _closeness(table: Array, at: int, row: Array) -> float:
    """1 minus the error of a row, in units of the spread of its table's columns."""
    sampled = table[:: len(table) // _MOST + 1].astype(np.float64)
    spread = max(sampled.var(0).mean(), np.square(sampled).mean() / 100, 1e-30)
    return max(0.0, 1 - float(np.sqrt(np.square(row - table[at].astype(np.float64)).mean() / spread)))


def _mask_overlap(want: Array, got: Array) -> float:
    return float((want & got).sum() / either) if (either := (want | got).sum()) else 1.0


def _are_keypoints(table: Array) -> bool:
    """Triples of x, y and how visible the point is."""
    if table.shape[1] % 3:
        return False
    return bool(0 <= table[:, 2::3].min() <= table[:, 2::3].max() <= 1.01 and not 0 <= table.min() <= table.max() <= 1)


def _keypoint_similarity(want: Array, got: Array, box: Array) -> float:
    want, got = (each.reshape(-1, 3).astype(np.float64) for each in (want, got))
    area = max(float((box[2:] - box[:2]).astype(np.float64).prod()), 1e-30)
    near = np.exp(-np.square(want[:, :2] - got[:, :2]).sum(1) / (2 * area * _KEYPOINT_SPREAD**2))
    shared, either = np.minimum(want[:, 2], got[:, 2]).clip(0), np.maximum(want[:, 2], got[:, 2])
    return float((near * shared).sum() / either.sum()) if either.sum() >= CONFIDENT else 1.0
