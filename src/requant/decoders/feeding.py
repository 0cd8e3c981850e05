"""Feed a decoder as a generation loop does: tokens, their positions and mask, and the cache of the step before."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.decoders.caches import appending_nodes
from requant.decoders.roles import Roles
from requant.execution.session import Feed
from requant.graph.interface import fed_inputs
from requant.graph.nodes import attribute, dims, name_of, rank
from requant.grid import Array


@dataclass(frozen=True)
class Decoder:
    """The inputs of a model with a cache, by their roles."""

    tokens: ir.Value
    """Ids or embeddings, which follow each other on axis 1."""
    caches: dict[ir.Value, int]
    """Each past, with the place of its present among the outputs."""
    axes: dict[ir.Value, int]
    """The axis of time in each past that grows."""
    masks: dict[ir.Value, bool]
    """Each with whether it is added to the scores as it is."""
    positions: list[ir.Value]
    flags: list[ir.Value]
    """True if there is a past, as Optimum's `use_cache_branch` is."""
    in_place: bool
    """Whether the cache comes out as long as it went in, so that positions may have to lie within it."""

    @staticmethod
    def of(model: ir.Model) -> "Decoder | None":
        roles, outputs = Roles(model), list(model.graph.outputs)
        if not roles.caches or any(value.shape is None or value.dtype is None for value in fed_inputs(model)):
            return None
        if roles.tokens is None:
            return None
        caches = {cache.past: cache.place for cache in roles.caches}
        axes = {past: _time_axis(past, outputs[place]) for past, place, grows in roles.caches if grows}
        lengths = [(_sizes(past)[axis], _sizes(outputs[caches[past]])[axis:][:1]) for past, axis in axes.items()]
        in_place = all(old is not None and [old] == new for old, new in lengths)
        masks = {mask: mask in roles.additive_masks for mask in roles.token_masks if len(_sizes(mask)) > 1}
        return Decoder(
            roles.tokens, caches, axes, masks, list(filter(rank, roles.positions)), roles.cache_flags, in_place
        )

    def lengths(self, feed: Feed) -> tuple[int, int]:
        """The length of the past, and the number of new tokens."""
        past = next((feed[name_of(value)].shape[axis] for value, axis in self.axes.items()), 0)
        return past, feed[name_of(self.tokens)].shape[1]

    def shapes(self, like: Feed, past: int, count: int) -> dict[str, list[int]]:
        """The shapes of a feed, with these lengths wherever the model leaves them free."""
        shapes = {name: list(array.shape) for name, array in like.items()}

        def resize(values: Sequence[ir.Value], axis: int, size: int) -> int:
            for value in values:
                size = shapes[name_of(value)][axis] = size if (fixed := _sizes(value)[axis]) is None else fixed
            return size

        count = resize([self.tokens], 1, count)
        for value, axis in self.axes.items():
            past = resize([value], axis, past)
        resize(self.positions, -1, count)
        resize([mask for mask in self.masks if len(_sizes(mask)) > 2], -2, count)
        resize(list(self.masks), -1, past + count)
        return shapes

    def placed(self, feed: Feed, start: int | None = None) -> Feed:
        """With positions that count up from `start`, or else from the end of a past that grows."""
        past, changes = 0 if self.in_place else self.lengths(feed)[0], {}
        for name in map(name_of, self.positions):
            steps = np.arange(feed[name].shape[-1]) + (past if start is None else start)
            changes[name] = np.broadcast_to(steps, feed[name].shape).astype(feed[name].dtype, order="C")
        return {**feed, **changes}

    def attending(self, feed: Feed, like: Feed | None = None, hidden: slice = slice(0)) -> Feed:
        """With masks that show each token all up to itself, but for the `hidden` slots. They use the two values that
        the masks of `like` do."""
        changes = {name: np.full_like(feed[name], self.lengths(feed)[0] > 0) for name in map(name_of, self.flags)}
        for mask, additive in self.masks.items():
            shape = feed[name := name_of(mask)].shape
            rows = shape[-2] if len(shape) > 2 else 1
            seen = np.tri(rows, shape[-1], shape[-1] - rows, dtype=bool)
            seen[:, hidden] = False
            shown, masked = _mask_values(additive, feed[name].dtype, None if like is None else like[name])
            changes[name] = np.broadcast_to(np.where(seen, shown, masked), shape).astype(feed[name].dtype, order="C")
        return {**feed, **changes}

    def fed_back(self, feed: Feed, outputs: Sequence[Array]) -> dict[str, Array]:
        """The caches for the step after this one. One of a fixed length forgets its oldest rows."""
        caches = {}
        for value, place in self.caches.items():
            past, present = feed[name_of(value)], np.asarray(outputs[place])
            if (axis := self.axes.get(value)) is None:  # a merged decoder gives these only in its first step
                caches[name_of(value)] = present if present.size else past
                continue
            others = [np.delete(array.shape, axis).tolist() for array in (past, present) if array.ndim == past.ndim]
            if others != others[:1] * 2:
                caches[name_of(value)] = past
                continue
            if present.shape[axis] < past.shape[axis]:  # it holds the new rows alone
                present = np.concatenate([past, present], axis)
            length = present.shape[axis]
            kept = length if (fixed := _sizes(value)[axis]) is None else fixed
            caches[name_of(value)] = present.take(np.arange(length - kept, length), axis)
        return caches

    def next_position(self, feed: Feed) -> int:
        given = [int(array.max()) + 1 for value in self.positions if (array := feed[name_of(value)]).size]
        return max(given, default=sum(self.lengths(feed)))


def _sizes(value: ir.Value) -> list[int | None]:
    return list(dims(value) or ())


def _time_axis(cache: ir.Value, present: ir.Value) -> int:
    """The axis on which rows are appended, or whose size changes, or else the last free one before a head's width."""
    sizes = _sizes(cache)
    joins = [attribute(node, "axis") % len(sizes) for node in appending_nodes(cache)]
    pairs = enumerate(zip(sizes, _sizes(present), strict=False))
    changed = [axis for axis, (old, new) in pairs if old != new and None not in (old, new)]
    free = [axis for axis in range(1, len(sizes)) if sizes[axis] is None]
    return (joins or changed or [axis for axis in free if axis < len(sizes) - 1] or free or [len(sizes) - 2])[-1]


def _mask_values(additive: bool, dtype: np.dtype[np.generic], like: Array | None) -> tuple[float, float]:
    """For a slot that is seen, and one that is not."""
    if dtype.kind != "f":
        return 1, 0
    lowest = float(np.finfo(dtype).min)  # type: ignore[type-var]
    if like is not None and like.size:
        low, high = float(like.min()), float(like.max())
        return (1, 0) if high > 0 else (0, low or lowest)
    return (0, lowest) if additive else (1, 0)
