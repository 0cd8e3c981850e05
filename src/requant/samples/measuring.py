"""The samples on which scales are measured, where the user's own would give wrong ones."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.decoders.roles import Roles
from requant.execution.session import Feed
from requant.graph.interface import fed_inputs
from requant.graph.nodes import dims, is_float, name_of
from requant.grid import Array, Interval
from requant.record import Finding
from requant.samples.extremes import with_extremes
from requant.samples.generate import expected_range, generate
from requant.samples.samples import Samples

_NARROW = 1 / 16
"""Samples that span a smaller fraction of an input's stated range are unlike its real inputs."""
_FEWEST_ELEMENTS = 4
"""An input with fewer is a setting, which may well be the same in all samples."""
_STAND_INS, _OWN = 32, 4
"""How many inputs are made, and how many of the user's own go with them."""


class Measuring(NamedTuple):
    samples: Samples | None
    findings: list[Finding]
    stand_ins: bool = False
    """Whether the samples were made to replace the user's, so that their `positions` do not match."""

    def among(self, given: Samples | None) -> Samples | None:
        """Those that stand for a part of the user's samples."""
        return self.samples if self.stand_ins or not (self.samples and given) else self.samples.only(given.positions)


def for_measuring(samples: Samples, model: ir.Model, positions: int | None = None) -> Measuring:
    """The samples with their extremes, and with blank states fed back. An input that is blank or far too narrow is
    spread over its stated range. If all inputs are blank and have no such range, there is nothing to measure."""
    spans = _spans(samples, _data_inputs(model))
    stated = {value: span for value in spans if (span := expected_range(value))}
    narrow = [value for value in stated if _width(spans[value]) < _NARROW * _width(stated[value])]
    if narrow:
        rng, feeds = np.random.default_rng(0), samples.spread(_STAND_INS)

        def stand_in(turn: int) -> Feed:
            feed = feeds[turn % len(feeds)]
            return {**feed, **{name_of(v): _spread(v, feed[name_of(v)], spans[v], rng, turn) for v in narrow}}

        made = Samples([*map(stand_in, range(_STAND_INS)), *feeds[:_OWN]], model).with_states_fed_back(model)
        findings = [_too_narrow(value, spans[value], stated[value]) for value in narrow]
        return Measuring(with_extremes(made, model, positions), findings, True)
    if are_blank(samples, model):
        message = f"the samples of `{next(iter(spans)).name}` are blank, so no scale is measured on them"
        return Measuring(None, [Finding("blank-samples", "warning", message, help="give real inputs")], True)
    return Measuring(with_extremes(samples.with_states_fed_back(model), model, positions), [])


def are_blank(samples: Samples, model: ir.Model) -> bool:
    """Whether each input that carries data has one value throughout."""
    spans = _spans(samples, inputs := _data_inputs(model))
    return bool(inputs) and len(spans) == len(inputs) and not any(map(_width, spans.values()))


def _data_inputs(model: ir.Model) -> list[ir.Value]:
    roles = Roles(model)
    others = {*roles.states, *roles.additive_masks, *roles.binary_masks, *(cache.past for cache in roles.caches)}
    return [value for value in fed_inputs(model) if value not in others and dims(value) != []]


def _spans(samples: Samples, data: list[ir.Value]) -> dict[ir.Value, Interval]:
    """The range of each float input. Reading stops once all are wide enough."""
    spans, inputs = dict[ir.Value, Interval](), list(filter(is_float, data))
    enough = {value: _NARROW * _width(span) if (span := expected_range(value)) else 0.0 for value in inputs}
    for feed in samples if inputs else ():
        for value in (value for value in inputs if feed[name_of(value)].size >= _FEWEST_ELEMENTS):
            span = Interval(float(feed[name_of(value)].min()), float(feed[name_of(value)].max()))
            spans[value] = spans.get(value, span).hull(span)
        if all(_width(span) > enough[value] for value, span in spans.items()):
            break
    return spans


def _spread(value: ir.Value, array: Array, seen: Interval, rng: np.random.Generator, turn: int) -> Array:
    """On even turns, the sample stretched to the stated range. On odd turns, or if it is blank, generated values."""
    stated = expected_range(value)
    assert stated is not None
    if not _width(seen) or turn % 2:
        return generate(value, list(array.shape), rng, flat=turn % 4 == 1)
    if seen.low < 0 < seen.high and stated.low < 0 < stated.high:  # silence stays silence
        return np.asarray(array * min(stated.low / seen.low, stated.high / seen.high), array.dtype)
    return np.interp(array, seen, stated).astype(array.dtype)


def _too_narrow(value: ir.Value, seen: Interval, stated: Interval) -> Finding:
    what = "use a small part of its quantized range" if _width(seen) else "are blank"
    message = f"the samples of `{value.name}` {what}, so scales are measured on inputs that fill that range"
    note = f"they span {seen.low:.4g} to {seen.high:.4g}, and that range {stated.low:.4g} to {stated.high:.4g}"
    return Finding("blank-samples", "warning", message, name_of(value), (note,), "give real inputs")


def _width(span: Interval) -> float:
    return span.high - span.low
