"""What a scale table says of one tensor."""

import math
from dataclasses import dataclass

from requant.grid import Grid, Interval
from requant.support.errors import InputError

_LARGEST = 1e38


@dataclass(frozen=True)
class Encoding:
    """A grid that is to be used as it is."""

    grid: Grid
    has_axis: bool = True
    """If not, several scales are meant for the output channels of a weight."""


@dataclass(frozen=True)
class Unusable:
    reason: str


UNBOUNDED = Unusable("its range is not finite, or nearly so, as that of an attention mask is")
Entry = Interval | Encoding | Unusable
Entries = list[tuple[str, Entry]]


def checked_range(low: float, high: float, place: str) -> Interval | Unusable:
    if not (abs(low) < _LARGEST and abs(high) < _LARGEST):
        return UNBOUNDED
    if low > high:
        raise InputError(f"{place} has a minimum of {low:g}, above its maximum of {high:g}", "swap the two")
    return Interval(low, high)


def symmetric_range(magnitude: float, place: str) -> Interval | Unusable:
    return checked_range(-abs(magnitude), abs(magnitude), place)


def number(item: object, place: str) -> float:
    """A JSON number, or a string that holds one."""
    if isinstance(item, int | float | str) and not isinstance(item, bool):
        try:
            return float(item)
        except OverflowError:
            return math.inf
        except ValueError:
            pass
    raise InputError(f"{place} has {shown(item)} where a number should be")


def shown(item: object) -> str:
    return "nothing" if item is None or item == "" else f"`{str(item)[:60]}`"
