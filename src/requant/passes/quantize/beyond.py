"""Widen the ranges measured on samples, so that they also hold the inputs of `samples/extremes.py`."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from requant.decoders.lengths import length_readers
from requant.decoders.states import state_loop
from requant.graph.nodes import needs, nodes_of
from requant.grid import Array, Interval
from requant.passes.job import Job
from requant.passes.quantize.histogram import Histogram
from requant.samples.extremes import Use

_GROWTH = 1.8
"""A tensor whose usual size is so many times larger on a long input grows with the length."""
_CLIPPING = 4.0
"""A range is widened if its clipping noise is this many times the rounding noise of the wider range."""


class Beyond:
    """Collects the values that tensors have on extreme inputs."""

    def __init__(self, histograms: Mapping[ir.Value, Histogram], bits: int) -> None:
        self._histograms, self._levels = histograms, 2.0**bits
        self._sampled = {value for value, histogram in histograms.items() if histogram.usable}
        self._powers: dict[tuple[ir.Value, str], list[float]] = defaultdict(list)

    def add(self, value: ir.Value, use: str, array: Array) -> None:
        """The range from the samples stays, unless it would clip this array badly."""
        histogram, values = self._histograms[value], np.asarray(array, np.float32).ravel()
        if value not in self._sampled:  # it lies in a branch that no sample takes
            return histogram.add(values)
        if not values.size or not (span := Interval(float(values.min()), float(values.max()))).finite:
            return
        self._powers[value, use].append(float(np.square(values, dtype=np.float64).mean()))
        low, high = span.hull(held := histogram.extent.hull(histogram.needed))
        clipping = float(np.square(values - values.clip(*held), dtype=np.float64).mean())
        if clipping > _CLIPPING * ((high - low) / self._levels) ** 2 / 12:
            histogram.needed = histogram.needed.hull(span)

    def unbounded(self, job: Job) -> set[ir.Value]:
        """The sums that grow with a length or with the age of a stream. No range holds those for every input."""
        found = set()
        if any(use == Use.LONG for _, use in self._powers):
            for value in _after(job.model, [node for node, sums in length_readers(job.model).items() if sums]):
                if value in self._sampled and _grew([self._histograms[value].power], self._powers[value, Use.LONG]):
                    found.add(value)
        for state, place in job.state_ports:
            for value in state_loop(state, job.model.graph.outputs[place]) & self._sampled:
                powers = self._powers[value, Use.STREAM]
                quarter = len(powers) // 4
                steadily = all(a < b for a, b in itertools.pairwise(powers[quarter :: quarter // 2 or 1]))
                if steadily and _grew(powers[quarter : 2 * quarter], powers[3 * quarter :], _GROWTH**0.5):
                    found.add(value)
        return found


def _grew(before: Sequence[float], after: Sequence[float], factor: float = _GROWTH) -> bool:
    """Whether the magnitude rose by `factor`. Both sequences hold mean squares."""
    return bool(before and after and np.mean(after) > factor**2 * np.mean(before))


def _after(model: ir.Model, sources: Collection[ir.Node]) -> Iterable[ir.Value]:
    reached = {value for node in sources for value in node.outputs}
    for node in nodes_of(model) if reached else ():
        if not reached.isdisjoint(needs(node)):
            reached.update(node.outputs)
    return reached
