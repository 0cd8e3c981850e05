"""The inputs that a decoder meets in use: a prompt, single tokens on its cache, far positions and padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from requant.decoders.feeding import Decoder
from requant.execution.session import Feed, Session
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.samples.extremes import POSITIONS, Use
from requant.support.errors import RunError
from requant.verification.variations import PROMPT_LENGTH, Case, Variations

_FAR, FEEDBACK = "far positions", "feedback"
USES = {
    "prefill": "at prefill",
    "decode": "at decode",
    _FAR: "at far positions",
    "padding": "with padding",
    FEEDBACK: "with its own cache fed back",
    Use.PAST: "after a long past",
    Use.STREAM: "over a stream, with its own state fed back",
    Use.ROWS: "on the rare rows of a table",
    Use.BRANCH: "on a branch that no sample takes",
    Use.LONG: "on a long input",
    Use.SHORT: "on a short input",
}
"""The names of the cases, and how a message says them."""
_STEPS = 4
_LONG_PAST = 255


@dataclass(frozen=True)
class Rollout:
    """Steps of the reference that stand for one use of the model, and are judged end to end only."""

    use: str
    steps: Sequence[Case]
    fed_back: Callable[[Feed, list[Array]], Feed] | None = None
    """From a step's feed and outputs, what the next one takes over. The other inputs are the same for every model."""

    @property
    def judged(self) -> Sequence[Case]:
        """Nothing is fed back to the first."""
        return self.steps[bool(self.fed_back) :]

    def run(self, session: Session) -> list[list[Array]]:
        """The outputs of another model, on its own cache or state, for the steps that are judged."""
        feed, rows = self.steps[0].feed, [session(self.steps[0].feed)]
        for step in self.steps[1:]:
            feed = {**step.feed, **(self.fed_back(feed, rows[-1]) if self.fed_back else {})}
            rows.append(session(feed))
        return rows[bool(self.fed_back) :]


class Decoding:
    """The steps of a generation loop on which the reference runs. `given` are the samples, or a generated input."""

    def __init__(self, decoder: Decoder, variations: Variations, given: Sequence[Case]) -> None:
        self._decoder, self._variations = decoder, variations
        self.given = [self._named(case) for case in given]
        self._like = given[0].feed
        self.steps = self._steps()

    def phases(self) -> list[Case]:
        """A prompt and a step after it, unless one of their kind was given."""
        names = {case.name for case in self.given}
        firsts = {case.name: case for case in reversed(self.steps)}
        return [case for name, case in reversed(firsts.items()) if name not in names]

    def cases(self, *, sampled: bool) -> tuple[list[Case], int]:
        """Both phases, and how many at the start are typical. Of generated ones, a prompt is that only if nothing
        follows it, as some runtimes take no empty past."""
        if sampled or len(self.steps) < 3:
            return [*self.given, *self.phases()], len(self.given)
        return [self.steps[1], self.steps[-1], self.steps[0]], 2

    def far(self) -> list[Case]:
        """The last positions. A model that counts them itself gets a long past."""
        decoder, feed = self._decoder, self.steps[-1].feed
        past, count = decoder.lengths(feed)
        last = self._variations.positions or POSITIONS
        if decoder.positions:
            ends = (end for end in (last, past * decoder.in_place) if end > decoder.next_position(feed))
            return next(filter(None, (self._tried(decoder.placed(feed, end - count), _FAR) for end in ends)), [])
        shapes = decoder.shapes(feed, max(min(_LONG_PAST, last - count), 0), count)
        longer = {**feed, **self._variations.reshaped(feed, shapes)}
        return self._tried(decoder.attending(longer), _FAR) if decoder.lengths(longer)[0] > past else []

    def padded(self) -> list[Case]:
        """The first third of the past is hidden, or with none the last third of the tokens. Each token still sees
        some slot: what one that sees none computes is of no use, and runtimes differ on it."""
        decoder, feed = self._decoder, self.steps[-1].feed
        past, count = decoder.lengths(feed)
        hidden = slice(-(-past // 3)) if past else slice(count - count // 3, count)
        masked = decoder.masks and (past or count > 2)
        return self._tried(decoder.attending(feed, self._like, hidden), "padding") if masked else []

    def _steps(self) -> list[Case]:
        decoder, start = self._decoder, self.given[0]
        prompts = [case for case in self.given if case.name == "prefill"]
        if not prompts and decoder.lengths(prompt := self._fresh(start.feed, 0, PROMPT_LENGTH, 0))[0] == 0:
            prompts = self._tried(decoder.attending(decoder.placed(prompt), self._like))
        steps = [prompts[0] if prompts else start]
        for turn in range(1, _STEPS + 1):
            before = steps[-1]
            caches = decoder.fed_back(before.feed, before.outputs)
            if not (past := decoder.lengths({**before.feed, **caches})[0]):
                break
            feed: Feed = {**self._fresh(before.feed, past, 1, turn), **caches}
            feed = decoder.attending(decoder.placed(feed, decoder.next_position(before.feed)), self._like)
            if not (case := self._tried(feed)):
                break
            steps += case
        return steps

    def _fresh(self, like: Feed, past: int, count: int, turn: int) -> Feed:
        """With other tokens, and these lengths where the model leaves them free."""
        shapes, tokens = self._decoder.shapes(like, past, count), self._decoder.tokens
        new = self._variations.tokens(tokens, shapes[name_of(tokens)], turn)
        return {**like, **self._variations.reshaped(like, shapes), name_of(tokens): new}

    def _tried(self, feed: Feed, name: str = "") -> list[Case]:
        try:
            case = Case(feed, self._variations.run(feed), name)
        except RunError:
            return []
        usable = all(np.isfinite(array).all() for array in case.outputs if array.dtype.kind == "f")
        return [case if name else self._named(case)] if usable else []

    def _named(self, case: Case) -> Case:
        flags = [case.feed[name_of(flag)].all() for flag in self._decoder.flags]
        return case._replace(name="decode" if self._decoder.lengths(case.feed)[0] and all(flags) else "prefill")
