"""When lossy rewrites cost an output too much, find the few that do the harm, and leave them out."""

import math
from collections.abc import Sequence
from dataclasses import replace

from requant import progress
from requant.compilation import Attempt, Compilation
from requant.errors import InputError
from requant.record import Fidelity, Finding, Rewrite
from requant.recovery.culprits import Culprit, after_joins, most_harmful_first
from requant.recovery.fallback import fall_back, is_faulty
from requant.report.units import count
from requant.runtimes.session import run_all
from requant.runtimes.stepper import reference_session
from requant.search import fewest
from requant.verification.gate import describe_loss, findings_of, losses

_MOST_NAMED = 3
_FEW = 4
_STILL_TRUE = ("backed-off", "fell-back")
"""Of a later attempt, which inherits the restraint."""
_WORTHWHILE_DB = 3.0


def spare_joins(compilation: Compilation, first: Attempt) -> Attempt:
    """One grid for a join drowns its faint parts, so they are dequantized before it."""
    if first.record.first_wrong is not None or not any(loss.part for loss in first.record.losses):
        return first
    names = after_joins(compilation.lifted().model, first.record.losses)
    culprits = [each for each in first.report.rewrites if each.node in names and each.fidelity != Fidelity.EXACT]
    attempt = _attempt_without(compilation, first, names, culprits) if culprits else None
    return attempt if attempt is not None and _least_db(attempt) > _least_db(first) + _WORTHWHILE_DB else first


def _least_db(attempt: Attempt) -> float:
    return min((loss.sqnr_db for loss in attempt.record.losses), default=math.inf)


def mend_losses(compilation: Compilation, first: Attempt, *, budgeted: bool = False) -> Attempt:
    """The attempt that loses least, with a finding for each loss that is left. A budget does its own backing off."""
    baseline, attempt, culprits = first.baseline, first, list[Culprit]()
    if baseline is not None and baseline.checkpoints and first.record.losses and not is_faulty(first):
        progress.step("looking for the cause of the loss")
        culprits = most_harmful_first(baseline)
        attempt = first if budgeted else _without_culprits(compilation, first, culprits) or first
    notes = (
        [f"the lossy rewrites that cost most are {_listed([each.rewrite for each in culprits])}"] if culprits else []
    )
    help = "generated inputs may overstate it; `--samples FILE` gives real ones" * (compilation.samples is None)
    if not is_faulty(attempt):
        cause = notes or ["each region is right on its own, and the loss arises only when the whole model runs"]
        attempt.report.findings += findings_of(attempt.record, cause, help)
    return attempt


def _without_culprits(compilation: Compilation, first: Attempt, ranked: Sequence[Culprit]) -> Attempt | None:
    assert first.baseline is not None
    reference, needed_db = first.baseline.reference, first.baseline.needed_db

    def spared(culprits: Sequence[Culprit]) -> frozenset[str]:
        return first.restraint.spared.union(*(each.zone for each in culprits))

    def suffices(culprits: Sequence[Culprit], ruin_only: bool) -> bool:
        progress.step(f"trying without {count(len(culprits), 'lossy rewrite')}")
        _, baseline = compilation.settle(replace(first.restraint, spared=spared(culprits)))
        assert baseline is not None
        outputs = run_all(reference_session(baseline.intended), reference.cases.feeds[: reference.cases.typical])
        return not any(loss.ruined or not ruin_only for loss in losses(reference, outputs, needed_db))

    # Against a lesser loss, most of what was asked for must stay.
    ruined = any(loss.ruined for loss in first.record.losses)
    if not ruined and not reference.sampled:  # a table was measured on real inputs
        ranked = [each for each in ranked if each.rewrite.name != "scale-table"]
    chosen = fewest(ranked if ruined else ranked[: max(len(ranked) // 2, _FEW)], lambda some: suffices(some, False))
    if not chosen and ruined:
        chosen = fewest(ranked, lambda some: suffices(some, True))
    attempt = (
        _attempt_without(compilation, first, spared(chosen), [each.rewrite for each in chosen]) if chosen else None
    )
    return attempt if attempt is not None and attempt.record.passed else None


def _attempt_without(
    compilation: Compilation, first: Attempt, spared: frozenset[str], rewrites: Sequence[Rewrite]
) -> Attempt | None:
    """None if it is wrong, or would trade a lesser loss for a limit of the target."""
    try:
        attempt = fall_back(compilation, compilation.attempt(replace(first.restraint, spared=spared)))
    except InputError:  # the format cannot do without them
        return None
    if is_faulty(attempt) or (first.record.passed and _errors(attempt) - _errors(first)):
        return None
    message = f"{count(len(rewrites), 'rewrite')} cost too much accuracy, and the result does without"
    notes = (f"otherwise {describe_loss(first.record.losses[0])}", f"left out: {_listed(rewrites)}")
    earlier = [
        each for each in first.report.findings if each.code in _STILL_TRUE and each not in attempt.report.findings
    ]
    attempt.report.findings[:0] = [*earlier, Finding("backed-off", "warning", message, rewrites[0].node, notes)]
    return attempt


def _errors(attempt: Attempt) -> set[Finding]:
    return {finding for finding in attempt.report.findings if finding.severity == "error"}


def _listed(rewrites: Sequence[Rewrite]) -> str:
    more = f" and {len(rewrites) - _MOST_NAMED} more" * (len(rewrites) > _MOST_NAMED)
    return ", ".join(f"{rewrite.name} at `{rewrite.node}`" for rewrite in rewrites[:_MOST_NAMED]) + more
