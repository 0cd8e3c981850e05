"""Compare two versions of a model layer by layer."""

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from requant.execution.metrics import sqnr_db
from requant.execution.session import Feed
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.record import RegionCheck, Verification
from requant.report.units import count
from requant.support import progress
from requant.support.errors import RunError
from requant.verification.baseline import describe, in_runtime_or_reference, new_record
from requant.verification.comparison.alignment import Alignment
from requant.verification.comparison.dialect import as_static_as, spelled_like
from requant.verification.comparison.grids import judge_new_grids
from requant.verification.comparison.version import Version
from requant.verification.gate import FAITHFUL_DB, USABLE_DB, add_outputs
from requant.verification.kinds import after_decisions
from requant.verification.limits import region_of
from requant.verification.reference import Reference
from requant.verification.regions import check_regions
from requant.verification.replay import Anchor
from requant.verification.rounding_noise import rounds_activations
from requant.verification.runtime import REFERENCE, Runtime
from requant.verification.whole import run_whole

_LOOSE_FLOOR_DB = 20.0
"""For a region in which only one of the models rounds. A 10% error in a whole layer scores this."""
_FAR_OFF_DB = 10.0
_MOST_ATTEMPTS = 2


def compare(reference: Reference, ours: ir.Model, runtime: Runtime) -> Verification:
    reference = replace(reference, model=spelled_like(reference.model, ours))
    theirs, record = reference.model, new_record(reference, runtime.name)
    try:
        ours = reference.harness.fit(ours)
        progress.step("running the result")
        cases, runs = run_whole(record, reference, ours, runtime, reference.cases)
        record.notes += runtime.remarks(ours)
    except RunError as error:
        record.fail_to_run("the result does not run, though the original does", error.message)
        return record
    for value, wants, gots in zip(theirs.graph.outputs, cases.wants, runs[0], strict=True):
        record.outputs_db[name_of(value)] = sqnr_db(wants[: cases.typical], gots[: cases.typical])
    try:
        compared = partial(_compare_layers, record, as_static_as(theirs, ours), ours, cases.feeds)
        record, alignment = in_runtime_or_reference(record, runtime, compared)
    except RunError as error:
        raise RunError(f"the models cannot be compared layer by layer. {error.message}") from error
    if (wrong := record.first_wrong) is not None:
        record.fail_at(describe(wrong), wrong.node, wrong.tensor)
    asked_for = alignment.rounded_layers or not rounds_activations(theirs)
    for outputs in runs:
        add_outputs(record, reference, cases, outputs, USABLE_DB if asked_for else FAITHFUL_DB)
    return record


def _compare_layers(
    start: Verification, original: ir.Model, result: ir.Model, feeds: list[Feed], runtime: Runtime
) -> tuple[Verification, Alignment]:
    """Two tensors of one name may hold different things, as where a scale has moved across them. So if a region is
    far off while the outputs are close, the comparison is tried again without that cut."""
    attempts: list[tuple[Verification, Alignment]] = []
    distrusted: set[str] = set()
    while len(attempts) < _MOST_ATTEMPTS:
        progress.step("matching the layers")
        record = replace(start, notes=list(start.notes))
        alignment = Alignment(Version(original), Version(result), distrusted)
        cuts = {name_of(value): anchor.reference for value, anchor in alignment.anchors.items()}
        _add_checks(record, alignment, result, feeds, runtime)
        attempts.append((record, alignment))
        if record.first_wrong is None:
            if distrusted:
                record.notes.append(f"the result has other values in {count(len(distrusted), 'tensor')}, to no effect")
            return record, alignment
        far = {check.tensor for check in record.regions if not check.passed and check.sqnr_db < _FAR_OFF_DB}
        suspects = {name for name, reference in cuts.items() if reference in far}
        if not suspects or min(start.outputs_db.values()) < _LOOSE_FLOOR_DB:
            break
        distrusted |= suspects
    record, alignment = attempts[0]
    wrong = record.first_wrong
    if wrong is not None and not wrong.detail and wrong.tensor not in alignment.loose:
        inner = _look_closer(wrong, alignment, result, feeds, runtime)
        record.regions[record.regions.index(wrong)] = inner or wrong
    return record, alignment


def _add_checks(
    record: Verification, alignment: Alignment, result: ir.Model, feeds: list[Feed], runtime: Runtime
) -> None:
    checks = _check(alignment, result, alignment.anchors, feeds, runtime)
    loose = [check for check in checks if not check.passed and check.tensor in alignment.loose]
    known = values_by_name(alignment.reference)
    decided = after_decisions(alignment.reference)  # where rounding turns decisions, the end-to-end gate judges
    excused = {check for check in loose if check.sqnr_db >= _LOOSE_FLOOR_DB or known.get(check.tensor) in decided}
    detail = "the models round differently in this region"
    checks = [replace(check, passed=True, detail=detail) if check in excused else check for check in checks]
    position = {name_of(node): at for at, node in enumerate(result.graph)}
    checks = [*alignment.wrong_weights, *checks, *judge_new_grids(record, alignment, feeds[: record.sample_count])]
    record.regions = sorted(checks, key=lambda check: position.get(check.node, 0))
    if not alignment.matched_by_name:
        record.notes.append("the models share few names, so layers were paired by their place in the graph")
    if alignment.rounded_layers:
        layers = count(len(alignment.rounded_layers), "layer")
        record.notes.append(f"the result rounds the weights of {layers} anew, and the reference took them over")
    if excused:
        note = (
            f"{count(len(excused), 'region')} needed only {_LOOSE_FLOOR_DB:g} dB, as the models round differently there"
        )
        record.notes.append(note)


def _check(
    alignment: Alignment, result: ir.Model, anchors: dict[ir.Value, Anchor], feeds: list[Feed], runtime: Runtime
) -> list[RegionCheck]:
    return check_regions(alignment.reference, result, anchors, feeds, runtime, whole_pairs=runtime is not REFERENCE)


def _look_closer(
    wrong: RegionCheck, alignment: Alignment, result: ir.Model, feeds: list[Feed], runtime: Runtime
) -> RegionCheck | None:
    """A region may hold several layers. Cut it at every tensor that both models have, to find the op at fault."""
    progress.step(f"looking closer at {wrong.node}")
    anchors, outputs = alignment.anchors, zip(result.graph.outputs, alignment.reference.graph.outputs, strict=True)
    ends = [value for value, anchor in anchors.items() if anchor.reference == wrong.tensor]
    ends += [ours for ours, theirs in outputs if theirs.name == wrong.tensor]
    nodes = [node for end in ends for node in region_of(end, anchors)]
    if not (inner := alignment.inner_anchors(nodes)):
        return None
    names = set(map(name_of, nodes))
    checks = _check(alignment, result, {**anchors, **inner}, feeds, runtime)
    # Rounding may fail a float tensor too, but not by as much as the fault does.
    return min((c for c in checks if not c.passed and c.node in names), key=lambda c: c.sqnr_db, default=None)
