"""Give layers with power-of-two scales the very codes that ONNX does, on kernels that round ties up.

A step of such a layer's output is a small whole number of counts of its accumulator, so many sums fall on a tie.
With y in steps and e under one count,

    even(y) = up((y + 1/2 - e) / 2) + up((y - 1/2 + e) / 2)

so two layers of half the gain and an Add need no test of parity. The terms never differ in sign, and each is about
half of the result, so both can lie on the result's grid and keep its clamp.

A factor such as a leaky slope of 13/128 makes a step a fraction of counts, which a kernel that drops low bits cannot
follow. Its numerator then goes into the weights, spread over copies of the input so that they fit their type.
"""

import bisect
import itertools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.backends.qnn.rescaling import Rescaling, rescalings, snapped
from requant.graph.constants import Stored
from requant.graph.edit import Edit
from requant.graph.lifted import Origin
from requant.graph.nodes import dims, name_of, producer_of
from requant.grid import INT16, Array, Grid
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias
from requant.passes.quantize.trial import Trial
from requant.record import Finding

_LONGEST_PERIOD = 1024
"""Ties are common if at least one sum in this many falls on one."""
_LARGEST_FACTOR = 15
_HARMLESS_DB = 25.0
"""What the flipped codes of any integer kernel leave of a deep network."""
_GOAL_DB = 30.0
_MOST_SAMPLES = 4


class _Plan(NamedTuple):
    rescaling: Rescaling
    """In counts of the multiplied weights."""
    factor: int
    """What the weights are multiplied by."""


def round_ties_to_even(job: Job) -> None:
    plans = [plan for each in rescalings(job) if (plan := _plan(job, each))] if job.target.ties == "up" else []
    if not any(plan.factor == 1 for plan in plans):
        return
    chosen, evidence = _worth_it(job, plans)
    before, count = _products(job.model), 0
    for plan in chosen:
        detail = "" if plan.factor == 1 else f"weights times {plan.factor}"
        if edit := job.editor.bounded("ties-to-even", plan.rescaling.layer.node, detail):
            _rewrite(edit, plan)
            count += 1
    if count:
        cost = f"which takes {_products(job.model) / before:.1f} times the model's multiplications"
        message = f"{count} of {len(plans)} layers with power-of-two scales now round as ONNX does, {cost}"
        remedy = 'to keep the speed instead, use a target file that `extends` this target and sets `ties = "even"`'
        notes = (evidence, "only kernels that round ties up gain: on a CPU the result is further from the input")
        job.editor.find(Finding("tie-rounding", "note", message, notes=notes, help=remedy))


def _plan(job: Job, rescaling: Rescaling) -> _Plan | None:
    """Other scales leave float error in the reference's sums, so that it has no ties to match."""
    layer, source, stored = rescaling.layer, rescaling.layer.input_grid, rescaling.layer.stored
    assert source is not None and stored is not None
    steps = (source.step, rescaling.grid.step)
    if any(math.frexp(step)[0] != 0.5 for step in steps) or layer.node.graph is not job.model.graph:
        return None
    dense = layer.op == "Conv" and layer.groups == 1 and not stored.grid.zero_point.any()
    repeatable = dense and stored.grid.storage.signed and job.target.rescaling == "hexagon" and job.samples is not None
    for factor in range(1, _LARGEST_FACTOR + 1 if repeatable else 2, 2):
        bias, period = snapped(rescaling.bias * factor), snapped(rescaling.period * factor)
        # Four significant bits are what the coarsest kernel can follow.
        if (period % 1 == 0).all() and (np.frexp(period)[0] * 16 % 1 == 0).all():
            whole = Rescaling(layer, rescaling.grid, rescaling.units / factor, bias, period)
            common = np.mean(_ties(whole) / period) * _LONGEST_PERIOD >= 1
            return _Plan(whole, factor) if common or factor > 1 else None
    return None


def _ties(rescaling: Rescaling) -> Array:
    """The channels in which one sum in each period falls on a tie."""
    return np.asarray((rescaling.bias + rescaling.period / 2) % 1 == 0)


def _worth_it(job: Job, plans: list[_Plan]) -> tuple[list[_Plan], str]:
    """The fewest layers from the start, since a flipped code spreads through all that follows it."""
    if job.samples is None:
        return plans, "with `--samples`, only the layers that matter would be rewritten"
    grids = {plan.rescaling.layer.output: _mimic(plan) for plan in plans}
    trial, values = Trial(job.model, grids, list(itertools.islice(job.samples, _MOST_SAMPLES))), list(grids)
    if (decibels := trial.decibels(values)) >= _HARMLESS_DB:
        return [], ""
    count = bisect.bisect_left(range(len(values)), True, lo=1, key=lambda cut: trial.decibels(values[cut:]) >= _GOAL_DB)
    return plans[:count], f"the target's own rounding would bring the worst output to about {decibels:.0f} dB"


def _mimic(plan: _Plan) -> Grid:
    """A grid that, put before the layer's own, flips about as many codes as the kernel would: a shade finer to
    move half of the ties, or as coarse as what is left of the accumulator."""
    grid = plan.rescaling.grid
    return grid.but(scale=grid.step * (1 - 2**-19)) if plan.factor == 1 else Grid.of(INT16, grid.step / 9.7)


def _rewrite(edit: Edit, plan: _Plan) -> None:
    rescaling, layer, result = plan.rescaling, plan.rescaling.layer, plan.rescaling.layer.output
    source, stored = _multiplied(edit, layer, plan.factor)
    weight = edit.stored(stored.times(np.asarray(0.5), None), layer.node, name_of(layer.weight))
    offset, terms = (rescaling.period - _ties(rescaling)) / 2, []
    for side, counts in (("upper", rescaling.bias + offset), ("lower", rescaling.bias - offset)):
        hint = f"{layer.name}_{side}"
        term = edit.at(layer.node)[layer.op](source, weight, name=hint, like=result, **layer.node.attributes)
        set_bias(edit, Layer(producer_of(term)), counts * rescaling.units / 2)
        terms.append(edit.pair(term, rescaling.grid, Origin("target", layer.name)))
    edit.rebuild(layer.node, edit.at(layer.node).Add(*terms, like=result))


def _multiplied(edit: Edit, layer: Layer, factor: int) -> tuple[ir.Value, Stored]:
    """An input and a weight with the same product, whose sums count `factor` times as finely."""
    source, stored, grid = layer.input, layer.stored, layer.input_grid
    assert stored is not None and grid is not None
    if factor == 1:
        return source, stored
    codes = stored.centered().astype(np.int32) * factor
    copies = max(1, math.ceil(np.abs(codes).max() / stored.grid.qmax))
    shares = np.concatenate([(codes + index) // copies for index in range(copies)], axis=1)
    if copies > 1:
        joined = edit.at(layer.node).Concat(*[source] * copies, like=source, axis=1)
        if joined.shape is not None:
            joined.shape[1] = shares.shape[1]
        source = edit.pair(joined, grid.full, Origin("target", layer.name))
    return source, Stored(ir.Tensor(shares.astype(stored.grid.storage.dtype)), stored.grid.times(1 / factor))


def _products(model: ir.Model) -> int:
    """Multiplications for one sample. A size that is not known counts as 1."""
    total = 0
    for layer in layers_of(model):
        places = dims(layer.input if layer.op == "ConvTranspose" else layer.output) or []
        places = places[2:] if "Conv" in layer.op else places[1:-1]
        total += math.prod(size or 1 for size in [*places, *(dims(layer.weight) or [])[-2 * (layer.op == "MatMul") :]])
    return total
