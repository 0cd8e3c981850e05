"""The one search for how much to back off: try a change, measure, and keep or drop it."""

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
_MOST_PRUNED = 8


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
