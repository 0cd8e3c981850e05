"""Inputs that vary what a model leaves free: batch, symbolic sizes, flags and masks."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.errors import RunError
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of, rank
from requant.grid import Array
from requant.runtimes.child import survives_crashes
from requant.runtimes.decoder import Decoder
from requant.runtimes.fitted_samples import resized
from requant.runtimes.generate import compared_with, expected_range, generate, is_switch
from requant.runtimes.samples import Samples
from requant.runtimes.session import Feed, Session

Sizes = Mapping[Hashable, int]
Relation = Callable[[Sizes], Sizes]
"""Makes sizes agree with each other, in one of the ways that a model may need."""

_USUAL_SIZES = (32, 224, 256, 1)
"""Tried in turn for symbolic dimensions, until the model runs."""
_HEAD_SIZES = (64, 128, 32, 96, 80, 256, 16, 8)
"""The same for what a decoder leaves free besides its lengths."""
PROMPT_LENGTH = 16
_SMALL_ENOUGH, _MOST_ELEMENTS = 2**22, 2**27
_MOST_SYMBOLS = 4
"""So many are each set to 0 and to 1, and tried as the sum of two others."""


class Case(NamedTuple):
    feed: Feed
    outputs: list[Array]
    name: str = ""
    """For a decoder, the use that it stands for. The outputs for each are judged on their own."""


class Variations:
    """Its methods give cases on which `session` runs. Inputs with no range take that of their like in `shown`.
    A decoder gets no more than so many `positions`."""

    def __init__(
        self,
        session: Session,
        model: ir.Model,
        samples: Sequence[Feed] = (),
        shown: ir.Model | None = None,
        positions: int | None = None,
    ):
        self._session, self._samples, self._rng = session, samples, np.random.default_rng(0)
        self._inputs = fed_inputs(model)
        twins = {value.name: value for value in fed_inputs(shown)} if shown else {}
        self._ranged = {v: v if expected_range(v) or v.name not in twins else twins[v.name] for v in self._inputs}
        self._axes = {value: list(_symbols(value)) for value in self._inputs if value.shape is not None}
        symbols = [
            (axis, each) for axes in self._axes.values() for axis, each in enumerate(axes) if type(each) is not int
        ]
        self._lengths = list(dict.fromkeys(symbol for axis, symbol in symbols if axis))
        self._batches = [each for each in dict.fromkeys(symbol for _, symbol in symbols) if each not in self._lengths]
        self.decoder = Decoder.of(model)
        counted = self.decoder.positions if self.decoder else ()
        tables = [expected_range(each) for value in counted for each in (value, twins.get(value.name, value))]
        limits = [positions, *(int(span.high) + 1 for span in tables if span and span.high)]
        self.positions = min(filter(None, limits), default=None)
        self._switches = [value for value in self._inputs if is_switch(value) and value not in counted]
        self._relations = list(self._possible_relations())
        self._usual: Sizes = self._sizes_in(samples[0]) if samples else {}
        self._error: RunError | None = None

    def usual(self) -> Case:
        """A generated input of a size that the model takes."""
        for value in self._inputs:
            if value.shape is None or value.dtype is None or not isinstance(value.type, ir.TensorType):
                message = f"No input can be generated for `{value.name}`, which declares no tensor shape."
                raise RunError(message, "give real inputs with `--samples`, or a shape with `--input-shape`")
        choices = [self._shrunk(self._sizes(1, [size])) for size in _USUAL_SIZES]
        if self._elements(choices[-1]) > _MOST_ELEMENTS:
            raise RunError(
                "Its inputs are too large to generate.", "give real inputs with `--samples`, or smaller sizes"
            )
        feeds = itertools.chain(self._prompts(), (self._feed(sizes) for sizes in self._related(choices)))
        if (case := self._first_that_runs(feeds)) is None:
            assert self._error is not None
            raise RunError(f"{self._error.message} (on generated inputs)", "give real inputs with `--samples`")
        self._usual = self._sizes_in(case.feed)
        return self._with_own_past(case) or case

    def other(self) -> list[Case]:
        """One that differs from the usual in all that it can, with flags off and the ends of masks cleared."""
        if self._samples and not (self._usual or self._switches):
            return []
        usual = [self._usual[symbol] for symbol in self._lengths]
        odd = [size + 2 * (size in usual) for size in (19, 13, 23, 11)]
        batch = 3 if 2 in (self._usual[symbol] for symbol in self._batches) else 2
        wide = [size + 32 if size <= 32 else size - 32 for size in usual]
        lengths = (odd, [*wide[:1], *usual[1:]], wide, usual)
        choices = [self._sizes(each, sizes) for each in (batch, 1) for sizes in lengths]
        feeds = (self._feed(sizes, self._switches, flat=True) for sizes in self._related(choices))
        plain = (self._feed(sizes, flat=True) for sizes in self._related([*choices, self._usual]))
        return list(filter(None, [self._first_that_runs(itertools.chain(feeds, plain))]))

    def edges(self) -> list[Case]:
        """Sizes of 1 and of 0, and each flag off on its own."""
        lengths, cases = self._lengths[:_MOST_SYMBOLS], []
        small = self._sizes(1, [min(self._usual[symbol], 32) for symbol in self._lengths])
        wishes = [dict.fromkeys(small, 1)] * bool(lengths) + [{each: 1} for each in lengths if len(lengths) > 1]
        if survives_crashes():  # some kernels crash on an empty tensor, as InstanceNormalization does
            wishes += [{each: 0} for each in [*lengths, *self._batches][:_MOST_SYMBOLS]]
        for wish in wishes:
            choices = self._related([{**small, **wish}])
            fitting = (sizes for sizes in choices if len(wish) > 1 or wish.items() <= sizes.items())
            cases.append(self._first_that_runs(map(self._feed, fitting)))
        for switch in self._switches[:_MOST_SYMBOLS] if len(self._switches) > 1 else ():
            cases.append(self._first_that_runs([self._feed(self._usual, [switch])]))
        return list(filter(None, cases))

    def branching(self) -> Iterator[Case]:
        """Inputs that may turn a test on the data: of one sign, faint and blank, and around what is tested for."""
        feed = self._feed(self._usual)
        floats = {name: array for name, array in feed.items() if array.dtype.kind == "f"}
        turns = (np.abs, lambda x: -np.abs(x), lambda x: x / 64, np.zeros_like)
        changes = [{name: np.asarray(turn(array)) for name, array in floats.items()} for turn in turns if floats]
        for value in self._inputs:
            numbers = (number + offset for number in compared_with(value)[:_MOST_SYMBOLS] for offset in (0, 1, -1))
            changes += [{name_of(value): np.full_like(feed[name_of(value)], number)} for number in numbers]
        return filter(None, (self._first_that_runs([{**feed, **change}]) for change in changes))

    def unvaried(self, feeds: Sequence[Feed]) -> Iterator[str]:
        """What had one size or one value in all of these, in words."""
        sizes = [self._sizes_in(feed) for feed in feeds]
        for symbol, size in self._usual.items():
            if all(each[symbol] == size for each in sizes):
                value, axis = next((v, axes.index(symbol)) for v, axes in self._axes.items() if symbol in axes)
                yield f"any size but {size} for axis {axis} of `{value.name}`"
        for name in map(name_of, self._switches):
            if len(seen := np.unique(np.concatenate([feed[name].ravel() for feed in feeds]))) == 1:
                yield f"any value but {seen[0]} in `{name}`"

    def tokens(self, value: ir.Value, shape: list[int], turn: int) -> Array:
        """For an input whose axis 1 is a sequence: the next ones in the text of all samples, or generated ones."""
        given = [array[:1] for sample in self._samples if (array := sample[name_of(value)]).size]
        if not given or any(array.shape[2:] != tuple(shape[2:]) for array in given):
            return generate(self._ranged[value], shape, self._rng, flat=False)
        return resized(np.roll(np.concatenate(given, 1), -turn * shape[1], 1), shape)

    def reshaped(self, feed: Feed, shapes: Mapping[str, list[int]]) -> Feed:
        """Those of its arrays that have another shape, cropped or repeated. An empty one gives zeros."""
        return {name: resized(feed[name], shape) for name, shape in shapes.items() if list(feed[name].shape) != shape}

    def run(self, feed: Feed) -> list[Array]:
        """The session, for the inputs that a result is meant for."""
        if self.decoder and self.positions and self.decoder.next_position(feed) > self.positions:
            raise RunError(f"It needs more than {self.positions} positions.")
        return self._session(feed)

    def _with_own_past(self, case: Case) -> Case | None:
        """A past that cannot be empty is drawn from what the model writes, as it holds nothing else in use."""
        places = {name_of(past): self.decoder.caches[past] for past in self.decoder.axes} if self.decoder else {}
        blank = {name: np.zeros_like(past) for name in places if (past := case.feed[name]).size}
        if not blank or (first := self._first_that_runs([{**case.feed, **blank}])) is None:
            return None
        written = {name: rows[rows != 0] for name in blank if (rows := first.outputs[places[name]]).any()}
        pasts = {name: self._rng.choice(rows, blank[name].shape) for name, rows in written.items()}
        return self._first_that_runs([{**first.feed, **pasts}])

    def _prompts(self) -> Iterator[Feed]:
        """For a decoder: some tokens, and no past if it can do without."""
        seen = []
        for size in _HEAD_SIZES if self.decoder else ():
            assert self.decoder is not None
            sizes = self._sizes(1, [size])
            blank = {name_of(value): np.broadcast_to(0, self._shape(value, sizes)) for value in self._inputs}
            if (shapes := self.decoder.shapes(blank, 0, PROMPT_LENGTH)) not in seen:
                seen.append(shapes)
                feed = {
                    name_of(v): generate(self._ranged[v], shapes[name_of(v)], self._rng, flat=False)
                    for v in self._inputs
                }
                yield self.decoder.attending(self.decoder.placed(feed))

    def _first_that_runs(self, feeds: Iterable[Feed]) -> Case | None:
        for feed in feeds:
            try:
                return Case(feed, self.run(feed))
            except RunError as error:
                self._error = self._error or error
        return None

    def _possible_relations(self) -> Iterator[Relation]:
        """Sizes are free; or one is the sum of two, as a mask covers the past and the new tokens; or all are one."""
        yield lambda sizes: sizes
        lengths = sorted(self._lengths, key=lambda symbol: not any(word in str(symbol) for word in ("+", "total")))
        for total in lengths[:_MOST_SYMBOLS]:
            others = [each for each in lengths[:_MOST_SYMBOLS] if each != total]
            for first, second in itertools.combinations(others, 2):
                yield partial(_summed, total, first, second)
        yield lambda sizes: {**sizes, **dict.fromkeys(lengths, min((sizes[each] for each in lengths), default=0))}

    def _related(self, choices: Iterable[Sizes]) -> Iterator[Sizes]:
        """Each choice under the relations that the usual sizes satisfy, without repeats or growth."""
        relations = [
            relation for relation in self._relations if not self._usual or relation(self._usual) == self._usual
        ]
        limit = max(_SMALL_ENOUGH, 3 * self._elements(self._usual)) if self._usual else math.inf
        seen: list[Sizes] = []
        for sizes in (relation(choice) for choice in choices for relation in relations):
            if sizes not in seen and self._elements(sizes) <= limit:
                seen.append(sizes)
                yield sizes

    def _sizes(self, batch: int, lengths: Sequence[int]) -> Sizes:
        return {**dict.fromkeys(self._batches, batch), **dict(zip(self._lengths, itertools.cycle(lengths)))}

    def _shrunk(self, sizes: Sizes) -> Sizes:
        while self._elements(sizes) > _SMALL_ENOUGH and max(sizes.values(), default=1) > 1:
            sizes = {symbol: max(1, size // 2) for symbol, size in sizes.items()}
        return sizes

    def _shape(self, value: ir.Value, sizes: Sizes) -> list[int]:
        return [each if type(each) is int else sizes[each] for each in self._axes[value]]

    def _elements(self, sizes: Sizes) -> int:
        return sum(math.prod(self._shape(value, sizes)) for value in self._axes)

    def _sizes_in(self, feed: Feed) -> Sizes:
        pairs = (
            pair for value, axes in self._axes.items() for pair in zip(axes, feed[name_of(value)].shape, strict=True)
        )
        return {symbol: size for symbol, size in pairs if type(symbol) is not int}

    def _feed(self, sizes: Sizes, cleared: Sequence[ir.Value] = (), *, flat: bool = False) -> Feed:
        feed = {}
        for value in self._inputs:
            given = [sample[name_of(value)] for sample in self._samples]
            shape = self._shape(value, sizes) if value in self._axes else list(given[0].shape)
            if (array := _resized(given, shape)) is None:
                array = generate(self._ranged[value], shape, self._rng, flat=flat)
            feed[name_of(value)] = array
        usual: Feed = feed
        if self.decoder and not self._samples:
            usual = self.decoder.attending(self.decoder.placed(feed))
        return {**usual, **{name: _cleared(usual[name]) for name in map(name_of, cleared)}}


def usual_feed(session: Session, model: ir.Model, samples: Samples | None) -> Feed:
    """The first sample, or else a generated input. The session has run on it."""
    if samples is None:
        return Variations(session, model).usual().feed
    session(feed := next(iter(samples)))
    return feed


def _symbols(value: ir.Value) -> Iterator[Hashable]:
    """Sizes, and what stands for them. Those without a name of their own go by their place, and so agree."""
    for axis, size in enumerate(value.shape or ()):
        if isinstance(size, int) and size >= 0:
            yield size
        else:
            named = not isinstance(size, int) and size.value and not re.fullmatch(r"_d\d+", size.value)
            yield str(size) if named else ("axis", axis, axis and rank(value))


def _summed(total: Hashable, first: Hashable, second: Hashable, sizes: Sizes) -> Sizes:
    return {**sizes, total: sizes[first] + sizes[second]}


def _resized(arrays: Sequence[Array], shape: Sequence[int]) -> Array | None:
    """Samples, cropped or repeated to a shape. Those of a batch are different ones."""
    if not (arrays := [array for array in arrays if array.size]):
        return None
    alike = [array for array in arrays if array.shape == arrays[0].shape]
    return resized(np.concatenate(alike) if shape else arrays[0], shape)


def _cleared(switch: Array) -> Array:
    """A flag the other way, or a mask whose last third is padding."""
    if switch.size == 1 and switch.ndim < 2:
        return np.asarray(switch == 0, switch.dtype)
    mask = switch.copy()
    if mask.size and mask.all():
        mask[..., -(-2 * mask.shape[-1] // 3) :] = 0
    return mask
