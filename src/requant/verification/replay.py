"""Replay a model piece by piece on the tensors of another, so that an error stays with the node that made it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.runtimes.segments import plan
from requant.runtimes.session import REFERENCE, Feed, loader_for
from requant.runtimes.stepper import Stepper


@dataclass(frozen=True)
class Replayed:
    value: ir.Value
    led: list[Array]
    """The leader's tensor for each feed, at its true size."""
    replayed: list[Array]
    largest_operand: float


def replay(
    leader: ir.Model, follower: ir.Model, cuts: Mapping[str, tuple[str, int]], feeds: Sequence[Feed]
) -> Iterator[Replayed]:
    """`cuts` maps tensors of the follower to those of the leader, each with the exponent that it carries.
    The follower reads the leader's tensor at each cut, and what it computes there itself is handed out."""
    load, values = loader_for(REFERENCE), values_by_name(follower)
    fed = {values[name]: source for name, source in cuts.items()}
    segments = plan(follower, fed, fed)
    touched = [[v for v in dict.fromkeys([*part.inputs, *part.outputs]) if v in fed] for part in segments]
    stepper = Stepper(leader, load, feeds, [fed[value][0] for group in touched for value in group])
    held = {name: [feed[name] for feed in feeds] for name in feeds[0]}
    last_use = {name_of(value): part for part in segments for value in part.inputs}
    for part, group in zip(segments, touched, strict=True):
        led = {value: [_true(a, value, fed[value][1]) for a in stepper.take(fed[value][0])] for value in group}
        inputs = {name_of(value): led[value] if value in led else held[name_of(value)] for value in part.inputs}
        results = part.run(follower, load, inputs, len(feeds))
        for value in part.outputs:
            if value not in led:
                held[name_of(value)] = results[name_of(value)]
                continue
            node = value.producer()
            operands = [a for source in (node.inputs if node else ()) for a in inputs.get(name_of(source or value), ())]
            largest = max((float(np.abs(a).max(initial=0)) for a in operands if a.dtype.kind == "f"), default=0.0)
            yield Replayed(value, led[value], results[name_of(value)], largest)
        for name in inputs:
            if last_use[name] is part:
                held.pop(name, None)


def _true(array: Array, value: ir.Value, exponent: int) -> Array:
    return np.asarray(np.ldexp(array.astype(np.float32), exponent)) if value.dtype == ir.DataType.FLOAT else array
