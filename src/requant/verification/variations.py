"""Inputs that vary what a model leaves free: batch, symbolic sizes, flags and masks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.decoders.feeding import Decoder
from requant.execution.child import survives_crashes
from requant.execution.session import Feed, Session
from requant.execution.stepper import reference_session
from requant.graph.edit import Edit
from requant.graph.interface import fed_inputs
from requant.graph.nodes import is_float, name_of
from requant.graph.save import weight_bytes
from requant.grid import Array
from requant.samples.extremes import TURNS
from requant.samples.fitted_samples import resized
from requant.samples.generate import compared_with, expected_range, generate, is_switch
from requant.samples.guesses import Guesses, full_lengths, guessed, guesses
from requant.samples.samples import Samples
from requant.support.errors import RunError
from requant.verification.free_sizes import MOST_SYMBOLS, SMALL_ENOUGH, FreeSizes, ways_to_size
from requant.verification.harness.loops import limit_loops, open_loops
from requant.verification.size_solver import Sizes

_USUAL_SIZES = (32, 224, 256)
"""Tried in turn for symbolic dimensions, until the model runs."""
_OTHER_SIZES = (64, 128, 512, 16, 8, 4, 3, 2, 80, 96, 120, 384, 480, 640, 1024, 16_000, 48_000, 160_000, 480_000)
"""For what shape inference cannot follow."""
_LONGEST = 1024
_SIGNAL_CHANNELS = 8
"""Only an input with so few values at each step, as sound has, is made longer than `_LONGEST` on a guess."""
_MOST_GUESSES = 100
_MOST_TIMED_TRIPS = 1024
_MOST_TRIALS, _FEWEST_TRIALS, _TRIAL_BYTES = 500, 24, 1 << 34
"""The search ends once its runs have read so many bytes of weights, within these counts."""
_HEAD_SIZES = (64, 128, 32, 96, 80, 256, 16, 8)
"""Tried for what a decoder leaves free besides its lengths."""
PROMPT_LENGTH = 16
_GENERATED_FRAMES = 32
_MOST_ELEMENTS = 2**27


class Case(NamedTuple):
    feed: Feed
    outputs: list[Array]
    name: str = ""
    """For a decoder, the use that it stands for. The outputs for each are judged on their own."""


class Variations:
    """Makes cases on which `session` runs. Inputs with no range take that of their like in `shown`. A decoder gets no
    more than so many `positions`."""

    def __init__(
        self,
        session: Session,
        model: ir.Model,
        samples: Sequence[Feed] = (),
        shown: ir.Model | None = None,
        positions: int | None = None,
    ):
        self._session, self._samples, self._rng = session, samples, np.random.default_rng(0)
        self._model, self._inputs = model, fed_inputs(model)
        twins, self._ranged = _twins(model, shown), _ranged(model, shown)
        self._free = FreeSizes(model)
        self.decoder = Decoder.of(model)
        counted = self.decoder.positions if self.decoder else ()
        tables = [expected_range(each) for value in counted for each in (value, twins.get(value.name, value))]
        limits = [positions, *(int(span.high) + 1 for span in tables if span and span.high)]
        self.positions = min(filter(None, limits), default=None)
        self._lengths = {} if self.decoder else full_lengths(model)
        self._guesses: Guesses = {}
        self._switches = [v for v in self._inputs if is_switch(v) and v not in counted and v.name not in self._lengths]
        self._usual: Sizes = self._free.sizes_in(samples[0]) if samples else {}
        self._error: RunError | None = None

    def usual(self, given: Feed | None = None) -> Case:
        """A generated input that the model takes. It holds what is `given`."""
        ways, self._usual = self._ways(given := given or {}), {}
        self._free, self._guesses = ways[0], {}
        count = min(max(_TRIAL_BYTES // (weight_bytes(self._model) + 1), _FEWEST_TRIALS), _MOST_TRIALS)
        feeds = itertools.chain(() if given else self._prompts(), itertools.islice(self._trials(ways, given), count))
        if (case := self._first_that_runs(feeds)) is None:
            assert self._error is not None
            remedy = "give real inputs with `--samples`, or their sizes with `--input-shape`"
            raise RunError(f"{self._error.message} (on generated inputs)", "" if given else remedy)
        if given:
            return case
        case = self._with_fuller_outputs(case)
        self._usual = self._free.sizes_in(case.feed)
        return self._with_own_past(case) or case

    def likeliest(self) -> Feed:
        """The input that should run, by what the graph says. It is not tried."""
        self._free, self._guesses = self._ways({})[0], self._lengths
        return self._feed(next(self._free.roomy(self._free.shrunk(self._free.sizes(1, _USUAL_SIZES[:1])))))

    def other(self) -> list[Case]:
        """A feed that differs from the usual in all that it can, with flags off and the ends of masks cleared."""
        if self._samples and not (self._usual or self._switches):
            return []
        usual = [self._usual[symbol] for symbol in self._free.lengths]
        odd = [size + 2 * (size in usual) for size in (19, 13, 23, 11)]
        batch = 3 if 2 in (self._usual[symbol] for symbol in self._free.batches) else 2
        wide = [size + 32 if size <= 32 else size - 32 for size in usual]

        def choices() -> Iterator[Sizes]:
            for each in (batch, 1):
                yield from (self._free.sizes(each, sizes) for sizes in (odd, [*wide[:1], *usual[1:]], wide))
                yield self._free.solved(self._free.sizes(each, [size * 3 // 2 for size in usual]), self._free.batches)
                yield self._free.sizes(each, usual)

        feeds = (self._feed(sizes, self._switches, flat=True) for sizes in self._related(choices()))
        plain = (self._feed(sizes, flat=True) for sizes in self._related(itertools.chain(choices(), [self._usual])))
        cases = filter(None, (self._first_that_runs([feed]) for feed in itertools.chain(feeds, plain)))
        if (first := next(cases, None)) is None or any(map(np.size, first.outputs)):
            return list(filter(None, [first]))
        return [next((case for case in cases if any(map(np.size, case.outputs))), first)]

    def edges(self) -> list[Case]:
        """Sizes of 1 and of 0, lengths that leave a third as padding, and each flag off on its own."""
        lengths, cases = self._free.lengths[:MOST_SYMBOLS], []
        small = self._free.sizes(1, [min(self._usual[symbol], 32) for symbol in self._free.lengths])
        wishes = [dict.fromkeys(small, 1)] * bool(lengths) + [{each: 1} for each in lengths if len(lengths) > 1]
        if survives_crashes():  # some kernels crash on an empty tensor, as InstanceNormalization does
            wishes += [{each: 0} for each in [*lengths, *self._free.batches][:MOST_SYMBOLS]]
        for wish in wishes:
            choices = self._related([{**small, **wish}, {**self._usual, **wish}])
            fitting = (sizes for sizes in choices if len(wish) > 1 or wish.items() <= sizes.items())
            cases.append(self._first_that_runs(map(self._feed, fitting)))
        for name in list(self._lengths)[:MOST_SYMBOLS]:
            feed = self._feed(self._usual)
            cases.append(self._first_that_runs([{**feed, name: np.asarray(feed[name] - feed[name] // 3)}]))
        for switch in self._switches[:MOST_SYMBOLS] if len(self._switches) > 1 else ():
            cases.append(self._first_that_runs([self._feed(self._usual, [switch])]))
        return list(filter(None, cases))

    def branching(self) -> Iterator[Case]:
        """Inputs that may turn a test on the data: of one sign, faint and blank, and around what is tested for."""
        feed = self._feed(self._usual)
        floats = {name: array for name, array in feed.items() if array.dtype.kind == "f"}
        changes = [{name: np.asarray(turn(array)) for name, array in floats.items()} for turn in TURNS if floats]
        for value in self._inputs:
            numbers = (number + offset for number in compared_with(value)[:MOST_SYMBOLS] for offset in (0, 1, -1))
            changes += [{name_of(value): np.full_like(feed[name_of(value)], number)} for number in numbers]
        return filter(None, (self._first_that_runs([{**feed, **change}]) for change in changes))

    def unvaried(self, feeds: Sequence[Feed]) -> Iterator[str]:
        """What had one size or one value in all of these, in words."""
        sizes = [self._free.sizes_in(feed) for feed in feeds]
        for symbol, size in self._usual.items():
            if all(each[symbol] == size for each in sizes):
                name, axis = next((n, axes.index(symbol)) for n, axes in self._free.axes.items() if symbol in axes)
                yield f"any size but {size} for axis {axis} of `{name}`"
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
        """The arrays of a feed that have another shape, cropped or repeated. An empty one gives zeros."""
        return {name: resized(feed[name], shape) for name, shape in shapes.items() if list(feed[name].shape) != shape}

    def run(self, feed: Feed) -> list[Array]:
        """The session, for the inputs that a result is meant for."""
        if self.decoder and self.positions and self.decoder.next_position(feed) > self.positions:
            raise RunError(f"It needs more than {self.positions} positions.")
        return self._session(feed)

    def _ways(self, given: Feed) -> list[FreeSizes]:
        for value in self._inputs:
            if value.dtype is None or not isinstance(value.type, ir.TensorType):
                raise RunError(f"No input can be generated for `{value.name}`, which declares no tensor type.")
        ways = ways_to_size(self._model, given)
        if not given and ways[0].elements(ways[0].sizes(1, [1])) > _MOST_ELEMENTS:
            remedy = "give real inputs with `--samples`, or smaller sizes"
            raise RunError("Its inputs are too large to generate.", remedy)
        return ways

    def _trials(self, ways: Sequence[FreeSizes], given: Feed) -> Iterator[Feed]:
        """Feeds that may run, without repeats. The way and the guesses that made each stay in force."""
        seen = set()
        for way, wish, chosen in self._plans(ways, given):
            self._free, self._guesses, sizes = way, chosen, {**wish, **way.sizes_in(given)}
            key = *(tuple(self._free.shape(name, sizes)) for name in self._free.axes), *self._guesses.items()
            if key not in seen and self._free.elements(sizes) <= _MOST_ELEMENTS:
                seen.add(key)
                yield {**self._feed(sizes), **given}

    def _plans(self, ways: Sequence[FreeSizes], given: Feed) -> Iterator[tuple[FreeSizes, Sizes, Guesses]]:
        """Common sizes, then those that follow from the graph, then other values for the inputs that steer the model,
        and then sizes at a guess. Sizes of 1 come late, since they test little."""

        def solved(way: FreeSizes, length: int, batch: int = 1) -> Iterator[Sizes]:
            pinned = way.sizes_in(given)
            return way.roomy({**way.shrunk(way.sizes(batch, [length])), **pinned}, pinned)

        def steered(way: FreeSizes, sizes: Sizes) -> Iterator[tuple[FreeSizes, Sizes, Guesses]]:
            blank = {name: np.broadcast_to(0, way.shape(name, sizes)) for name in way.axes}
            choices = guesses([value for value in self._inputs if value.name not in given], blank)
            return ((way, sizes, each) for each in itertools.islice(choices, _MOST_GUESSES))

        first = ways[0]
        common = [first.shrunk(first.sizes(1, [size])) for size in _USUAL_SIZES]
        for usual in (self._lengths, {}):
            yield from ((first, relation(sizes), usual) for sizes in common for relation in first.relations())
            yield from ((way, sizes, usual) for way in ways for sizes in solved(way, _USUAL_SIZES[0]))
        yield from steered(first, next(solved(first, _USUAL_SIZES[0])))
        for size in _OTHER_SIZES:
            for way in ways[:2]:
                if size <= _LONGEST or self._is_signal(way, size):
                    sizes = next(solved(way, size, 1 if way.lengths else size))
                    yield from ((way, sizes, usual) for usual in (self._lengths, {}))
        yield from ((first, relation(first.sizes(1, [1])), {}) for relation in first.relations())
        yield from ((way, next(solved(way, _USUAL_SIZES[0], batch)), {}) for batch in (2, 4, 32) for way in ways[:2])
        for way, size in itertools.product(ways[:2], (_USUAL_SIZES[0], 512, 16_000)):
            if size <= _LONGEST or self._is_signal(way, size):
                yield from steered(way, next(solved(way, size)))

    def _is_signal(self, way: FreeSizes, size: int) -> bool:
        """Attention over so many tokens, or an image so wide, would exhaust the memory."""
        sizes = way.sizes(1, [size]) if way.lengths else way.sizes(size, [])
        counts = {value: math.prod(way.shape(name_of(value), sizes)) for value in self._inputs}
        long = [value for value, count in counts.items() if count >= size]
        return any(map(is_float, long)) and all(counts[value] <= _SIGNAL_CHANNELS * size for value in long)

    def _with_fuller_outputs(self, case: Case) -> Case:
        """An input that is shorter than a slice or a window may run, and give nothing to compare."""
        if self.decoder or not self._free.count or all(map(np.size, case.outputs)):
            return case
        sizes = self._free.sizes_in(case.feed)
        choices = (each for each in self._free.roomy(sizes) if each != sizes)
        other = self._first_that_runs(self._feed(each) for each in choices if self._free.elements(each) <= SMALL_ENOUGH)
        return other if other and all(map(np.size, other.outputs)) else case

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
            sizes = self._free.sizes(1, [size])
            blank = {
                name_of(value): np.broadcast_to(0, self._free.shape(name_of(value), sizes)) for value in self._inputs
            }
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

    def _related(self, choices: Iterable[Sizes]) -> Iterator[Sizes]:
        """Each choice under the relations that the usual sizes satisfy, without repeats or growth."""
        relations = [relation for relation in self._free.relations() if relation(self._usual) == self._usual]
        limit = max(SMALL_ENOUGH, 3 * self._free.elements(self._usual))
        seen: list[Sizes] = []
        for sizes in (relation(choice) for choice in choices for relation in relations):
            if sizes not in seen and self._free.elements(sizes) <= limit:
                seen.append(sizes)
                yield sizes

    def _feed(self, sizes: Sizes, cleared: Sequence[ir.Value] = (), *, flat: bool = False) -> Feed:
        feed = {}
        for value in self._inputs:
            given = [sample[name_of(value)] for sample in self._samples]
            shape = self._free.shape(name_of(value), sizes) if value.name in self._free.axes else list(given[0].shape)
            if (array := _resized(given, shape)) is None:
                array = generate(self._ranged[value], shape, self._rng, flat=flat)
            feed[name_of(value)] = array
        usual = guessed(feed, self._guesses)
        if self.decoder and not self._samples:
            usual = self.decoder.attending(self.decoder.placed(usual))
        return {**usual, **{name: _cleared(usual[name]) for name in map(name_of, cleared)}}


def generated_frames(model: ir.Model, like: Feed, shown: ir.Model | None) -> list[Feed]:
    """Feeds with other data than this one, and the same settings."""
    rng = np.random.default_rng(0)
    data = {
        name_of(value): ranged
        for value, ranged in _ranged(model, shown).items()
        if value.name in like and (expected_range(ranged) or (is_float(value) and like[name_of(value)].size > 1))
    }
    return [
        {**like, **{name: generate(value, list(like[name].shape), rng, flat=False) for name, value in data.items()}}
        for _ in range(_GENERATED_FRAMES)
    ]


def _twins(model: ir.Model, shown: ir.Model | None) -> dict[str | None, ir.Value]:
    types = {value.name: value.type for value in fed_inputs(model)}
    return {v.name: v for v in fed_inputs(shown) if v.type == types.get(v.name)} if shown else {}


def _ranged(model: ir.Model, shown: ir.Model | None) -> dict[ir.Value, ir.Value]:
    """For each input, the one whose range it takes."""
    twins = _twins(model, shown)
    return {v: v if expected_range(v) or v.name not in twins else twins[v.name] for v in fed_inputs(model)}


def usual_feed(session: Session, model: ir.Model, samples: Samples | None) -> Feed:
    """The first sample, or else a generated input. The session has run on it."""
    if samples is None and open_loops(model):
        limit_loops(Edit(limited := model.clone()), _MOST_TIMED_TRIPS)
        try:
            feed = Variations(reference_session(limited), model).usual().feed
        except RunError as error:
            cause = f"No generated input runs and ends its Loops within {_MOST_TIMED_TRIPS} iterations."
            raise RunError(cause, error.remedy) from error
        session(feed)
        return feed
    if samples is None:
        return Variations(session, model).usual().feed
    session(feed := next(iter(samples)))
    return feed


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
