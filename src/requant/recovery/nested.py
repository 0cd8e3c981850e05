"""Repair the scales inside If, Loop and Scan. No switch can turn them on and off, so each trial builds a model."""

from collections.abc import Sequence

import numpy as np

from requant.accuracy.outputs import Run
from requant.analysis.ruin import ruinous_grids
from requant.decoders.roles import Roles
from requant.graph.constants import is_constant
from requant.graph.names import values_by_name
from requant.graph.nodes import op_of, rank, readers
from requant.grid import Interval, grid_for_range
from requant.passes.quantize.fill import eight_bit_storage
from requant.passes.quantize.rounding import Rounding
from requant.passes.search import ScoredOption, fewest, share_out
from requant.recovery.alternatives import Option, Plan, TensorGroup
from requant.recovery.dynamic import DynamicRounding
from requant.recovery.judging import as_reference
from requant.recovery.other_outputs import OtherOutputs
from requant.recovery.repair_context import OUTPUT_LEVELS, RepairContext
from requant.report.units import count
from requant.support import progress

_SAMPLES, _SPLITS = 4, 16


def nested_repairs(context: RepairContext) -> tuple[Plan, dict[TensorGroup, float]]:
    """The changes, and the harm of the groups that were tried."""
    if not (groups := context.unrounded.nested_groups):
        return {}, {}
    ruinous, trial = ruinous_grids(context.lifted), _Trial(context)
    proved = [Option(x, "float") for x in groups if not _is_dynamic(x) and x.roundings[0].grid in ruinous]
    groups = [group for group in groups if Option(group, "float") not in proved]
    # The objects of a detector would have to judge, and they cannot tell one scale's harm from chance.
    if context.objects or not groups or trial.noise(proved) <= OUTPUT_LEVELS.ruined:
        return _plan(proved), {}

    def alone(some: Sequence[TensorGroup]) -> float:
        return trial.noise([*proved, *(Option(group, "float") for group in groups if group not in some)])

    harms = share_out([groups], dict.fromkeys(groups, 1.0), alone, _SPLITS, 1.0)
    ranked = sorted(groups, key=lambda group: -harms[group])
    options = [*filter(None, (_by_row(context, group) for group in ranked)), *(Option(x, "float") for x in ranked)]
    chosen = fewest(options, lambda some: trial.noise([*proved, *some]) <= OUTPUT_LEVELS.goal) or options
    return _plan([*proved, *chosen]), harms


class _Trial:
    """Runs the model with the activations of its main graph unrounded."""

    def __init__(self, context: RepairContext) -> None:
        self._context, self._feeds = context, context.samples.spread(_SAMPLES)
        self._wants = list(map(as_reference(context.reference).run, self._feeds))
        self._tokens = Roles(context.reference).token_inputs

    def noise(self, changes: Sequence[Option]) -> float:
        progress.step(f"trying {count(len(changes), 'change')} inside branches and loops")
        outer = [Option(group, "float") for group in self._context.unrounded.groups]
        result, outputs = as_reference(self._context.changed(_plan([*outer, *changes])).model), OtherOutputs()
        for feed, want in zip(self._feeds, self._wants, strict=True):
            outputs.add(Run(feed, result.run(feed), want, tokens=self._tokens))
        return outputs.worst_noise()


def _plan(options: Sequence[Option]) -> Plan:
    return {option.group: ScoredOption(option, 0, 0) for option in options}


def _is_dynamic(group: TensorGroup) -> bool:
    return isinstance(group.roundings[0], DynamicRounding)


def _by_row(context: RepairContext, group: TensorGroup) -> Option | None:
    """A scale for each row needs no calibration, so it works inside a body, whose tensors cannot be observed."""
    target = context.target
    if (
        not _is_dynamic(group)
        or target.complete not in ("layers", "none")
        or not (storage := eight_bit_storage(target))
    ):
        return None
    values = values_by_name(context.unrounded.model)
    for node in (node for each in group.roundings for node in readers(values[each.tensor])):
        if op_of(node) != "MatMul" or not is_constant(weight := node.inputs[1]) or not weight or rank(weight) != 2:
            return None
    grid = grid_for_range(Interval(-1.0, 1.0), storage, symmetric=target.symmetric(storage), real=np.float32)
    return Option(group, "run-time scales", tuple(Rounding(x.tensor, grid, x.layers, True) for x in group.roundings))
