"""Hold a repair to the user's task: it stops once the metric is restored, and fails if it has not worked."""

from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from requant.accuracy.labels import Labels
from requant.accuracy.metrics import Metric
from requant.options import Options
from requant.record import Finding, Report
from requant.recovery.budget import AccuracyBudget, keeps_others
from requant.recovery.judging import Judge, Judgement, as_reference
from requant.recovery.repair import Task, repair_grids
from requant.recovery.repair_context import RepairContext
from requant.recovery.repaired import Repaired
from requant.recovery.weights import ruined_weights
from requant.samples.samples import Samples
from requant.support.errors import VerificationError

_SLACK = {"cosine": 0.005, "kl": 0.02}
"""How much worse than the unrounded model's a score may be and count as restored. For other metrics, 1%."""
_WORKING = 0.5
"""A model that gets this share of the labels right has usable weights."""
_MOST_SCORED = 512
_FEWEST_COUNTED = 32
"""On fewer rows, a metric such as top-1 may look restored by luck."""


def repair_to_task(
    context: RepairContext,
    options: Options,
    samples: Samples,
    metric: Metric | None,
    labels: Labels | None,
    budget: AccuracyBudget | None,
) -> Repaired:
    """Raises a `VerificationError` if the model cannot be made to work, unless the options accept that loss."""
    judge, scored = cache(lambda: Judge(context.reference, samples, metric, labels)), samples.at_most(_MOST_SCORED)
    flaws = list(ruined_weights(context))
    unrounded = judge().judge(None, scored) if metric is not None and not metric.compares else None
    flaws = flaws if unrounded is None else _by_labels(unrounded, flaws)
    _refuse(Report(findings=flaws), options)
    if budget is not None:
        budget.check_baseline(judge())
        task = Task(keeps_budget=budget.test(judge()))
    elif metric is not None and metric.unit != "dB" and not context.objects:
        task = Task(is_restored=partial(_is_restored, metric, judge(), scored))
    else:
        task = Task()
    report = (repaired := repair_grids(context, task)).report
    if repaired.model is not None and unrounded is not None and (chance := unrounded.chance) is not None:
        message = f"the repair did not work, as even with activations unrounded {chance.message}"
        flaws.append(Finding("not-repaired", "error", message, help=chance.help))
    # A model with such flaws is not one that needs no repair.
    kept = [x for x in report.findings if not flaws or (x.code, x.severity) != ("not-repaired", "note")]
    report.findings = [*flaws, *kept]
    _refuse(report, options)
    return repaired


def _is_restored(metric: Metric, judge: Judge, samples: Samples, model: ir.Model) -> bool:
    judgement = judge.judge(as_reference(model), samples)
    (first, last), is_luck = judgement.scores, metric.unit == "share" and judgement.counted < _FEWEST_COUNTED
    if last.difference is None or judgement.chance or is_luck:
        return False
    slack = _SLACK.get(metric.name, abs(first.value) / 100)
    return (last.error or 0) - metric.sign * last.difference <= slack and keeps_others(judgement, judge)


def _by_labels(unrounded: Judgement, flaws: list[Finding]) -> list[Finding]:
    """Labels tell whether the unrounded model works. If it does, its weights are good enough."""
    if unrounded.chance is not None:
        return [replace(each, severity="error", notes=(*each.notes, unrounded.chance.message)) for each in flaws]
    (score,) = unrounded.scores
    return [] if score.unit == "share" and score.value >= _WORKING else flaws


def _refuse(report: Report, options: Options) -> None:
    if options.accepts_loss:
        report.findings = [replace(x, severity="warning") if x.severity == "error" else x for x in report.findings]
    if error := next((x for x in report.findings if x.severity == "error"), None):
        raise VerificationError(error.message, f"{error.help}; `--allow loss` writes the result anyway", report)
