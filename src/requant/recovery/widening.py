"""Mend a loss with 16-bit activations, on a target that has kernels for them and is slow or helpless in float."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from requant.compilation import Attempt, Compilation, Exclusions
from requant.decoders.roles import Roles
from requant.decoders.states import state_loop
from requant.graph.nodes import name_of
from requant.grid import INT16
from requant.passes.search import fewest
from requant.record import Finding, RewriteName, Severity
from requant.recovery.culprits import Culprit, foreseen_losses, zones_of
from requant.recovery.fallback import fall_back, is_faulty
from requant.recovery.limits import refusals
from requant.report.units import count
from requant.samples.extremes import Use
from requant.support import progress
from requant.support.errors import InputError
from requant.targets import Target
from requant.verification.gate import FAITHFUL_DB

WORTHWHILE_DB = 3.0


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
        return replace(first.exclusions, widened=first.exclusions.widened | zones_of(culprits))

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


def with_steady_states(compilation: Compilation, first: Attempt) -> tuple[Compilation, Attempt]:
    """With 16 bits for the measured tensors that carry a state, if at 8 their rounding adds up over a stream. Later
    attempts must be made with the compilation that it gives."""
    target, kept_db = compilation.backend.target, _stream_db(first)
    if kept_db >= FAITHFUL_DB or first.baseline is None or target.activation_storage(INT16) is None:
        return compilation, first
    model = first.baseline.checkpoints[-1] if first.baseline.checkpoints else first.baseline.original
    states = Roles(model).states.items()
    loop = {name_of(value) for state, place in states for value in state_loop(state, model.graph.outputs[place])}
    measured = [each for each in first.baseline.lossy if each.name == RewriteName.CALIBRATE and each.node in loop]
    if not any(each.after and each.after.storage.bits < 16 for each in measured):
        return compilation, first
    progress.step("trying 16 bits for the state")
    mixed = _retargeted(compilation, replace(target, mixed_types=False)) if target.integer_only else compilation
    reason = f"it keeps {kept_db:.1f} dB over a stream"
    for attempt in _attempt(mixed, replace(first.exclusions, widened=frozenset(loop)), "its state", reason, "note"):
        if not is_faulty(attempt) and _stream_db(attempt) > kept_db + WORTHWHILE_DB:
            return mixed, attempt
    return compilation, first


def _stream_db(attempt: Attempt) -> float:
    return next((check.sqnr_db for check in attempt.record.decoding if check.use == Use.STREAM), math.inf)


def _retargeted(compilation: Compilation, target: Target) -> Compilation:
    twin = copy.copy(compilation)
    twin.backend = replace(compilation.backend, target=target)
    return twin


def _attempt(
    compilation: Compilation, exclusions: Exclusions, what: str, reason: str, severity: Severity = "warning"
) -> Iterator[Attempt]:
    """Nothing if the consumer cannot take it."""
    try:
        attempt = fall_back(compilation, compilation.attempt(exclusions))
    except InputError:  # an op has no 16-bit kernel
        return
    if not refusals(attempt.report, compilation.backend):
        message = f"8 bits cost too much accuracy, so the result has 16 for {what}"
        attempt.report.findings.insert(0, Finding("widened", severity, message, notes=(f"otherwise {reason}",)))
        yield attempt
