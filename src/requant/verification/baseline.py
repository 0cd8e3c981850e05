"""Check a compiled model against the model that it came from."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.errors import RunError
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of, static_shape
from requant.grid import Array
from requant.record import RegionCheck, Verification
from requant.runtimes.generate import generate_feeds
from requant.runtimes.metrics import sqnr_db
from requant.runtimes.samples import Samples
from requant.runtimes.segments import can_cross
from requant.runtimes.session import Feed, Session, run_all
from requant.runtimes.stepper import reference_session
from requant.verification.regions import anchors_of, changed_regions, check_regions
from requant.verification.replay import Column
from requant.verification.runtime import REFERENCE, Runtime

MOST_SAMPLES = 4
_SYMBOLIC_SIZES = (32, 224, 256, 1)
"""Tried in turn for symbolic dimensions, until the reference runs."""


@dataclass(frozen=True)
class Baseline:
    """What a result is checked against.

    A lossy rewrite makes another function, so there are `checkpoints` before and after each run of them. The first is
    checked against the `original`, each later "before" against the "after" that it came from, and the result against
    the last. The loss itself shows in the end-to-end figures.
    """

    original: ir.Model
    runtime: Runtime
    samples: Samples | None = None
    checkpoints: Sequence[ir.Model] = ()
    exact: bool = False

    @property
    def intended(self) -> ir.Model:
        """The function that the result should compute, up to rounding."""
        return self.checkpoints[-1] if self.checkpoints else self.original

    def verify(
        self, check: Callable[[Verification, list[Feed], list[Column]], None], runtime: str = ""
    ) -> Verification:
        """Let `check` fill in the record, if the original runs."""
        record, feeds, wants = self.start(runtime)
        try:
            if record.status != "skipped":
                check(record, feeds, wants)
        except RunError as error:
            fail(record, f"the result does not run, though the input does. {error.message}")
        return record

    def start(self, runtime: str = "") -> tuple[Verification, list[Feed], list[list[Array]]]:
        """A record to fill in, the inputs, and the original's outputs by output. If the original cannot be
        run, the record says so and is final."""
        record = Verification(
            "passed", runtime or self.runtime.name, "generated" if self.samples is None else "samples"
        )
        try:
            feeds, wants = run_reference(self.original, self.samples)
        except RunError as error:
            notes = [f"not verified, as the input does not run. {error.message}", *filter(None, [error.remedy])]
            return Verification("skipped", notes=notes), [], []
        record.sample_count = len(feeds)
        for earlier, later in zip([self.original, *self.checkpoints[1::2]], self.checkpoints[::2], strict=False):
            anchors = anchors_of(later, earlier)
            changed = changed_regions(earlier, later, anchors)
            add_checks(record, check_regions(earlier, later, anchors, feeds, REFERENCE, only=changed))
        return record, feeds, wants


def run_reference(model: ir.Model, samples: Samples | None) -> tuple[list[Feed], list[list[Array]]]:
    """A few inputs on which the model runs, and its outputs for them by output."""
    if not all(map(can_cross, [*fed_inputs(model), *model.graph.outputs])):
        raise RunError("Its inputs or outputs are not all arrays that NumPy can hand over.")
    return run_on_some_inputs(reference_session(model), model, samples)


def run_on_some_inputs(
    session: Session, model: ir.Model, samples: Samples | None, most: int = MOST_SAMPLES
) -> tuple[list[Feed], list[list[Array]]]:
    """The first samples, or else generated inputs of a size that the model takes."""
    if samples is not None:
        feeds = list(itertools.islice(samples, most))
        return feeds, run_all(session, feeds)
    static = all(static_shape(value) is not None for value in fed_inputs(model))
    errors = []
    for size in _SYMBOLIC_SIZES[: 1 if static else None]:
        feeds = generate_feeds(model, size=size)[:most]
        try:
            return feeds, run_all(session, feeds)
        except RunError as error:
            errors.append(error)
    raise RunError(f"{errors[0].message} (on generated inputs)", "give real inputs with `--samples`")


def check_onnx(
    baseline: Baseline, result: ir.Model, record: Verification, feeds: list[Feed], wants: list[Column]
) -> None:
    add_regions(record, baseline.intended, result, feeds, baseline.runtime)
    add_outputs(record, baseline.original, wants, run_all(baseline.runtime.load(result), feeds))
    record.notes += baseline.runtime.remarks(result)
    if baseline.exact:
        _require_same_bits(record, wants, run_all(reference_session(result), feeds))


def fail(record: Verification, reason: str) -> None:
    """The first reason is the one that is kept."""
    record.status, record.failure = "failed", record.failure or reason


def add_regions(
    record: Verification, reference: ir.Model, result: ir.Model, feeds: list[Feed], runtime: Runtime
) -> None:
    anchors = anchors_of(result, reference)
    add_checks(record, check_regions(reference, result, anchors, feeds, runtime, whole_pairs=runtime.needs_whole_pairs))


def add_checks(record: Verification, checks: list[RegionCheck]) -> None:
    record.regions += checks
    if wrong := next((check for check in checks if not check.passed), None):
        fail(record, describe(wrong))


def add_outputs(record: Verification, original: ir.Model, wants: list[list[Array]], gots: list[list[Array]]) -> None:
    for value, want, got in zip(original.graph.outputs, wants, gots, strict=True):
        record.outputs_db[name_of(value)] = decibels = sqnr_db(want, got)
        if decibels == -math.inf and any(map(np.any, want)):
            fail(record, f"the output `{value.name}` has another shape, or is not finite where the reference's is")


def describe(check: RegionCheck) -> str:
    if check.detail:
        return f"{check.op} `{check.node}` is wrong: {check.detail}"
    how = f"is at {check.sqnr_db:.1f} dB" if check.steps is None else f"is off by {check.steps:g} steps"
    limit = "" if check.limit is None else f", where rounding explains {check.limit:g}"
    return f"{check.op} `{check.node}` is wrong: `{check.tensor}` {how}{limit}"


def _require_same_bits(record: Verification, wants: list[list[Array]], gots: list[list[Array]]) -> None:
    if all(sqnr_db(want, got) == math.inf for want, got in zip(wants, gots, strict=True)):
        record.notes.append("bit-identical to the reference with graph optimization off")
    else:
        fail(record, "the result is not bit-identical, as `--exact` promises")
