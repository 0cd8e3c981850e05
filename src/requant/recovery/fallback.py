"""When a result is wrong, write the wrong regions again as the input has them; and failing that, the whole model."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import onnx_ir as ir

from requant.compilation import Attempt, Compilation
from requant.graph.nodes import LIFTED, name_of, nodes_of
from requant.ops.qoperators import is_layer
from requant.passes.conservative import regions_around
from requant.record import FailureKind, Finding, Severity, Verification
from requant.recovery.limits import refusals
from requant.recovery.suspects import in_wrong_regions, suspects
from requant.support.errors import InputError
from requant.verification.baseline import describe
from requant.verification.gate import within_own_noise
from requant.verification.runtime import REFERENCE

_MOST_ROUNDS = 3
_NO_WORSE_DB = 6.0


def fall_back(compilation: Compilation, first: Attempt) -> Attempt:
    """The first attempt that is right. With none, `first`, excused if the runtime alone is to blame."""
    if not is_faulty(first):
        return first
    untouched, lifted = functools.cache(compilation.as_it_came), compilation.lifted().model

    @functools.cache
    def runtime_is_to_blame() -> bool:
        assert first.baseline is not None
        if first.baseline.runtime is REFERENCE or not _shows_too(first.record, untouched().record):
            return False
        return first.artifact.verify(replace(first.baseline, runtime=REFERENCE)).passed

    assert first.baseline is not None
    in_floats_only = first.record.first_wrong and not _touches_pairs(lifted, first.record)
    if in_floats_only and within_own_noise(first.baseline.reference, first.record) and runtime_is_to_blame():
        return _excused(first, "warning")
    for attempt in conservative_attempts(compilation, first, first.record.failure, untouched):
        if not is_faulty(attempt):
            return attempt
    if not runtime_is_to_blame():
        return first
    if in_floats_only and first.baseline.lossy and not first.record.has_loss:
        return _excused(first, "warning")  # the noise of the lossy rewrites hid that of the runtime
    return _excused(first, "error") if first.record.outputs_db else _unverified(first)


def conservative_attempts(
    compilation: Compilation, first: Attempt, reason: str, untouched: Callable[[], Attempt]
) -> Iterator[Attempt]:
    """Ever more of the model as the input has it, in forms that the consumer loads."""
    known = {finding.code for finding in refusals(first.report, compilation.backend)}
    for attempt, where in _conservative_attempts(compilation, compilation.lifted().model, first, untouched):
        if known.issuperset(finding.code for finding in refusals(attempt.report, compilation.backend)):
            message = f"{where} written in a conservative form, which is right but may be slow"
            finding = Finding("fell-back", "warning", message, notes=(reason,))
            yield replace(attempt, report=replace(attempt.report, findings=[finding, *attempt.report.findings]))


def is_faulty(attempt: Attempt) -> bool:
    """Whether it failed, and not just by the loss of its lossy rewrites."""
    record = attempt.record
    is_noise = record.cause is not None and record.cause.kind == FailureKind.NOISE
    only_loss = is_noise and attempt.baseline and attempt.baseline.lossy
    return record.status == "failed" and not only_loss


def _conservative_attempts(
    compilation: Compilation, lifted: ir.Model, failed: Attempt, untouched: Callable[[], Attempt]
) -> Iterator[tuple[Attempt, str]]:
    """Attempts that rewrite less and less, each with a description of what it keeps."""
    if not compilation.output.falls_back:
        return
    unchanged = failed.exclusions.unchanged
    everything = frozenset(map(name_of, nodes_of(lifted)))
    for _ in range(_MOST_ROUNDS):
        more = regions_around(lifted, suspects(failed.record)) - unchanged
        if not more or (attempt := _tried(compilation, failed, unchanged := unchanged | more)) is None:
            break
        ops = [node for node in nodes_of(lifted) if node.name in unchanged]
        first, number = next((n for n in ops if n.domain != LIFTED), ops[0]), sum(n.domain != LIFTED for n in ops)
        yield attempt, f"`{first.name}` {f'and {number - 1} more nodes are' if number > 1 else 'is'}"
        failed = attempt
    if compilation.output.takes_input_model:
        yield untouched(), "the whole model is"
    if unchanged != everything and (attempt := _tried(compilation, failed, everything)) is not None:
        yield attempt, "the whole model is"


def _tried(compilation: Compilation, failed: Attempt, unchanged: frozenset[str]) -> Attempt | None:
    try:
        return compilation.attempt(replace(failed.exclusions, unchanged=unchanged))
    except InputError:  # the format cannot hold these nodes in float
        return None


def _shows_too(ours: Verification, theirs: Verification) -> bool:
    """Whether the runtime, given the input model, does not run either, or is about as wrong: in each of our wrong
    regions, or where the two are cut differently, in each output."""
    if not ours.outputs_db or not theirs.outputs_db:
        return not ours.outputs_db and not theirs.outputs_db
    levels = {name: c.sqnr_db for c in theirs.regions if not c.passed for name in (c.tensor, c.node)}
    wrong = [(c.sqnr_db, levels.get(c.tensor, levels.get(c.node, math.inf))) for c in ours.regions if not c.passed]
    outputs = [(level, theirs.outputs_db[name]) for name, level in ours.outputs_db.items()]
    if all(level == math.inf for _, level in outputs):
        return False
    return bool(wrong) and any(all(a >= b - _NO_WORSE_DB for a, b in pairs) for pairs in (wrong, outputs))


def _touches_pairs(lifted: ir.Model, record: Verification) -> bool:
    """Whether a pair is involved. If not, only float arithmetic differs, and one order of it is as right as another."""
    names = regions_around(lifted, in_wrong_regions(record))
    layers = (node for node in lifted.graph if node.name in names and is_layer(node.op_type))
    gross = any(
        check.steps or check.detail or check.sqnr_db == -math.inf for check in record.regions if not check.passed
    )
    return gross or any(before.domain == LIFTED for layer in layers for before in layer.predecessors())


def _excused(attempt: Attempt, severity: Severity) -> Attempt:
    """A warning is for float arithmetic in another order. After an error the result is unverified, and is refused."""
    record, runtime = attempt.record, attempt.record.runtime
    for position, check in enumerate(record.regions):
        if not check.passed:
            message = f"{runtime} departs from the reference at {check.op} `{check.node}`, in the original too"
            attempt.report.findings.append(
                Finding("runtime-differs", severity, message, check.node, (describe(check),))
            )
            record.regions[position] = replace(check, passed=True, detail=f"{runtime} differs as much on the original")
    record.status, record.failure, record.cause = "passed", "", None
    if severity == "error":
        record.status, record.notes = "skipped", [_only_in_reference(runtime)]
    return attempt


def _only_in_reference(runtime: str) -> str:
    return f"not verified in {runtime}, but right in the reference"


def _unverified(attempt: Attempt) -> Attempt:
    runtime, cause = attempt.record.runtime, attempt.record.cause
    complaint = cause.complaint if cause and cause.complaint else attempt.record.failure
    message = f"{runtime} runs neither the original nor the result"
    attempt.report.findings.append(Finding("runtime-differs", "error", message, notes=(complaint,)))
    attempt.report.verification = Verification("skipped", notes=[_only_in_reference(runtime)])
    return attempt
