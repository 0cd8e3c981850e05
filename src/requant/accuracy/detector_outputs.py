"""Read a detector's outputs as boxes, scores and classes, with any masks and keypoints."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from requant.accuracy.outputs import are_probabilities, log_probabilities
from requant.execution.executable import Outputs
from requant.execution.session import Feed
from requant.grid import Array

CONFIDENT = 0.25
_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
_FEWEST_ANCHORS = 32
"""In a shorter column, all values may lie from 0 to 1 by chance."""


class Candidates(NamedTuple):
    """What a detector proposes for one image."""

    boxes: Array
    scores: Array
    classes: Array
    details: tuple[Array, ...] = ()
    """Further tables with a row for each box: keypoints, landmarks, an angle, a mask or its coefficients."""
    prototypes: Array | None = None
    """The masks that the coefficients in the first of the `details` mix."""


@dataclass(frozen=True)
class Layout:
    """How a model writes its detections. It is read from the reference's outputs, and serves for all models."""

    kind: Literal["separate", "listed", "rows", "joined", "objectness"]
    names: tuple[str, ...]
    transposed: bool = False
    activation: Literal["", "sigmoid", "softmax"] = ""
    background: int | None = None
    width: int = 4
    """The columns of the first output that hold the box, the scores and the class. Details follow them."""
    details: tuple[str, ...] = ()
    """The other outputs with a row for each box."""
    prototypes: str = ""
    image: tuple[int, ...] = ()
    """The input's height and width, if it is an image."""
    strides: tuple[int, ...] = ()
    """If boxes are offsets from the cells of feature maps, as in YOLOX, the maps' strides."""

    @property
    def outputs(self) -> set[str]:
        return {*self.names, *self.details, self.prototypes} - {""}

    def candidates(self, outputs: Outputs) -> Iterator[Candidates]:
        batched = outputs[self.names[0]].ndim == 3
        arrays = {name: np.nan_to_num(outputs[name].astype(np.float32)) for name in self.outputs}
        for at in range(len(arrays[self.names[0]]) if batched else 1):
            yield self._of_image({name: array[at] if batched else array for name, array in arrays.items()})

    def _of_image(self, arrays: Outputs) -> Candidates:
        table, *rest = (arrays[name] for name in self.names)
        table = table.T if self.transposed else table
        if self.kind == "rows":
            scores, classes = table[:, 4], table[:, 5]
        elif self.kind == "listed":
            scores, classes = rest[0], rest[1] if len(rest) > 1 else np.zeros(len(table))
        else:
            scores = self._activated(rest[0] if rest else table[:, 4 : self.width])
            scores = scores[:, :1] * scores[:, 1:] if self.kind == "objectness" else scores
            scores = scores if self.background is None else np.delete(scores, self.background, -1)
            scores, classes = scores.max(-1), scores.argmax(-1)
        details = [table[:, self.width :], *(arrays[name] for name in self.details)]
        flat = tuple(each.reshape(len(each), -1) for each in details if each.size)
        return Candidates(self._placed(table[:, :4]), scores, classes, flat, arrays.get(self.prototypes))

    def _activated(self, scores: Array) -> Array:
        if self.activation == "softmax":
            return np.exp(log_probabilities(scores, normalized=False))
        return np.asarray(1 / (1 + np.exp(-scores.clip(-60, 60)))) if self.activation else scores

    def _placed(self, boxes: Array) -> Array:
        if not self.strides:
            return boxes
        maps = [np.indices(_map_size(self.image, stride))[::-1].reshape(2, -1).T for stride in self.strides]
        strides = np.repeat(self.strides, [len(cells) for cells in maps])[:, None]
        return np.asarray(np.hstack([boxes[:, :2] + np.vstack(maps), np.exp(boxes[:, 2:].clip(max=20))]) * strides)


def layout_of(outputs: Outputs, inputs: Feed) -> Layout | None:
    if (layout := _boxes_and_scores(outputs)) is None:
        return None
    table = outputs[layout.names[0]].swapaxes(-1, -2) if layout.transposed else outputs[layout.names[0]]
    places, image = table.shape[:-1], _image_size(inputs)
    others = {name: each for name, each in outputs.items() if name not in layout.names and each.dtype.kind == "f"}
    mixed = (*places[:-1], table.shape[-1] - layout.width)
    prototypes = next((name for name, each in others.items() if each.shape[:-2] == mixed and each.size), "")
    details = [name for name, each in others.items() if each.shape[: len(places)] == places and name != prototypes]
    fitting = (each for each in _STRIDES if sum(math.prod(_map_size(image, s)) for s in each) == places[-1])
    # A size is negative only as a logarithm.
    in_cells = (
        image and not layout.transposed and layout.width > 5 and (table[..., 2:4] < 0).sum() > math.prod(places) / 50
    )
    strides = next(fitting, ()) if in_cells else ()
    return replace(layout, details=tuple(details), prototypes=prototypes, image=image, strides=strides)


def look_like_detections(outputs: Outputs, inputs: Feed) -> bool:
    """Any table of values from 0 to 1 could be scores beside boxes, but most of a detector's anchors see nothing."""
    if (layout := layout_of(outputs, inputs)) is None or layout.kind not in ("joined", "objectness"):
        return layout is not None
    scores = [image.scores for image in layout.candidates(outputs) if image.scores.size]
    return any(each.any() and np.mean(each >= CONFIDENT) < 0.5 for each in scores)


def _image_size(inputs: Feed) -> tuple[int, ...]:
    shape = next((array.shape for array in inputs.values() if array.ndim == 4 and array.size), ())
    return () if not shape else shape[1:3] if shape[3] < shape[1] else shape[2:]


def _map_size(image: tuple[int, ...], stride: int) -> list[int]:
    return [-(-size // stride) for size in image]


def _boxes_and_scores(outputs: Outputs) -> Layout | None:
    tables = {name: array for name, array in outputs.items() if array.ndim in (2, 3) and array.dtype.kind == "f"}
    # With three classes and a background, scores have four columns too.
    for name in sorted(tables, key=lambda key: (not re.search("box|loc", key.lower()), are_probabilities(tables[key]))):
        if tables[name].shape[-1] == 4 and (found := _beside(name, outputs)) is not None:
            return found
    return next(filter(None, (_in_one_table(name, table) for name, table in tables.items())), None)


def _in_one_table(name: str, table: Array) -> Layout | None:
    if table.shape[-1] >= 6 and _are_shares(table[..., 4]) and _are_whole(table[..., 5]):
        # In a wider table, a column of zeros may as well be the scores of a class that is not there.
        is_ranked = table.size and (np.diff(table[..., 4]) <= 0).all() and not _are_shares(table[..., 6:])
        if table.shape[-1] == 6 or is_ranked:
            return Layout("rows", (name,), width=6)
    rows = table.swapaxes(-1, -2) if (transposed := table.shape[-2] < table.shape[-1]) else table
    if rows.ndim != 3 or not rows.size or are_probabilities(table):
        return None
    width = next((at for at in range(4, rows.shape[-1]) if not _are_shares(rows[..., at])), rows.shape[-1])
    if width <= 4 or (width < rows.shape[-1] and rows.shape[1] < _FEWEST_ANCHORS):
        return None
    # Beside an objectness, class scores are conditional, and so are high even on the background.
    gated = width > 5 and not transposed and np.median(rows[..., 5:width].max(-1)) > 0.1
    return Layout("objectness" if gated else "joined", (name,), transposed, width=width)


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
