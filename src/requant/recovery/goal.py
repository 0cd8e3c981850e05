"""What the user asks of a result's accuracy, and the way to it: a repair, a budget, and a score.

Each is imported only when it is asked for.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from requant.accuracy import LabelSource, MetricSource
from requant.backends.backend import Backend
from requant.compilation import Attempt, Compilation, Exclusions
from requant.frontend.load import ModelSource, load
from requant.frontend.opening import Shapes, open_model
from requant.graph.interface import Interface, fix_input_shapes
from requant.options import Options
from requant.record import Report
from requant.recovery.limits import within_limits
from requant.recovery.repaired import Repaired
from requant.samples.samples import Samples
from requant.samples.sources import Source
from requant.support.errors import InputError

if TYPE_CHECKING:
    from requant.accuracy.labels import Labels
    from requant.accuracy.metrics import Metric
    from requant.recovery.budget import AccuracyBudget


@dataclass(frozen=True)
class AccuracyGoal:
    metric: Metric | None
    labels: Labels | None
    max_drop: float | None
    repair: bool

    @staticmethod
    def of(
        samples: Source | None,
        metric: MetricSource | None,
        labels: LabelSource | None,
        max_drop: float | None,
        *,
        repair: bool,
        verify: bool,
        exact: bool,
    ) -> AccuracyGoal:
        """The goal that the options ask for. Options that cannot go together are refused here, before any work."""
        if metric is None and labels is None and max_drop is None and not repair:
            return AccuracyGoal(None, None, None, False)
        from requant.accuracy.labels import read_labels
        from requant.accuracy.metrics import find_metric
        from requant.recovery.budget import check_budget

        found = None if metric is None and labels is None else find_metric(metric or "top1")
        flag = "`--metric`" if metric else "`--labels`" if found else "`--repair`"
        if max_drop is not None:
            check_budget(found, max_drop)
        if samples is None:
            raise InputError(f"{flag} needs samples", "give `--samples PATH`")
        if found and not verify:
            raise InputError(f"{flag} runs the result, which `--no-verify` forbids", "give only one of them")
        if repair and exact:
            raise InputError("`--exact` refuses the changes that `--repair` makes", "give only one of them")
        needs_labels = labels is not None or (found is not None and found.name in ("top1", "top5"))
        return AccuracyGoal(found, read_labels(labels, samples) if needs_labels else None, max_drop, repair)

    def repaired(
        self, source: ModelSource, shapes: Shapes, backend: Backend, options: Options, given: Source | None
    ) -> Repaired:
        if not self.repair or given is None:
            return Repaired(Report())
        from requant.recovery.repair_context import RepairContext
        from requant.recovery.repair_task import repair_to_task

        # Shape inference drops what the file declares of its outputs.
        fix_input_shapes(declared := load(source), {name: tuple(shape) for name, shape in shapes.items()})
        interface = Interface(declared, keep_output_shapes=not shapes)
        samples = Samples(given, model := open_model(source, shapes))
        budget = self._budget(samples)
        context = RepairContext(model, backend, options, budget.calibrating if budget else samples, interface)
        return repair_to_task(context, options, samples, self.metric, self.labels, budget)

    def compile(self, compilation: Compilation, repaired: Repaired) -> Attempt:
        """The result, verified and mended; and with samples, scored."""
        start, samples = Exclusions(repaired.exact_only), compilation.samples
        if samples is None:
            return _recovered(compilation, start)
        from requant.recovery.budget import within_budget
        from requant.recovery.judging import Judge, add_scores

        standard = repaired.reference or compilation.original
        judge = partial(Judge, standard, samples, self.metric, self.labels, repaired.ruined)
        if (budget := self._budget(samples)) is not None:
            return within_budget(compilation, start, budget, judge(), partial(_recovered, compilation))
        add_scores(compilation, attempt := _recovered(compilation, start), judge, asked=self.metric is not None)
        return attempt

    def _budget(self, samples: Samples) -> AccuracyBudget | None:
        from requant.recovery.budget import AccuracyBudget

        return (
            None
            if self.metric is None or self.max_drop is None
            else AccuracyBudget.of(self.metric, self.max_drop, samples)
        )


def _recovered(compilation: Compilation, exclusions: Exclusions) -> Attempt:
    if (attempt := within_limits(compilation, exclusions)).baseline is None:
        return attempt
    from requant.recovery.fallback import fall_back
    from requant.recovery.losses import recover_losses, spare_joins

    attempt = fall_back(compilation, spare_joins(compilation, attempt))
    return recover_losses(compilation, attempt, budgeted=exclusions.plan is not None)
