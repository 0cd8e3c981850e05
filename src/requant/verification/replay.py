"""The one region checker: run a model in parts on the tensors of another, and judge what each part makes.

One flipped code spreads through a deep network, so an end-to-end tolerance cannot tell a fault from rounding.
Fed the other model's own tensors, a part has no error but its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from requant import progress
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.grid import Array, Grid
from requant.record import RegionCheck
from requant.runtimes.metrics import largest_error, sqnr_db
from requant.runtimes.ort import load_reference
from requant.runtimes.segments import plan
from requant.runtimes.session import Feed, Loader
from requant.runtimes.stepper import Stepper
from requant.verification.runtime import Tolerance

Column = list[Array]
"""A tensor, for each feed."""
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Anchor:
    """Ties a tensor of the result to one of the reference. With a grid, it holds that tensor's codes."""

    reference: str
    grid: Grid | None = None
    approximate: bool = False
    real: np.dtype[Any] | None = None
    """The tensor's type, if it holds real values: they are then compared on the grid, and not as its codes."""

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
    place: tuple[str, str, str], wants: Column, gots: Column, tolerance: Tolerance, *, in_steps: bool
) -> RegionCheck:
    """`place` is the tensor, its node and that node's op. `in_steps` says that the arrays count steps of a grid."""
    if any(want.shape != got.shape for want, got in zip(wants, gots, strict=True)):
        return RegionCheck(*place, False, -math.inf)
    decibels = sqnr_db(wants, gots)
    if not in_steps and wants[0].dtype.kind not in "iu":
        passed = decibels >= (
            tolerance.half_db if np.float16 in (wants[0].dtype, gots[0].dtype) else tolerance.float_db
        )
        passed = passed or (wants[0].dtype.kind == "f" and largest_error(wants, gots) <= tolerance.slack < math.inf)
        return RegionCheck(*place, passed, decibels)
    peak = max(np.abs(want).max(initial=0) for want in wants) if in_steps and tolerance.share else 0
    steps, limit = round(largest_error(wants, gots), 2), max(tolerance.steps, float(np.floor(tolerance.share * peak)))
    return RegionCheck(*place, steps <= limit, decibels, steps, limit)
