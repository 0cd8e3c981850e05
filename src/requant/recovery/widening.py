"""Mend a loss with 16-bit activations, on a target that has kernels for them and is slow or helpless in float."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

from requant.compilation import Attempt, Compilation, Exclusions
from requant.grid import INT16
from requant.passes.search import fewest
from requant.record import Finding, RewriteName
from requant.recovery.culprits import Culprit, foreseen_losses, zones_of
from requant.recovery.fallback import fall_back
from requant.recovery.limits import refusals
from requant.report.units import count
from requant.support import progress
from requant.support.errors import InputError
from requant.targets import Target


def widened_attempts(
    compilation: Compilation, first: Attempt, ranked: Sequence[Culprit], reason: str
) -> Iterator[Attempt]:
    """With 16 bits for the few calibrated tensors that need them, and then for every activation."""
    target = compilation.backend.target
    wide = target.activation_storage(INT16)
    if wide is None or not target.integer_only or target.activation_types == (wide.name,) or compilation.options.exact:
        return
    # A kernel reads and writes one width, so conversions must go where 8 and 16 bits meet.
    mixed = _retargeted(compilation, replace(target, mixed_types=False))

    def exclusions(culprits: Sequence[Culprit]) -> Exclusions:
        return replace(first.exclusions, widened=zones_of(culprits))

    def suffices(culprits: Sequence[Culprit]) -> bool:
        progress.step(f"trying 16 bits for {count(len(culprits), 'tensor')}")
        return not any(foreseen_losses(mixed, first, exclusions(culprits)))

    if chosen := fewest([each for each in ranked if each.rewrite.name == RewriteName.CALIBRATE], suffices):
        what = f"`{chosen[0].rewrite.node}`" + (
            f" and {count(len(chosen) - 1, 'more tensor')}" if len(chosen) > 1 else ""
        )
        yield from _attempt(mixed, exclusions(chosen), what, reason)
    progress.step("trying 16 bits throughout")
    whole = _retargeted(compilation, replace(target, activation_types=(wide.name,)))
    yield from _attempt(whole, first.exclusions, "every activation", reason)


def _retargeted(compilation: Compilation, target: Target) -> Compilation:
    twin = copy.copy(compilation)
    twin.backend = replace(compilation.backend, target=target)
    return twin


def _attempt(compilation: Compilation, exclusions: Exclusions, what: str, reason: str) -> Iterator[Attempt]:
    """Nothing if the consumer cannot take it."""
    try:
        attempt = fall_back(compilation, compilation.attempt(exclusions))
    except InputError:  # an op has no 16-bit kernel
        return
    if not refusals(attempt.report, compilation.backend):
        message = f"8 bits cost too much accuracy, so the result has 16 for {what}"
        attempt.report.findings.insert(0, Finding("widened", "warning", message, notes=(f"otherwise {reason}",)))
        yield attempt
