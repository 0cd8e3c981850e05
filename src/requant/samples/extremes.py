"""Inputs that the graph shows to be possible, and that samples tend to lack: the rare rows of a table, the other
branch, other lengths, a long past and a long stream. They are made from the samples."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum

import numpy as np
import onnx_ir as ir

from requant.decoders.feeding import Decoder
from requant.decoders.lengths import length_readers
from requant.decoders.roles import Roles
from requant.execution.session import Feed, Session
from requant.execution.stepper import reference_session
from requant.graph.constants import array_of
from requant.graph.edit import Edit
from requant.graph.interface import fed_inputs
from requant.graph.names import values_by_name
from requant.graph.nodes import dims, is_float, name_of, nodes_of, op_of, operand, optional_operand
from requant.graph.save import weight_bytes
from requant.grid import Array
from requant.samples.fitted_samples import resized
from requant.samples.generate import compared_with, expected_range, is_switch
from requant.samples.guesses import full_lengths, guessed
from requant.samples.samples import Extreme, Samples
from requant.samples.streams import States
from requant.samples.tables import lookups, most_extreme_first, picking, summarize
from requant.support.errors import RunError


class Use(StrEnum):
    ROWS = "rare rows"
    BRANCH = "other branch"
    LONG = "long input"
    SHORT = "short input"
    PAST = "long past"
    STREAM = "stream"


TURNS: Sequence[Callable[[Array], Array]] = (np.abs, lambda x: -np.abs(x), lambda x: x / 64, np.zeros_like)
"""Changes to float inputs that may flip an If's condition: all positive, all negative, faint and blank."""
_TURNS_AND_LOUDER: Sequence[Callable[[Array], Array]] = (*TURNS, lambda x: 4 * x)
POSITIONS = 1024
"""The greatest length that is tried, unless the model or the user gives a limit."""
_MOST_FEEDS, _FEWEST_FEEDS, _BYTES_READ = 32, 2, 1 << 29
"""Each run reads all weights, so a kind gets `_BYTES_READ` / their size feeds, within these counts."""
_MOST_FRAMES, _FEWEST_FRAMES = 256, 32
_MOST_SETTINGS = 8
_LENGTHS = (POSITIONS, 512, 256, 128, 64)
_MOST_ELEMENTS = 1 << 22
_CHUNK, _MOST_CHUNKS, _BYTES_FOR_PAST = 128, 64, 1 << 36
"""A cache is filled in chunks of tokens, until tokens times bytes of weights exceeds `_BYTES_FOR_PAST`."""


def with_extremes(samples: Samples, model: ir.Model, positions: int | None = None) -> Samples:
    """A copy with the extremes on which the model runs and gives finite values. `positions` limits a decoder's."""
    extended = copy.copy(samples)
    # A Loop may never end on an input that the user did not give, and verification reports a model that does not run.
    if all(map(_has_trip_count, nodes_of(model, "Loop"))):
        with contextlib.suppress(RunError):
            extended.extremes = list(_Extremes(model, samples, positions).all())
    return extended


def stream_of(model: ir.Model, session: Session, samples: Iterable[Feed]) -> list[tuple[Feed, list[Array]]]:
    """Feeds and outputs of one long stream of these frames, which repeat if they are few. It ends where the model can
    go on no further."""
    states, steps = States(model), list[tuple[Feed, list[Array]]]()
    count = min(max(_BYTES_READ // (weight_bytes(model) + 1), _FEWEST_FRAMES), _MOST_FRAMES)
    frames = [states.without(feed) for feed in itertools.islice(samples, count)]
    frames = [frame for frame in frames if states.batch_of(frame) == states.batch_of(frames[0])]
    state, held = states.first(next(iter(samples))), 0
    with contextlib.suppress(RunError):
        for frame in itertools.islice(itertools.cycle(frames), count):
            outputs = session(feed := {**frame, **state})
            state, held = states.after(outputs), held + sum(map(np.size, outputs))
            if states.misfit(state) or not _is_finite(outputs) or (held > 4 * _MOST_ELEMENTS and len(steps) > 1):
                break
            steps.append((feed, outputs))
    return steps


class _Extremes:
    def __init__(self, model: ir.Model, samples: Samples, positions: int | None) -> None:
        self._model, self._samples, self._positions = model, samples, positions
        self._roles, self._decoder, self._bytes = Roles(model), Decoder.of(model), weight_bytes(model) + 1
        self._count = min(max(_BYTES_READ // self._bytes, _FEWEST_FEEDS), _MOST_FEEDS)
        self._feeds: Sequence[Feed] = samples.spread(self._count)
        self._loaded: Session | None = None

    def all(self) -> Iterator[Extreme]:
        yield from (Extreme(Use.ROWS, feed) for feed in filter(self._runs, self._rare_rows()))
        yield from (Extreme(Use.BRANCH, feed) for feed in self._other_branches())
        if self._decoder:
            yield from (Extreme(Use.PAST, feed) for feed in self._long_past(self._decoder))
        else:
            yield from self._other_lengths()
        if self._roles.states:
            steps = stream_of(self._model, self._session, self._samples)
            yield from (Extreme(Use.STREAM, feed) for feed, _ in steps[:: math.ceil(len(steps) / 64) or 1])

    def _session(self, feed: Feed) -> list[Array]:
        self._loaded = self._loaded or reference_session(self._model)
        return self._loaded(feed)

    def _runs(self, feed: Feed) -> bool:
        try:
            return _is_finite(self._session(feed))
        except RunError:
            return False

    def _rare_rows(self) -> Iterator[Feed]:
        """Every row of a small table. Of a large one, the most extreme."""
        counted = set(map(name_of, self._decoder.positions)) if self._decoder else set()
        for lookup in (each for each in lookups(self._model) if each.input not in counted):
            like = max(self._feeds, key=lambda feed: feed[lookup.input].size)
            with contextlib.suppress(RunError):
                rows, size = most_extreme_first(summarize(self._model, lookup, like)), max(like[lookup.input].size, 1)
                starts = range(0, len(rows), size)[: self._count]
                yield from (picking(like, lookup.input, rows[start : start + size]) for start in starts)

    def _other_branches(self) -> Iterator[Feed]:
        """Each flag and setting at the values that no sample has, and data that takes an If the other way."""
        feeds = list(self._feeds)
        for name, number in itertools.islice(self._unseen_settings(), _MOST_SETTINGS):
            turned = [{**feed, name: np.full_like(feed[name], number)} for feed in self._feeds]
            feeds += (turned := list(filter(self._runs, turned)))
            yield from turned
        ifs = [node for node in self._model.graph if op_of(node) == "If"]
        if not ifs or self._decoder:
            return
        edit, known = Edit(probe := self._model.clone()), values_by_name(probe)
        edit.expose([known[name_of(operand(node))] for node in ifs])
        session = reference_session(probe)

        def ways(feeds: Iterable[Feed]) -> set[tuple[int, bool]]:
            return {(at, bool(np.all(way))) for feed in feeds for at, way in enumerate(session(feed))}

        taken = ways(feeds)
        for turn in _TURNS_AND_LOUDER if len(taken) < 2 * len(ifs) else ():
            turned = [{n: np.asarray(turn(x)) if x.dtype.kind == "f" else x for n, x in f.items()} for f in self._feeds]
            yield from (new := [feed for feed in filter(self._runs, turned) if ways([feed]) - taken])
            taken |= ways(new)

    def _unseen_settings(self) -> Iterator[tuple[str, float]]:
        counts = {*self._roles.counts, *self._roles.cache_flags, *self._roles.states}
        for value in (each for each in fed_inputs(self._model) if each not in counts):
            name = name_of(value)
            if all(feed[name].size == 1 for feed in self._feeds) and not is_float(value) and is_switch(value):
                around = [number + offset for number in compared_with(value) for offset in (0, 1, -1)]
                seen = {feed[name].item() for feed in self._feeds}
                numbers = around or ([0, 1] if seen <= {0, 1} else [])
                yield from ((name, number) for number in dict.fromkeys(numbers) if number not in seen and number >= 0)

    def _other_lengths(self) -> Iterator[Extreme]:
        """Sums grow with a length. Means and a Softmax's weights are largest where it is short."""
        axes = {name_of(value): self._length_axes(value) for value in fed_inputs(self._model)}
        sizes = [feed[name].shape[axis] for feed in self._feeds for name in axes for axis in axes[name]]
        if not any(sizes) or not (readers := length_readers(self._model)):
            return
        longest, shortest, is_image = max(sizes), min(filter(None, sizes)), max(map(len, axes.values())) > 1
        if is_image and not any(readers.values()):
            return
        usual = [length for length in _LENGTHS if length >= 2 * longest and not is_image]
        longer = [16 * longest] * (longest > POSITIONS and not is_image) + usual + [4 * longest, 2 * longest][is_image:]
        shorter = [length for part in (8, 4, 2) if (length := max(shortest // part, 2)) < shortest and not is_image]
        for use, lengths, count in ((Use.LONG, longer, max(self._count // 8, 1)), (Use.SHORT, shorter, self._count)):
            for length in lengths:
                feeds = (self._stretched(start, axes, length) for start in range(min(count, len(self._feeds))))
                if (first := next(feeds)) and self._runs(first):
                    yield from (Extreme(use, feed) for feed in [first, *filter(self._runs, filter(None, feeds))])
                    break

    def _length_axes(self, value: ir.Value) -> list[int]:
        """The first axis is the batch, unless samples are long on it and have no other free one."""
        free = [axis for axis, size in enumerate(dims(value) or ()) if size is None]
        sized = [axis for axis in free if any(feed[name_of(value)].shape[axis] > 1 for feed in self._feeds)]
        is_steering = value in self._roles.states or value in self._roles.lengths
        return [] if is_steering else [axis for axis in sized if axis] or sized

    def _stretched(self, start: int, axes: dict[str, list[int]], length: int) -> Feed | None:
        """A sample, cut or continued with the next ones until its longest free axis has this length."""
        feeds = [*self._feeds[start:], *self._feeds[:start]]
        now, feed = max(feeds[0][name].shape[axis] for name in axes for axis in axes[name]), dict(feeds[0])
        for name in filter(axes.get, axes):
            shape, last = list(feed[name].shape), axes[name][-1]
            others = np.delete(shape, last).tolist()
            alike = [each[name] for each in feeds if np.delete(each[name].shape, last).tolist() == others]
            for axis in axes[name]:
                shape[axis] = max(shape[axis] * length // max(now, 1), 1)
            if math.prod(shape) > _MOST_ELEMENTS:
                return None
            feed[name] = resized(np.concatenate(alike, last), shape)
        for name in (name for name in map(name_of, self._roles.positions) if axes[name]):
            feed[name] = np.indices(feed[name].shape, feed[name].dtype)[axes[name][-1]]
        return guessed(feed, full_lengths(self._model))

    def _long_past(self, decoder: Decoder) -> Iterator[Feed]:
        """Steps at the last position, on a past that the model wrote itself from the text of all samples."""
        free = [value for value, axis in decoder.axes.items() if (dims(value) or [])[axis] is None]
        if not free or decoder.in_place:
            return
        tables = [int(span.high) + 1 for value in decoder.positions if (span := expected_range(value)) and span.high]
        limit = min(filter(None, [self._positions or POSITIONS, *tables]))
        for last in dict.fromkeys([limit, *(length for length in _LENGTHS if length < limit)]):
            if last < 2 * max(sum(decoder.lengths(feed)) for feed in self._feeds):
                return
            with contextlib.suppress(RunError):
                yield from self._steps_at(decoder, last)
                return

    def _steps_at(self, decoder: Decoder, last: int) -> list[Feed]:
        like, name = self._feeds[0], name_of(decoder.tokens)
        text = np.concatenate([feed[name][:1] for feed in self._feeds], 1)

        def step(caches: Feed, past: int, count: int, start: int) -> Feed:
            shapes = decoder.shapes({**like, **caches}, past, count)
            feed = {each: resized(array, shapes[each]) for each, array in {**like, **caches}.items()}
            feed[name] = resized(np.roll(text, -start, 1), shapes[name])
            return decoder.attending(decoder.placed(feed), like)

        caches: Feed = {}
        past, new = 0, decoder.lengths(step({}, 0, 1, 0))[1]
        for _ in range(_MOST_CHUNKS):
            feed = step(caches, past, min(_CHUNK, last - new - past), past)
            caches = decoder.fed_back(feed, self._session(feed))
            past = decoder.lengths({**feed, **caches})[0]
            if past >= last - new or past * self._bytes > _BYTES_FOR_PAST:
                break
        steps = [step(caches, last - new, 1, start) for start in range(min(self._count, 4))]  # a shorter past repeats
        return [feed for feed in steps if _is_finite(self._session(feed))]


def _is_finite(outputs: Sequence[Array]) -> bool:
    arrays = [array for array in outputs if isinstance(array, np.ndarray) and array.dtype.kind == "f"]
    return all(np.isfinite(array).all() for array in arrays)


def _has_trip_count(loop: ir.Node) -> bool:
    count = optional_operand(loop, 0)
    return count is not None and ((trips := array_of(count)) is None or bool((trips <= _MOST_ELEMENTS).all()))
