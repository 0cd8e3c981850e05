"""The one region checker: run a model in parts on the tensors of another, and judge what each part makes.

One flipped code spreads through a deep network, so an end-to-end tolerance cannot tell a fault from rounding.
Fed the other model's own tensors, a part has no error but its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from requant.execution.metrics import differences, largest_error, sqnr_db
from requant.execution.ort import load_reference
from requant.execution.segments import plan
from requant.execution.session import Feed, Loader
from requant.execution.stepper import Stepper
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.grid import Array, Grid
from requant.record import RegionCheck
from requant.support import progress
from requant.verification.runtime import Tolerance

Column = list[Array]
"""A tensor, for each feed."""
Key = TypeVar("Key", bound=Hashable)


_COMMON = 0.2
"""Errors in fewer values than this may all be the ties of one common value."""
_CHANCE = 2.0
"""Over the root of their number, how far the mean of a few errors may stray."""


class Measure(Enum):
    """What a tensor is judged as."""

    STEPS = auto()
    """The arrays count steps of a grid."""
    FLOATS = auto()
    LABELS = auto()
    """Indices, counts and masks: equal but for a few."""
    DECIDED = auto()
    """Floats after an op that jumps: close but for a few."""


@dataclass(frozen=True)
class Anchor:
    """Ties a tensor of the result to one of the reference. With a grid, it holds that tensor's codes."""

    reference: str
    grid: Grid | None = None
    approximate: bool = False
    real: np.dtype[Any] | None = None
    """The tensor's type, if it holds real values: they are then compared on the grid, and not as its codes."""
    rounded: bool = False
    """Whether the reference's tensor is this very rounding, and not what is rounded."""

    def expected(self, array: Array) -> Array:
        return array if self.grid is None else self.grid.quantize(array)

    def fed(self, array: Array) -> Array:
        """What the tensor's readers get, where the reference has `array`."""
        if self.real is None:
            return self.expected(array)
        with np.errstate(over="ignore"):
            return (array if self.grid is None else self.grid.round(array)).astype(self.real, copy=False)


class Part(NamedTuple, Generic[Key]):
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    run: Callable[[list[Column]], list[Column]]


def replay(
    leader: ir.Model,
    feeds: Sequence[Feed],
    parts: Sequence[Part[Key]],
    cuts: Mapping[Key, Anchor],
    checked: Mapping[Key, Anchor],
) -> Iterator[tuple[Key, Column, Column, dict[Key, Column]]]:
    """For each `checked` tensor: the leader's, what its part computed, and what that part read.
    Parts read the leader's tensors at the `cuts`, and elsewhere what earlier parts made."""
    requests = [cuts[key].reference for part in parts for key in part.inputs if key in cuts]
    requests += [checked[key].reference for part in parts for key in part.outputs if key in checked]
    truth, held = Stepper(leader, load_reference, feeds, requests), dict[Key, Column]()
    readers_left = Counter(key for part in parts for key in part.inputs if key not in cuts)
    for position, part in enumerate(parts):
        progress.step(f"comparing part {position + 1} of {len(parts)}")
        inputs = {}
        for key in part.inputs:
            if key in cuts:
                inputs[key] = [cuts[key].fed(array) for array in truth.take(cuts[key].reference)]
            else:
                readers_left[key] -= 1
                inputs[key] = held[key] if readers_left[key] else held.pop(key)
        for key, column in zip(part.outputs, part.run(list(inputs.values())), strict=True):
            if readers_left[key]:
                held[key] = column
            if key in checked:
                yield key, truth.take(checked[key].reference), column, inputs


def replay_onnx(
    leader: ir.Model,
    feeds: Sequence[Feed],
    follower: ir.Model,
    load: Loader,
    cuts: Mapping[ir.Value, Anchor],
    checked: Mapping[ir.Value, Anchor],
) -> Iterator[tuple[ir.Value, Column, Column, dict[ir.Value, Column]]]:
    parts = [
        Part(each.inputs, each.outputs, partial(each.run, follower, load, len(feeds)))
        for each in plan(follower, checked, cuts)
    ]
    inputs = {value: Anchor(name_of(value)) for value in fed_inputs(follower)}
    return replay(leader, feeds, parts, {**inputs, **cuts}, checked)


def judge(
    place: tuple[str, str, str], wants: Column, gots: Column, tolerance: Tolerance, measure: Measure
) -> RegionCheck:
    """`place` is the tensor, its node and that node's op."""
    if any(want.shape != got.shape for want, got in zip(wants, gots, strict=True)):
        return RegionCheck(*place, False, -math.inf)
    decibels = sqnr_db(wants, gots)
    if measure is Measure.STEPS:
        return _in_steps(place, wants, gots, tolerance, decibels)
    if decibels == math.inf or wants[0].dtype.kind in "OU":
        return RegionCheck(*place, decibels == math.inf, decibels)
    floor = tolerance.half_db if np.float16 in (wants[0].dtype, gots[0].dtype) else tolerance.float_db
    if measure is not Measure.LABELS and (
        decibels >= floor or largest_error(wants, gots) <= tolerance.slack < math.inf
    ):
        return RegionCheck(*place, True, decibels)
    if measure is Measure.FLOATS:
        return RegionCheck(*place, False, decibels)
    errors = np.concatenate([differences(want, got).ravel() for want, got in zip(wants, gots, strict=True)])
    near = 0.0 if measure is Measure.LABELS else max(map(_peak, wants)) * 10 ** (-floor / 20)
    wrong = np.count_nonzero(errors > near)
    # Even one of a few may be a tie.
    passed = wrong <= max(tolerance.turned * errors.size, errors.size > 2)
    return RegionCheck(
        *place, bool(passed), decibels, detail=f"{wrong} of the {errors.size} values of `{place[0]}` differ"
    )


def _peak(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0))


def _in_steps(
    place: tuple[str, str, str], wants: Column, gots: Column, tolerance: Tolerance, decibels: float
) -> RegionCheck:
    wide = tolerance.share * max(map(_peak, wants)) if tolerance.share and decibels < math.inf else 0.0
    steps, limit = (
        round(largest_error(wants, gots), 2) if decibels < math.inf else 0.0,
        max(tolerance.steps, math.floor(wide)),
    )
    if not 0 < steps <= limit:
        return RegionCheck(*place, steps <= limit, decibels, steps, float(limit))
    # Values at the ends of their range hide an error, and so count only where they show one.
    errors = [differences(want, got) for want, got in zip(wants, gots, strict=True)]
    low, high = min(want.min() for want in wants if want.size), max(want.max() for want in wants if want.size)
    free = sum(np.count_nonzero((e > 0) | ((w > low) & (w < high))) for e, w in zip(errors, wants, strict=True))
    mean = sum(float(error.sum()) for error in errors) / free
    sparse = sum(map(np.count_nonzero, errors)) < _COMMON * sum(error.size for error in errors)
    if sparse or mean <= max(tolerance.mean, wide) + _CHANCE / math.sqrt(free):
        return RegionCheck(*place, True, decibels, steps, float(limit))
    detail = f"`{place[0]}` is off by {mean:.2f} steps on average, where rounding explains {tolerance.mean:g}"
    return RegionCheck(*place, False, decibels, steps, float(limit), detail)
