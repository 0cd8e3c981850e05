"""`--repair`: find the stated grids that ruin a model, and replace or remove as few of them as will do."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from requant.kernels.layer import layers_of
from requant.passes.search import ScoredOption, Step, fewest, steps_by_worth
from requant.record import Finding, Repair, Report
from requant.recovery.alternatives import Alternatives, Option, Plan, TensorGroup, plan_after, roundings_of
from requant.recovery.dynamic import DynamicRounding
from requant.recovery.head import head_of, ruinous_in_head
from requant.recovery.nested import nested_repairs
from requant.recovery.output_noise import OutputNoise
from requant.recovery.repair_context import RepairContext
from requant.recovery.repaired import Repaired
from requant.report.units import count
from requant.support import progress

_GROSS = 0.02
"""Harm is noise over signal; this is 17 dB. One grid that does so much is at fault, whatever the others do."""
_CHANGE = 2e-5
"""What it costs to touch a stated grid at all, as a part of the run time."""
_DYNAMIC_GOAL = 0.006
"""A scale for each row keeps a dynamic layer on integers and costs little, so such a repair goes further."""
_MOST_IN_FLOAT = 0.12
"""The share of a detector's layers that may leave the integers, unless it is still ruined then."""

Accepts = Callable[[ir.Model], bool]
Steps = Sequence[Step[Option]]


class Task(NamedTuple):
    """Tests of a model in the user's metric."""

    is_restored: Accepts | None = None
    """A model that passes is good enough, however noisy its outputs are."""
    keeps_budget: Accepts | None = None
    """A repair goes on until it passes."""


def repair_grids(context: RepairContext, task: Task) -> Repaired:
    if math.isnan(context.noise):
        message = "with activations unrounded, the model gives NaN on the samples"
        return Repaired(Report(findings=[Finding("not-repaired", "error", message, help="check the samples")]))
    search = _Search(context, task)
    if context.objects:
        search.mend_head()
    if not search.is_healthy():
        search.mend_body()
    return search.result()


class _Search:
    def __init__(self, context: RepairContext, task: Task) -> None:
        self._context, self._task, self._levels = context, task, context.levels
        self._layer_count = max(len(list(layers_of(context.lifted))), 1)
        proved = ruinous_in_head(context.lifted)
        groups = [x for x in context.unrounded.groups if any(each.tensor in proved for each in x.roundings)]
        self._nested, self._harms = nested_repairs(context)
        self._plan: Plan = self._nested | {group: ScoredOption(Option(group, "float"), 0, 0) for group in groups}
        """The changes that are settled."""
        self._trial: OutputNoise | None = None
        self._noises: dict[frozenset[Option], float] = {frozenset(): context.noise}

    def mend_head(self) -> None:
        """A few trials find what ruins a head, and often spare the hundred that the layers before it would take."""
        head = head_of(self._context.lifted)
        if groups := [x for x in self._open_groups() if all(each.tensor in head for each in x.roundings)]:
            gross = [step for step in self._ranked(self._context.alternatives(groups)) if step.before.harm > _GROSS]
            self._plan = self._after(gross)

    def is_healthy(self) -> bool:
        return self._is_within(self._levels.healthy, ())

    def mend_body(self) -> None:
        steps = self._ranked(alternatives := self._context.alternatives(self._open_groups()))
        chosen = self._for_objects(steps, alternatives) if self._context.objects else self._for_outputs(steps)
        self._plan = self._after(chosen)

    def result(self) -> Repaired:
        context, findings = self._context, list[Finding]()
        if context.objects and not context.objects.has_objects:
            message = "the model detects almost nothing in the samples, so they say little of its scales"
            findings.append(Finding("too-few-samples", "warning", message, help="give samples that show its objects"))
        what = "detections" if context.objects else "outputs"
        if not self._plan:
            kept = f"with its activation scales the {what} keep {decibels_of(context.noise):.1f} dB"
            if not context.noise or context.unrounded.nested_groups:
                kept = "rounding activations costs it little"
            findings.append(Finding("not-repaired", "note", f"the model needs no repair: on the samples, {kept}"))
            return Repaired(Report(findings=findings))
        model, report, exact_only = context.changed(self._plan)
        report.repairs = sorted(map(self._record, self._plan), key=lambda repair: repair.alone_db)
        total = len(context.unrounded.groups + context.unrounded.nested_groups)
        message = f"{len(self._plan)} of the {count(total, 'activation scale')} did harm, and are replaced or removed"
        before, noise = f"the {what} kept {decibels_of(context.noise):.1f} dB", self._noise(())
        after = f"now they keep {decibels_of(noise):.1f} dB" if noise else "now they are the same"
        # The figures leave out the scales inside branches and loops.
        notes = () if self._nested else (f"against the same weights with activations unrounded, {before}; {after}",)
        report.findings += [*findings, Finding("repaired", "note", message, notes=notes)]
        if not self._is_within(self._levels.ruined, ()):
            message = f"the repair did not work: the {what} still keep only {decibels_of(noise):.1f} dB"
            report.findings.append(Finding("not-repaired", "error", message, help="quantize the float model again"))
        return Repaired(report, model, context.reference, context.model, exact_only)

    def _for_outputs(self, steps: Steps) -> Steps:
        gross, (healthy, ruined, goal) = [step for step in steps if step.before.harm > _GROSS], self._levels
        is_ruined = self._noise(()) > ruined
        if not gross and not is_ruined:
            return ()
        ranked = [*gross, *(step for step in steps if step.before.harm <= _GROSS)]
        if ranked and isinstance(ranked[0].before.option.roundings[0], DynamicRounding):
            return self._fewest(ranked, _DYNAMIC_GOAL) or ranked
        # If a few grids are to blame, the model is as good as its quantizer makes them once those are mended.
        few_to_blame = gross and (not is_ruined or self._noise(gross) <= healthy)
        chosen = self._fewest(gross, max(goal, 1.1 * self._noise(gross))) if few_to_blame else []
        return chosen or self._fewest(ranked, goal) or ranked

    def _for_objects(self, steps: Steps, alternatives: Alternatives) -> Steps:
        in_float, within, (healthy, ruined, goal) = set[ir.Node](), [], self._levels
        for step in steps:
            if len(more := in_float | alternatives.in_float(step.after.option)) <= _MOST_IN_FLOAT * self._layer_count:
                in_float = more
                within.append(step)
        if (best := self._noise(within)) > ruined:
            return self._fewest(steps, healthy) or steps
        if self._noise(()) <= min(1.25 * best, ruined) and self._task.keeps_budget is None:
            return ()
        goal = min(max(goal, 1.1 * best), ruined)
        return self._fewest(within, goal) or self._fewest(steps, goal) or steps

    def _fewest(self, steps: Steps, goal: float) -> Steps:
        def suffices(some: Steps) -> bool:
            budget = self._task.keeps_budget
            return self._is_within(goal, some) and (budget is None or self._passes(budget, some))

        return fewest(steps, suffices)

    def _is_within(self, level: float, steps: Steps) -> bool:
        return self._noise(steps) <= level or self._passes(self._task.is_restored, steps)

    def _passes(self, test: Accepts | None, steps: Steps) -> bool:
        return test is not None and test(self._context.changed(self._after(steps)).model)

    def _noise(self, steps: Steps) -> float:
        """The noise with the settled changes and these steps."""
        context, plan = self._context, self._after(steps)
        if (key := frozenset(scored.option for scored in plan.values())) not in self._noises:
            progress.step(f"trying {count(len(plan), 'change')}")
            if context.objects:
                self._noises[key] = context.objects(context.changed(plan).model)
            elif self._trial is None:
                groups = self._open_groups()
                self._noises[key] = context.alternatives(groups).noise_as_it_is() if groups else 0.0
            else:
                stated = [each for group in context.unrounded.groups if group not in plan for each in group.roundings]
                self._noises[key] = self._trial([*stated, *roundings_of(plan)])
        return self._noises[key]

    def _open_groups(self) -> list[TensorGroup]:
        return [group for group in self._context.unrounded.groups if group not in self._plan]

    def _ranked(self, alternatives: Alternatives) -> Steps:
        options_by_group, self._trial = alternatives.rank(_GROSS)
        self._harms |= {first.option.group: first.harm for first, *_ in options_by_group}

        def dearer(scored: ScoredOption[Option], first: ScoredOption[Option]) -> ScoredOption[Option]:
            # Only a few of a detector's layers may leave the integers, however little time they take.
            lost = len(alternatives.in_float(scored.option)) / self._layer_count if self._context.objects else 0
            return scored._replace(cost=max(scored.cost, first.cost) + _CHANGE + lost)

        return steps_by_worth([first, *(dearer(each, first) for each in rest)] for first, *rest in options_by_group)

    def _after(self, steps: Steps) -> Plan:
        return self._plan | plan_after((), steps)

    def _record(self, group: TensorGroup) -> Repair:
        """A grid that the graph shows to be ruinous is not tried, and is reported as 0 dB."""
        now = self._plan[group].option
        return Repair(group.name, str(group.roundings[0]), str(now), decibels_of(self._harms.get(group, 1.0)))


def decibels_of(harm: float) -> float:
    return -10 * math.log10(harm) + 0.0 if harm else math.inf
