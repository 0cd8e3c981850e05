"""Mend a loss: leave out the few lossy rewrites that do the harm, give tensors 16 bits, or fall back to float."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from requant.compilation import Attempt, Compilation
from requant.passes.search import fewest
from requant.record import Fidelity, Finding, Rewrite, RewriteName
from requant.recovery.culprits import Culprit, after_joins, foreseen_losses, lost_uses, most_harmful_first, zones_of
from requant.recovery.fallback import conservative_attempts, fall_back, is_faulty
from requant.recovery.limits import refusals
from requant.recovery.widening import WORTHWHILE_DB, widened_attempts, with_steady_states
from requant.report.units import count
from requant.samples.extremes import Use
from requant.support import progress
from requant.support.errors import InputError
from requant.verification.gate import findings_of

_MOST_NAMED = 3
_FEW = 4
_STILL_TRUE = ("backed-off", "fell-back")
"""These findings also hold for a later attempt, which inherits the exclusions."""


def spare_joins(compilation: Compilation, first: Attempt) -> Attempt:
    """One grid for a join drowns its faint parts, so they are dequantized before it."""
    if first.record.first_wrong is not None or not any(loss.part for loss in first.record.losses):
        return first
    names = after_joins(compilation.lifted().model, first.record.losses)
    culprits = [each for each in first.report.rewrites if each.node in names and each.fidelity != Fidelity.EXACT]
    attempt = _attempt_without(compilation, first, names, culprits) if culprits else None
    return attempt if attempt is not None and _least_db(attempt) > _least_db(first) + WORTHWHILE_DB else first


def _least_db(attempt: Attempt) -> float:
    return min((loss.sqnr_db for loss in attempt.record.losses), default=math.inf)


def recover_losses(compilation: Compilation, first: Attempt, *, budgeted: bool = False) -> Attempt:
    """The first attempt whose loss is acceptable, or else the nearest to what was asked for. It has a finding for each
    loss that is left. A budget does its own backing off."""
    if first.baseline is None or is_faulty(first):
        return first
    compilation, first = with_steady_states(compilation, first)
    baseline, attempt, culprits = first.baseline, first, list[Culprit]()
    assert baseline is not None
    if first.record.has_loss and baseline.checkpoints:
        progress.step("looking for the cause of the loss")
        culprits = most_harmful_first(baseline, () if first.record.losses else lost_uses(first.record))
    # A budget is judged on the samples, and so knows nothing of a loss beyond them.
    if first.record.has_loss and (not budgeted or (lost_uses(first.record) and not first.record.losses)):
        attempt = _without_few(compilation, first, culprits) or first
        candidates = itertools.chain([attempt], _costlier(compilation, first, culprits))
        attempt = next((each for each in candidates if _is_acceptable(compilation, each)), attempt)
    notes = ["each region is right on its own, and the loss arises only when the whole model runs"]
    if culprits:
        notes = [f"the lossy rewrites that cost most are {_listed([each.rewrite for each in culprits])}"]
    help = "generated inputs may overstate it; `--samples FILE` gives real ones" if compilation.samples is None else ""
    if Use.STREAM in lost_uses(attempt.record) and compilation.options.integer_io:
        help = "without `--integer-io`, the state can stay in float"
    attempt.report.findings += findings_of(attempt.record, notes, help)
    return attempt


def _is_acceptable(compilation: Compilation, attempt: Attempt) -> bool:
    return attempt.record.passed and (compilation.options.accepts_loss or not attempt.record.has_loss)


def _without_few(compilation: Compilation, first: Attempt, ranked: Sequence[Culprit]) -> Attempt | None:
    """The cheapest mending. Short of ruin, it keeps most of what was asked for, and it breaks no limit."""
    assert first.baseline is not None
    if not first.record.losses:  # 16 bits come first for a loss beyond the samples, as they keep it on integers
        return None
    ruined = any(loss.ruined for loss in first.record.losses)
    if not ruined and not first.baseline.reference.sampled:  # a table was measured on real inputs
        ranked = [each for each in ranked if each.rewrite.name != RewriteName.SCALE_TABLE]
    suffices = partial(_suffices_to_spare, compilation, first)
    chosen = fewest(ranked if ruined else ranked[: max(len(ranked) // 2, _FEW)], suffices)
    if not chosen and ruined:
        chosen = fewest(ranked, partial(suffices, ruin_only=True))
    attempt = _without(compilation, first, chosen)
    return attempt if attempt and attempt.record.passed and _errors(attempt) <= _errors(first) else None


def _costlier(compilation: Compilation, first: Attempt, ranked: Sequence[Culprit]) -> Iterator[Attempt]:
    """The other ways to mend a loss, from the one that costs least speed. Each is made only when it is asked for."""
    reason = _first_loss(first)
    yield from widened_attempts(compilation, first, ranked, reason)
    chosen = fewest(ranked, partial(_suffices_to_spare, compilation, first))
    yield from filter(None, [_without(compilation, first, chosen)])
    # A loss that only the runtime or a decoder's steps show is found by no trial in the reference.
    size = len(chosen)
    while size < len(ranked):
        size = max(_FEW * size, _FEW)
        yield from filter(None, [_without(compilation, first, ranked[:size])])
    yield from conservative_attempts(compilation, first, reason, compilation.as_it_came)


def _suffices_to_spare(
    compilation: Compilation, first: Attempt, culprits: Sequence[Culprit], *, ruin_only: bool = False
) -> bool:
    progress.step(f"trying without {count(len(culprits), 'lossy rewrite')}")
    exclusions = replace(first.exclusions, exact_only=first.exclusions.exact_only | zones_of(culprits))
    return not any(loss.ruined or not ruin_only for loss in foreseen_losses(compilation, first, exclusions))


def _without(compilation: Compilation, first: Attempt, culprits: Sequence[Culprit]) -> Attempt | None:
    rewrites = [each.rewrite for each in culprits]
    return _attempt_without(compilation, first, zones_of(culprits), rewrites) if culprits else None


def _first_loss(attempt: Attempt) -> str:
    return next(findings_of(attempt.record)).message


def _attempt_without(
    compilation: Compilation, first: Attempt, exact_only: frozenset[str], rewrites: Sequence[Rewrite]
) -> Attempt | None:
    """None if it is wrong, or if its consumer would refuse it."""
    exclusions = replace(first.exclusions, exact_only=first.exclusions.exact_only | exact_only)
    try:
        attempt = fall_back(compilation, compilation.attempt(exclusions))
    except InputError:  # the format cannot do without them
        return None
    if is_faulty(attempt) or refusals(attempt.report, compilation.backend):
        return None
    message = f"{count(len(rewrites), 'rewrite')} cost too much accuracy, and the result does without"
    notes = (f"otherwise {_first_loss(first)}", f"left out: {_listed(rewrites)}")
    earlier = [
        each for each in first.report.findings if each.code in _STILL_TRUE and each not in attempt.report.findings
    ]
    attempt.report.findings[:0] = [*earlier, Finding("backed-off", "warning", message, rewrites[0].node, notes)]
    return attempt


def _errors(attempt: Attempt) -> Counter[str]:
    return Counter(finding.code for finding in attempt.report.findings if finding.severity == "error")


def _listed(rewrites: Sequence[Rewrite]) -> str:
    more = f" and {len(rewrites) - _MOST_NAMED} more" if len(rewrites) > _MOST_NAMED else ""
    return ", ".join(f"{rewrite.name} at `{rewrite.node}`" for rewrite in rewrites[:_MOST_NAMED]) + more
