"""The one search, for backing off, budgets and repair: rank the changes, and find how few of them suffice.

The number of trials is bounded, or grows as a logarithm, so the time grows about as that of one run of the model.
"""

import bisect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
_MOST_PRUNED = 8


class ScoredOption(NamedTuple, Generic[T]):
    """One way to treat one place."""

    option: T
    harm: float
    cost: float


class Step(NamedTuple, Generic[T]):
    before: ScoredOption[T]
    after: ScoredOption[T]

    @property
    def worth(self) -> float:
        """The harm that it removes, over what that costs."""
        return (self.before.harm - self.after.harm) / max(self.after.cost - self.before.cost, 1e-12)


def steps_by_worth(options_by_place: Iterable[Sequence[ScoredOption[T]]]) -> list[Step[T]]:
    """For each place, the steps from its first option to its least harmful one, past those not worth a stop.
    One place's steps stay in order, so every prefix is a plan: the one with the least harm for its cost."""
    steps: list[tuple[float, Step[T]]] = []
    for current, *others in options_by_place:
        worth = math.inf
        while others := [other for other in others if other.harm < current.harm]:
            step = max((Step(current, other) for other in others), key=lambda step: step.worth)
            steps.append((worth := min(worth, step.worth), step))
            current = step.after
    return [step for _, step in sorted(steps, key=lambda entry: -entry[0])]


def share_out(
    groups: Iterable[Sequence[K]],
    weights: Mapping[K, float],
    measure: Callable[[Sequence[K]], float],
    splits: int,
    enough: float,
) -> dict[K, float]:
    """Each item's harm, from trials of groups. A group's is shared by `weights`, and up to `splits` times the most
    doubtful group is halved. An item's harm beyond `enough` need not be known any better."""

    def shares(group: Sequence[K], harm: float) -> dict[K, float]:
        total = sum(weights[item] for item in group)
        return {item: harm * (weights[item] / total if total else 1 / len(group)) for item in group}

    def doubt(entry: tuple[Sequence[K], float]) -> float:
        return min(entry[1], enough * len(entry[0])) * (len(entry[0]) > 1)

    tried = [(group, measure(group)) for group in groups]
    for _ in range(splits if tried else 0):
        if not doubt(entry := max(tried, key=doubt)):
            break
        tried.remove(entry)
        ranked = sorted(entry[0], key=weights.__getitem__)
        tried += [(half, measure(half)) for half in (ranked[: len(ranked) // 2], ranked[len(ranked) // 2 :])]
    return {item: harm for entry in tried for item, harm in shares(*entry).items()}


def shortest_prefix(ranked: Sequence[T], suffices: Callable[[Sequence[T]], bool]) -> int:
    """How many of the first items suffice, or 0 if all of them do not. Few trials are needed when few items are."""
    low, high = 1, 1
    while not suffices(ranked[:high]):
        if high >= len(ranked):
            return 0
        low, high = high + 1, min(len(ranked), 4 * high)
    return bisect.bisect_left(range(high), True, lo=low, key=lambda size: suffices(ranked[:size]))


def fewest(ranked: Sequence[T], suffices: Callable[[Sequence[T]], bool]) -> list[T]:
    """The shortest prefix that suffices, less the items that it does not need, if it is short."""
    chosen = list(ranked[: shortest_prefix(ranked, suffices)]) if ranked else []
    for item in chosen[:-1] if len(chosen) <= _MOST_PRUNED else ():
        if suffices(rest := [other for other in chosen if other is not item]):
            chosen = rest
    return chosen
