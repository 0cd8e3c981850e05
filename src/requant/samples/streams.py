"""Samples in order are the frames of a stream, and each takes the state that the one before it gave."""

from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import onnx_ir as ir

from requant.decoders.feeding import Decoder
from requant.decoders.roles import Roles
from requant.execution.session import Feed
from requant.execution.stepper import reference_session
from requant.graph.edit import copy_of
from requant.graph.interface import fed_inputs
from requant.graph.nodes import dims, fits, name_of
from requant.grid import Array
from requant.samples.sources import Spool
from requant.support.errors import InputError

T = TypeVar("T")
_LEAD_IN = 15
"""How many frames run before one that is judged on its own, so that rounding has time to build up in the state."""


class States:
    """The inputs of a model that are fed back."""

    def __init__(self, model: ir.Model) -> None:
        found = Roles(model).states
        self.places = {name_of(value): place for value, place in found.items()}
        """For each state input, the index of its output."""
        self._inputs = {name_of(value): value for value in fed_inputs(model)}
        decoder = Decoder.of(model) if found else None
        self._growing = {name_of(past): axis for past, axis in decoder.axes.items()} if decoder else {}

    def __bool__(self) -> bool:
        return bool(self.places)

    def first(self, frame: Feed) -> dict[str, Array]:
        """The state at the start of a stream: what the frame gives, or else zeros."""
        return {name: frame[name] if name in frame else self._zeros(name, frame) for name in self.places}

    def after(self, outputs: Sequence[Array]) -> dict[str, Array]:
        return {name: np.asarray(outputs[place]) for name, place in self.places.items()}

    def without(self, feed: Feed) -> Feed:
        return {name: array for name, array in feed.items() if name not in self.places}

    def misfit(self, state: Feed) -> str | None:
        """The name of an input that cannot take what it is fed back."""
        shaped = (name for name in state if self._inputs[name].shape is not None)
        return next((name for name in shaped if not fits(self._inputs[name], state[name].shape)), None)

    def batch_of(self, frame: Feed) -> int:
        batched = (name for name in self.without(frame) if (dims(self._inputs[name]) or [1])[0] is None)
        return next((len(frame[name]) for name in batched), 1)

    def _zeros(self, name: str, frame: Feed) -> Array:
        value = self._inputs[name]
        if value.shape is None or value.dtype is None:
            remedy = "give its shape with `--input-shape`, or its first value in the samples"
            raise InputError(f"the model does not state the shape of the state `{name}`", remedy)
        sides = (zip(self._inputs[each].shape or (), array.shape, strict=False) for each, array in frame.items())
        known = {size.value: n for side in sides for size, n in side if isinstance(size, ir.SymbolicDim) and size.value}
        # A state's one free size is the batch, even where the exporter gave it no name.
        other = self.batch_of(frame) if (dims(value) or []).count(None) == 1 else 1
        shape = [
            size
            if isinstance(size, int)
            else 0
            if axis == self._growing.get(name)
            else known.get(size.value or "", other)
            for axis, size in enumerate(value.shape)
        ]
        return np.zeros(shape, value.dtype.numpy())


class Frame(dict[str, Array]):
    """A feed of a stream, which knows the frames that lead up to it."""

    def __init__(self, feed: Feed, position: int, lead_in: Sequence[Feed], states: States) -> None:
        super().__init__(feed)
        self.position, self.lead_in, self.states = position, lead_in, states

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a runtime's process needs only the arrays


class Stream:
    """The states that a model gives over some samples. `read` gives those samples as they are, and at each of the
    `starts` a new recording begins."""

    def __init__(
        self, model: ir.Model, states: States, read: Callable[[], Iterable[Feed]], starts: Container[int]
    ) -> None:
        self._model, self._states, self._read, self._starts = copy_of(model), states, read, starts

    def frames(self, positions: Collection[int]) -> Iterator[Frame]:
        wanted, last, before = set(positions), max(positions), deque[Feed](maxlen=_LEAD_IN)
        # A TFLite file or a library has no graph to run here. Its caller feeds the state back.
        recorded = iter(self._recorded) if last and len(self._model.graph) else None
        for position, (sample, starts) in enumerate(self._recordings()):
            if starts:
                before.clear()
            feed = {**sample, **(next(recorded) if recorded else self._states.first(sample))}
            if position in wanted:
                yield Frame(feed, position, list(before), self._states)
            if position == last:
                return
            before.append(feed)

    def _recordings(self) -> Iterator[tuple[Feed, bool]]:
        """Each sample, and whether it is the first of a recording."""
        batch = None
        for position, sample in enumerate(self._read()):
            old, batch = batch, self._states.batch_of(sample)
            yield sample, position in self._starts or batch != old

    @cached_property
    def _recorded(self) -> Spool:
        return Spool(self._run())

    def _run(self) -> Iterator[Feed]:
        session, state = reference_session(self._model), dict[str, Array]()
        for position, (sample, starts) in enumerate(self._recordings()):
            yield (state := self._states.first(sample) if starts else state)
            state = self._states.after(session({**sample, **state}))
            broken = (name for name, array in state.items() if array.dtype.kind == "f" and not np.isfinite(array).all())
            if name := self._states.misfit(state) or next(broken, None):
                message = f"after sample {position + 1}, the state `{name}` has another shape, or is not finite"
                raise InputError(message, "check that `--state INPUT=OUTPUT` names the output that is fed back to it")


class OnOwnState(Generic[T]):
    """Runs a version of the model on the state that it gave itself. A frame continues from the last one that ran,
    if it can, and otherwise its lead-in runs first. A feed that is not a `Frame` runs as it is."""

    def __init__(self, run: Callable[[int, Feed], T], outputs: Callable[[T], Sequence[Array]]) -> None:
        self._run, self._outputs = run, outputs
        self._next, self._state = -1, dict[str, Array]()

    def __call__(self, position: int, feed: Feed) -> T:
        if not isinstance(feed, Frame):
            return self._run(position, feed)
        first = feed.position - len(feed.lead_in)
        if not (feed.lead_in and first < self._next <= feed.position):
            self._next, self._state = first, {}
        for each in [*feed.lead_in, feed][self._next - first :]:
            result = self._run(self._next, {**each, **self._state})
            self._next, self._state = self._next + 1, feed.states.after(self._outputs(result))
        return result


def on_own_state(predict: Callable[[int, Feed], Mapping[str, Array]]) -> Callable[[int, Feed], Any]:
    """For a function that gives the outputs by name, in their order."""
    return OnOwnState(predict, lambda outputs: list(outputs.values()))
