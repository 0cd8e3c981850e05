"""Check a compiled model against the model that it came from."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import onnx_ir as ir

from requant.execution.metrics import same_bits
from requant.execution.session import Feed, run_all
from requant.execution.stepper import reference_session
from requant.graph.lower import lowered_copy
from requant.grid import Array
from requant.record import RegionCheck, Rewrite, RewriteName, Verification
from requant.support.errors import RunError
from requant.verification.branches import by_branch
from requant.verification.gate import FAITHFUL_DB, USABLE_DB, add_outputs
from requant.verification.reading import Reading
from requant.verification.reference import Cases, Reference
from requant.verification.refusals import refusing_regions
from requant.verification.regions import anchors_of, changed_regions, check_regions
from requant.verification.replay import Column
from requant.verification.rounding import more_than_rounding
from requant.verification.rounding_noise import rounds_activations
from requant.verification.runtime import REFERENCE, Runtime
from requant.verification.whole import Refusal, run_whole

T = TypeVar("T")


@dataclass(frozen=True)
class Baseline:
    """What a result is checked against.

    A lossy rewrite makes another function, so there are lifted `checkpoints` before and after each run of them. The
    first is checked against the original, each later "before" against the "after" that it came from, and the result
    against the last. Within a run, only rounding may change. The loss itself is judged end to end.
    """

    reference: Reference
    runtime: Runtime
    checkpoints: Sequence[ir.Model] = ()
    lossy: Sequence[Rewrite] = ()
    exact: bool = False
    reading: Reading | None = None
    """If the user's model is in another dialect, the original is its translation."""

    @property
    def original(self) -> ir.Model:
        return self.reference.model

    @cached_property
    def intended(self) -> ir.Model:
        """The function that the result should compute, up to rounding."""
        return self.fit(lowered_copy(self.checkpoints[-1])) if self.checkpoints else self.original

    def fit(self, model: ir.Model) -> ir.Model:
        """A version of the original, in a form that runs on the reference's cases."""
        return self.reference.harness.fit(model)

    @property
    def must_load(self) -> bool:
        """Whether the result must load as it is written, and not only in its harness."""
        harness = self.reference.harness
        return harness.input_loads or (self.runtime is not REFERENCE and not harness.has_custom_ops)

    @property
    def needed_db(self) -> float:
        asked_for = any(rewrite.name in (RewriteName.ROUND_WEIGHTS, RewriteName.SCALE_TABLE) for rewrite in self.lossy)
        return USABLE_DB if asked_for or not rounds_activations(self.original) else FAITHFUL_DB

    def verify(self, check: Callable[[Verification, Cases], object], runtime: str = "") -> Verification:
        """Let `check` fill in the record, if the original runs."""
        if (cause := self.reference.error) is not None:
            notes = [f"not verified, as the original does not run. {cause.message}", *filter(None, [cause.remedy])]
            return Verification("skipped", notes=notes)
        record = new_record(self.reference, runtime or self.runtime.name)
        try:
            self._check_stages(record)
            check(record, self.reference.cases)
        except RunError as error:
            record.fail_to_run("the result does not run, though the original does", error.message)
        return record

    def add_outputs(self, record: Verification, cases: Cases, gots: list[Column]) -> None:
        add_outputs(record, self.reference, cases, gots, self.needed_db)

    def _check_stages(self, record: Verification) -> None:
        if self.reading is not None:
            add_checks(record, [check for check in self.reading.checks or () if not check.passed])
            if self.reading.checks is None:
                record.notes.append(
                    "ONNX Runtime cannot run the original, so its equivalent in standard ops is the reference"
                )
        starts, ends = self.checkpoints[::2], self.checkpoints[1::2]
        for end, start, next_end in zip([None, *ends], starts, ends, strict=False):
            earlier = self.original if end is None else self.fit(lowered_copy(end))
            later = self.fit(lowered_copy(start))
            for theirs, ours, feeds in by_branch(earlier, later, self.reference.cases.without_empty().feeds):
                changed = changed_regions(theirs, ours, anchors := anchors_of(ours, theirs))
                add_checks(record, check_regions(theirs, ours, anchors, feeds, REFERENCE, only=changed))
            add_checks(record, list(more_than_rounding(start, next_end, self.lossy)))


def new_record(reference: Reference, runtime: str) -> Verification:
    cases = reference.cases
    record = Verification("passed", runtime, "samples" if reference.sampled else "generated", cases.typical)
    record.variation_count, record.unexercised = len(cases.all) - cases.typical, list(reference.unexercised)
    record.notes += [*reference.notes, *reference.harness.remarks()]
    return record


def check_onnx(baseline: Baseline, result: ir.Model, record: Verification, cases: Cases) -> Cases:
    """Gives the cases that the runtime takes."""
    runtime, written, result = baseline.runtime, result, baseline.fit(result)
    if result is not written and baseline.must_load:
        runtime.load(written)
    try:
        cases, runs = run_whole(record, baseline.reference, result, runtime, cases)
    except RunError as error:
        with contextlib.suppress(RunError):  # a wrong region names a node, which the runtime may not
            refused = error.feeds if isinstance(error, Refusal) else cases.feeds[:1]
            for theirs, ours, feeds in by_branch(baseline.intended, result, refused):
                add_checks(record, refusing_regions(theirs, ours, feeds, runtime))
            add_regions(record, baseline.intended, result, cases.feeds[: cases.typical], runtime)
        raise
    in_runtime_or_reference(record, runtime, partial(add_regions, record, baseline.intended, result, cases.feeds))
    for gots in runs:
        baseline.add_outputs(record, cases, gots)
    record.notes += runtime.remarks(result)
    if baseline.exact:
        _require_same_bits(record, cases.wants, run_all(reference_session(result), cases.feeds))
    return cases


def in_runtime_or_reference(record: Verification, runtime: Runtime, check: Callable[[Runtime], T]) -> T:
    """A runtime that runs a whole model may still refuse a part that was cut out of it."""
    try:
        return check(runtime)
    except RunError as error:
        if runtime is REFERENCE:
            raise
        record.notes.append(f"it runs whole, but not in parts, so regions ran in the reference. {error.message}")
        return check(REFERENCE)


def add_regions(
    record: Verification, reference: ir.Model, result: ir.Model, feeds: list[Feed], runtime: Runtime
) -> None:
    for theirs, ours, group in by_branch(reference, result, feeds):
        anchors = anchors_of(ours, theirs)
        add_checks(record, check_regions(theirs, ours, anchors, group, runtime, whole_pairs=runtime.needs_whole_pairs))


def add_checks(record: Verification, checks: list[RegionCheck]) -> None:
    record.regions += checks
    if wrong := next((check for check in checks if not check.passed), None):
        record.fail_at(describe(wrong), wrong.node, wrong.tensor)


def describe(check: RegionCheck) -> str:
    if check.detail:
        return f"{check.op} `{check.node}` is wrong: {check.detail}"
    how = f"is at {check.sqnr_db:.1f} dB" if check.steps is None else f"is off by {check.steps:g} steps"
    limit = "" if check.limit is None else f", where rounding explains {check.limit:g}"
    return f"{check.op} `{check.node}` is wrong: `{check.tensor}` {how}{limit}"


def _require_same_bits(record: Verification, wants: list[list[Array]], gots: list[list[Array]]) -> None:
    if same_bits(wants, gots):
        record.notes.append("bit-identical to the reference with graph optimization off")
    else:
        record.fail_at("the result is not bit-identical to the reference, as it must be")
