"""The end-to-end gate: judge each output, and each part of one, against the model's own rounding noise."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from requant.graph.nodes import name_of
from requant.grid import Array
from requant.record import Finding, Loss, Severity, Verification
from requant.runtimes.metrics import differences, sqnr_db
from requant.verification.kinds import after_decisions, holds_amounts
from requant.verification.reference import Cases, Reference
from requant.verification.replay import Column

FAITHFUL_DB = 30.0
"""What must be left of a model that was quantized already."""
USABLE_DB = 12.0
"""The same for a model whose quantization was asked for."""
RUINED_DB = 3.0
"""Under this, an output tells little more than its mean does."""
_MARGIN_DB = 6.0
"""A loss of up to twice the model's own noise is no loss."""
_FEW = 16


def add_outputs(record: Verification, reference: Reference, cases: Cases, gots: list[Column], needed_db: float) -> None:
    """Fail the record if an output is malformed or is noise, and note the lesser losses."""
    decided = after_decisions(reference.model)
    for value, wants, got in zip(reference.model.graph.outputs, cases.wants, gots, strict=True):
        decibels = sqnr_db(wants[: cases.typical], got[: cases.typical])
        record.outputs_db[name_of(value)] = min(decibels, record.outputs_db.get(name_of(value), math.inf))
        for want, one in zip(map(np.asarray, wants), map(np.asarray, got), strict=True):
            # How many boxes pass a threshold may turn on one rounding.
            if want.shape != one.shape and (value not in decided or want.ndim != one.ndim):
                fail(record, f"the output `{value.name}` has the shape {list(one.shape)}, and not {list(want.shape)}")
            elif (
                want.shape == one.shape and want.dtype.kind == "f" and np.isfinite(want).all() > np.isfinite(one).all()
            ):
                fail(record, f"the output `{value.name}` is not finite where the reference's is")
    known = {(loss.output, loss.part) for loss in record.losses}
    record.losses += [each for each in losses(reference, gots, needed_db) if (each.output, each.part) not in known]
    if worst := min((loss for loss in record.losses if loss.ruined), key=lambda loss: loss.sqnr_db, default=None):
        fail(record, describe_loss(worst))


def losses(reference: Reference, gots: list[Column], needed_db: float) -> Iterator[Loss]:
    """Of the typical cases, with which `gots` begins."""
    cases, yardstick = reference.cases, reference.yardstick
    for at, (value, wants) in enumerate(zip(reference.model.graph.outputs, cases.wants, strict=True)):
        wants, got = wants[: cases.typical], gots[at][: cases.typical]
        if np.asarray(wants[0]).dtype.kind in "OU" or sqnr_db(wants, got) == math.inf:
            continue
        discrete = wants[0].dtype.kind in "biu" and not holds_amounts(value)
        whole = [np.ones(want.shape, bool) for want in wants]
        for part, masks in [*_parts(reference, at), ("", whole)]:
            floor = yardstick.resolution(part or name_of(value)) if wants[0].dtype.kind == "f" else 1.0
            decibels, size = _clarity(wants, got, masks, floor, discrete)
            if decibels >= (min(needed_db, USABLE_DB) if discrete else needed_db):
                continue
            shaken = yardstick.shaken
            own_db = math.inf if shaken is None else _clarity(wants, shaken[at], masks, 0.0, discrete)[0]
            # Few elements say little, either way.
            if decibels < own_db - _MARGIN_DB - 12 / math.sqrt(size):
                # Generated inputs may leave a sound model's output all but constant, so there its mean counts.
                proof_db = _clarity(wants, got, masks, floor, discrete, centred=reference.sampled)[0]
                ruined = proof_db < RUINED_DB and (not discrete or size >= _FEW or (size > 2 and proof_db <= 0))
                yield Loss(name_of(value), part, decibels, own_db, ruined)
                break


def _parts(reference: Reference, position: int) -> Iterator[tuple[str, list[Array]]]:
    """The faintest first: if it is lost, so it is named."""
    parts, wants = reference.yardstick.parts, reference.cases.wants[position]
    labels = parts.labels.get(position, [])
    if labels and all(label.shape == want.shape for label, want in zip(labels, wants, strict=False)):
        found = [(name, [label == number for label in labels]) for number, name in enumerate(parts.names)]
        peaks = [max(np.abs(w[m]).max(initial=0) for w, m in zip(wants, masks, strict=False)) for _, masks in found]
        yield from (found[at] for at in np.argsort(peaks) if peaks[at] > 0)


def _clarity(
    wants: Column, gots: Column, masks: Sequence[Array], floor: float, discrete: bool, *, centred: bool = True
) -> tuple[float, int]:
    """Signal to noise, and of how many elements. What a constant would tell is no signal, unless the values are all
    but constant; and errors up to `floor` are no noise."""
    alike = [(w[m], g[m]) for w, g, m in zip(wants, map(np.asarray, gots), masks, strict=True) if w.shape == g.shape]
    if not (size := sum(want.size for want, _ in alike)):
        return math.inf, 1
    want, got = (np.concatenate(side) for side in zip(*alike, strict=True))
    if discrete:
        wrong = np.count_nonzero(want != got)
        commonest = np.unique(want, return_counts=True)[1].max()
        return 10 * math.log10(max(size - commonest, size / _FEW, 1) / wrong) if wrong > (size > 1) else math.inf, size
    errors, finite = differences(want, got), want[np.isfinite(want)].astype(np.float64)
    if errors.max() <= floor * 1.01 or not finite.size:
        return math.inf, size
    power = float(np.square(finite).mean())
    signal = power if size < _FEW or not centred else max(float(finite.var()), power / 100)
    noise = float(np.square(errors).mean())
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf, size


def describe_loss(loss: Loss) -> str:
    what = f"`{loss.part}`, a part of the output `{loss.output}`," if loss.part else f"the output `{loss.output}`"
    own = f", where the model's own rounding leaves {loss.own_db:.1f}" if loss.own_db < 100 else ""
    return f"{what} {'is noise: it ' * loss.ruined}keeps {loss.sqnr_db:.1f} dB around its mean{own}"


def fail(record: Verification, reason: str) -> None:
    """The first reason is the one that is kept."""
    record.status, record.failure = "failed", record.failure or reason


def findings_of(record: Verification, notes: Sequence[str] = (), help: str = "") -> Iterator[Finding]:
    """`notes` and `help` go with its losses."""
    for loss in record.losses:
        severity: Severity = "error" if loss.ruined else "warning"
        yield Finding("output-loss", severity, describe_loss(loss), loss.part or loss.output, tuple(notes), help)
    if record.refused:
        yield Finding(
            "empty-input", "warning", "the result does not run on an empty input", notes=tuple(record.refused)
        )
