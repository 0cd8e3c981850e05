"""Run the user's model, as it is, on the inputs that a verdict rests on."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from requant.execution.session import Feed, Session
from requant.frontend.inference import infer_operators
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.graph.shapes import infer_shapes
from requant.grid import Array
from requant.samples.extremes import Use, stream_of
from requant.samples.samples import Samples
from requant.samples.streams import States
from requant.support.errors import RunError
from requant.verification.decoding import FEEDBACK, Decoding, Rollout
from requant.verification.harness.harness import Harness, fitted_feed, harnesses
from requant.verification.harness.ports import odd_ports
from requant.verification.replay import Column
from requant.verification.rounding_noise import RoundingNoise
from requant.verification.table_rows import differing_rows
from requant.verification.variations import Case, Variations, generated_frames
from requant.verification.watcher import Watcher

MOST_SAMPLES = 4
_MOST_EXTREMES = 8
"""Of each use."""


@dataclass(frozen=True)
class Cases:
    """The first `typical` are samples, or stand for them, and measure the loss. The others only look for faults."""

    all: Sequence[Case] = ()
    typical: int = 0
    empty_output_feeds: Sequence[Feed] = ()
    """Inputs for which every output is empty. There is nothing to compare, but they should run."""
    rollouts: Sequence[Rollout] = ()
    rolled_out: Mapping[str, Sequence[list[Array]]] = field(default_factory=dict)
    """By use, what a result gave for the rollouts, once they are `rolled_out_by` that."""

    @property
    def feeds(self) -> list[Feed]:
        return [case.feed for case in self.all]

    @property
    def wants(self) -> list[Column]:
        """By output."""
        return [list(column) for column in zip(*(case.outputs for case in self.all), strict=True)]

    def keeping(self, wanted: Callable[[Feed], bool]) -> "Cases":
        """All the typical ones, and some of the others."""
        return replace(self, all=[case for at, case in enumerate(self.all) if at < self.typical or wanted(case.feed)])

    def without_empty(self) -> "Cases":
        """An input that is empty in all the typical ones may be so in the others."""
        typical = self.feeds[: self.typical]

        def filled(feed: Feed) -> bool:
            return all(array.size or not any(each[name].size for each in typical) for name, array in feed.items())

        rollouts = [replace(each, steps=[s for s in each.steps if filled(s.feed)]) for each in self.rollouts]
        return replace(self.keeping(filled), empty_output_feeds=(), rollouts=rollouts)

    def rolled_out_by(self, session: Session) -> "Cases":
        """With what a result gives in each rollout."""
        return replace(self, rolled_out={each.use: each.run(session) for each in self.rollouts if each.judged})

    def like(self, feed: Feed) -> list[Array]:
        """The reference's outputs for the step of a rollout that has the shapes of this feed."""
        steps = [step for each in self.rollouts for step in each.steps]
        alike = (step for step in steps if all(step.feed[name].shape == feed[name].shape for name in feed))
        return next(alike, steps[-1]).outputs


@dataclass
class Reference:
    model: ir.Model
    """In its harness, with types, and with the inferred shapes that the runs bear out."""
    sampled: bool
    cases: Cases = Cases()
    error: RunError | None = None
    """Why there are no cases."""
    disproved: list[str] = field(default_factory=list)
    """The nodes whose inferred shapes the runs contradict."""
    unexercised: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    untouched: bool = False
    """Whether the untouched model is what ran."""
    positions: int | None = None
    """How many the result of a decoder is meant for."""
    harness: Harness = field(default_factory=Harness)
    """A model must be fitted with it before it is run on the cases."""

    @staticmethod
    def of(
        model: ir.Model,
        samples: Samples | None,
        untouched: ir.Model | None = None,
        *,
        vary: bool = True,
        shown: ir.Model | None = None,
        positions: int | None = None,
    ) -> "Reference":
        """What runs is the `untouched` model, unless it holds stale shapes that stop it. `shown` is the model that it
        will be compared with."""
        chosen = [] if samples is None else [fitted_feed(feed, model) for feed in samples.spread(MOST_SAMPLES)]
        errors: dict[bool, RunError] = {}
        for harness in harnesses(model, sampled=samples is not None):
            for runnable in filter(None, (untouched if harness.input_loads else None, model)):
                try:
                    fitted = harness.fit(model)
                    reference = Reference(fitted, samples is not None, positions=positions, harness=harness)
                    watcher = Watcher(fitted if runnable is model else harness.fit(runnable), fitted)
                    reference._run(watcher, chosen, vary, shown)
                    if vary:
                        reference._go_beyond(watcher, None if odd_ports(model) else samples, shown)
                except RunError as error:
                    errors.setdefault(harness.input_loads, error)
                    continue
                for each in dict.fromkeys([model, fitted]) if reference.disproved else ():
                    infer_shapes(each, reference.disproved)
                    infer_operators(each)
                return replace(reference, untouched=runnable is untouched)
        # What stops a model in its harness says more than that the model needs one.
        cause = errors.get(False) or errors[True]
        return Reference(model, samples is not None, error=cause, positions=positions)

    def require(self) -> Cases:
        if self.error is not None:
            raise self.error
        return self.cases

    @cached_property
    def rounding_noise(self) -> RoundingNoise:
        return RoundingNoise(self.model, self.cases.feeds[: self.cases.typical])

    def _run(self, watcher: Watcher, samples: Sequence[Feed], vary: bool, shown: ir.Model | None) -> None:
        if samples and any(name_of(value) not in samples[0] for value in fed_inputs(self.model)):
            missing_ports = Variations(watcher, self.model)
            samples = [missing_ports.usual(given=feed).feed for feed in samples]
        variations, empty_output_feeds = Variations(watcher, self.model, samples, shown, self.positions), list[Feed]()
        cases = [Case(feed, watcher(feed, given=True)) for feed in samples] or [variations.usual()]
        typical, rollouts = len(cases), list[Rollout]()
        if variations.decoder and (vary or not samples):
            decoding = Decoding(variations.decoder, variations, cases)
            cases, typical = decoding.cases(sampled=bool(samples))
            rollouts = [Rollout(FEEDBACK, decoding.steps, variations.decoder.fed_back)]
            cases += [*decoding.far(), *decoding.padded()] if vary else []
        cases += variations.other() if vary or not samples else []
        typical = typical if samples or rollouts else len(cases)
        if vary:
            edges = variations.edges()
            cases += [case for case in edges if any(map(np.size, case.outputs))]
            empty_output_feeds += [case.feed for case in edges if not any(map(np.size, case.outputs))]
            missing, more = len(watcher.untaken), variations.branching() if watcher.untaken else iter(())
            while watcher.untaken and (case := next(more, None)):
                cases += [case] * (len(watcher.untaken) < missing)
                missing = len(watcher.untaken)
        self.cases, self.disproved = Cases(cases, typical, empty_output_feeds, rollouts), list(watcher.disproved)
        self.unexercised = [*variations.unvaried(self.cases.feeds), *watcher.unseen_branches()]
        self.unexercised += self.harness.unexercised()

    def _go_beyond(self, watcher: Watcher, samples: Samples | None, shown: ir.Model | None) -> None:
        """Add a stream, the extremes of the samples, and the rows in which the two models differ."""
        cases, rollouts = list(self.cases.all), list(self.cases.rollouts)
        if states := States(self.model):
            frames = samples or generated_frames(self.model, states.without(cases[0].feed), shown)
            steps = [Case(*step) for step in stream_of(self.model, watcher, frames)]
            if steps[1:]:
                rollouts.append(Rollout(Use.STREAM, steps, lambda _, outputs: states.after(outputs)))
                names = [name_of(value) for value in self.model.graph.outputs]
                pairs = ", ".join(f"`{names[place]}` to `{name}`" for name, place in states.places.items())
                self.notes.append(f"over a stream of {len(steps)} frames, each model's state was fed back: {pairs}")
            else:
                self.unexercised += [f"feeding the state `{name}` back" for name in states.places]
            if steps[1:] and not self.sampled:  # a generated state is none that the model would give
                typical = steps[len(steps) // MOST_SAMPLES - 1 :: len(steps) // MOST_SAMPLES or 1][:MOST_SAMPLES]
                cases, self.cases = [*typical, *cases], replace(self.cases, typical=len(typical))
        extremes = [each for each in samples.extremes if each.use != Use.STREAM] if samples else []
        for use in dict.fromkeys(each.use for each in extremes):
            feeds = [each.feed for each in extremes if each.use == use]
            some = feeds[:_MOST_EXTREMES] if use == Use.ROWS else feeds[:: -(-len(feeds) // _MOST_EXTREMES)]
            rollouts.append(Rollout(use, list(_cases(watcher, some))))
        if shown is not None:
            cases += _cases(watcher, differing_rows(self.model, shown, cases[0].feed))
        self.cases = replace(self.cases, all=cases, rollouts=rollouts)


def _cases(session: Session, feeds: Iterable[Feed]) -> Iterator[Case]:
    for feed in feeds:
        with contextlib.suppress(RunError):
            yield Case(feed, session(feed))
