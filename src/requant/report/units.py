"""Figures in words, the same in the terminal and on the page."""

import math
from collections.abc import Mapping, Sequence

from requant.record import Report, Score, Unit


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f} {unit}"


def size(byte_count: int) -> str:
    unit, scale = ("GB", 1e9) if byte_count >= 1e9 else ("MB", 1e6) if byte_count >= 1e6 else ("kB", 1e3)
    return f"{byte_count / scale:.1f} {unit}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def decibels(value: float) -> str:
    return f"{value:.1f} dB" if math.isfinite(value) else "identical" if value > 0 else "not comparable"


def figure(value: float, unit: Unit) -> str:
    """A metric's value as text."""
    if math.isnan(value):
        return "-"
    if unit != "number":
        return f"{value:.1%}" if unit == "share" else decibels(value)
    return f"{value:.4f}" if abs(value) < 10 else f"{value:,.2f}" if abs(value) < 1e6 else f"{value:.3g}"


def difference(score: Score) -> str:
    """To the first model, with its standard error. That of a share is in points."""
    factor, digits = (100, 1) if score.unit == "share" else (1, 4 if abs(score.value) < 10 else 2)
    form = f".{1 if score.unit == 'dB' else digits}f" if abs(score.value) < 1e6 else ".3g"
    known = score.difference is not None and math.isfinite(score.difference)
    parts = [f"{factor * (score.difference or 0):+{form}}"] * known
    return " ".join(parts + ([] if score.error is None else [f"+/- {factor * score.error:{form}}"]))


def scored_model(report: Report, score: Score) -> str:
    """Reports of `optimize` store the original under the name `input`."""
    return "original" if (report.command, score.model) == ("optimize", "input") else score.model


def drop(value: float, unit: Unit) -> str:
    return f"{100 * value:.1f} points" if unit == "share" else f"{value:.3g}"


def tally(counts: dict[str, int]) -> str:
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{number} {name}" for name, number in ordered) or "none"


def shapes(inputs: Mapping[str, Sequence[int]]) -> str:
    """Shapes as text. A long list, such as a decoder's caches, is cut to its first few."""
    named = [f"`{name}` {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in inputs.items()]
    return ", ".join(named if len(named) <= 6 else [*named[:5], f"and {len(named) - 5} more"])
