"""The end-to-end gate: judge each output, and each part of one, against the model's own rounding noise."""

import functools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

import numpy as np

from requant.execution.metrics import differences, sqnr_db
from requant.execution.session import Session
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.record import DecoderCheck, Failure, FailureKind, Finding, Loss, Severity, Verification
from requant.samples.extremes import Use
from requant.support.errors import RunError
from requant.verification.decoding import USES
from requant.verification.kinds import after_decisions, holds_amounts
from requant.verification.parts import Part
from requant.verification.reference import Cases, Reference
from requant.verification.replay import Column
from requant.verification.variations import Case

FAITHFUL_DB = 30.0
"""What must be left of a model that was quantized already."""
USABLE_DB = 12.0
"""The same for a model whose quantization was asked for."""
RUINED_DB = 3.0
"""Under this, an output tells little more than its mean does."""
_MARGIN_DB = 6.0
"""A loss of up to twice the model's own noise is no loss."""
_BEYOND_DB = 20.0
"""What must be left on inputs unlike the samples, unless the samples themselves keep little more."""
_FEW = 16
_COVER = "if scales were measured, give samples of prompts and of single steps"
Rows = Sequence[list[Array]]
"""The outputs, for each feed."""


def add_outputs(record: Verification, reference: Reference, cases: Cases, gots: list[Column], needed_db: float) -> None:
    """Fail the record if an output is malformed or is noise, and note the lesser losses."""
    decided = after_decisions(reference.model)
    for value, wants, got in zip(reference.model.graph.outputs, cases.wants, gots, strict=True):
        decibels = sqnr_db(wants[: cases.typical], got[: cases.typical])
        record.outputs_db[name_of(value)] = min(decibels, record.outputs_db.get(name_of(value), math.inf))
        for want, one in zip(map(np.asarray, wants), map(np.asarray, got), strict=True):
            # How many boxes pass a threshold may turn on one rounding.
            if want.shape != one.shape and (value not in decided or want.ndim != one.ndim):
                shapes = f"the shape {list(one.shape)}, and not {list(want.shape)}"
                record.fail_at(f"the output `{value.name}` has {shapes}", name_of(value))
            elif (
                want.shape == one.shape and want.dtype.kind == "f" and np.isfinite(want).all() > np.isfinite(one).all()
            ):
                record.fail_at(f"the output `{value.name}` is not finite where the reference's is", name_of(value))
    known = {(loss.output, loss.part) for loss in record.losses}
    record.losses += [each for each in losses(reference, gots, needed_db) if (each.output, each.part) not in known]
    if worst := min((loss for loss in record.losses if loss.ruined), key=lambda loss: loss.sqnr_db, default=None):
        fail_by_loss(record, worst)
    checks = sorted([*record.decoding, *_uses(reference, cases, gots, needed_db)], key=_gravity, reverse=True)
    worst_of = {check.use: check for check in checks}
    record.decoding = [worst_of[use] for use in USES if use in worst_of]
    left_out = {case.name for case in reference.cases.all} - {"", *worst_of}
    record.unexercised += [use for use in USES if use in left_out and use not in record.unexercised]
    for check in record.decoding:
        if check.loss and check.loss.ruined:
            fail_by_use(record, check)


def losses(reference: Reference, gots: list[Column], needed_db: float) -> Iterator[Loss]:
    """The losses on the typical cases, with which `gots` begins."""
    cases = reference.cases
    for at, wants in enumerate(cases.wants):
        wants, got = wants[: cases.typical], gots[at][: cases.typical]
        if np.asarray(wants[0]).dtype.kind in "OU" or sqnr_db(wants, got) == math.inf:
            continue
        judge = functools.partial(
            _judged, reference, at, wants, got, lambda: reference.rounding_noise.dithered, needed_db
        )
        lost_parts = [loss for part in _parts(reference, at) if (loss := judge(part)[1])]
        yield from lost_parts or filter(None, [judge()[1]])


def within_own_noise(reference: Reference, record: Verification) -> bool:
    """Whether each output is faithful, or about as near to the reference as another rounding of the model is."""
    cases, dithered = reference.cases, reference.rounding_noise.dithered
    for at, (value, wants) in enumerate(zip(reference.model.graph.outputs, cases.wants, strict=True)):
        own_db = math.inf if dithered is None else sqnr_db(wants[: cases.typical], dithered[at])
        if record.outputs_db.get(name_of(value), -math.inf) < min(FAITHFUL_DB, own_db - _MARGIN_DB):
            return False
    return not record.has_loss


def _judged(
    reference: Reference,
    position: int,
    wants: Column,
    gots: Column,
    dither: Callable[[], list[Column] | None],
    needed_db: float,
    part: tuple[Part, list[Array]] | None = None,
) -> tuple[float, Loss | None]:
    """What is left of an output or of a part of it, and the loss if that is one."""
    value = reference.model.graph.outputs[position]
    (name, tensor), masks = part or (Part("", ""), [np.ones(want.shape, bool) for want in wants])
    discrete = wants[0].dtype.kind in "biu" and not holds_amounts(value)
    # A part is known no better than the output that holds it.
    floor = max(map(reference.rounding_noise.resolution, (name, name_of(value)))) if wants[0].dtype.kind == "f" else 1.0
    decibels, size = _clarity(wants, gots, masks, floor, discrete)
    if decibels >= (min(needed_db, USABLE_DB) if discrete else needed_db):
        return decibels, None
    own_db = (
        math.inf if (dithered := dither()) is None else _clarity(wants, dithered[position], masks, 0.0, discrete)[0]
    )
    # Few elements say little, either way.
    if decibels >= own_db - _MARGIN_DB - 12 / math.sqrt(size):
        return decibels, None
    # Generated inputs may leave a sound model's output all but constant, so there its mean counts.
    proof_db = _clarity(wants, gots, masks, floor, discrete, centred=reference.sampled)[0]
    ruined = proof_db < RUINED_DB and (not discrete or size >= _FEW or (size > 2 and proof_db <= 0))
    return decibels, Loss(name_of(value), name, decibels, own_db, ruined, tensor)


def _uses(reference: Reference, cases: Cases, gots: list[Column], needed_db: float) -> Iterator[DecoderCheck]:
    """Each use on its own: among the many tokens of a prompt, a wrong step would be drowned."""
    dithered = functools.cache(reference.rounding_noise.dithered_session)

    def needed_for(name: str, position: int) -> float:
        if name not in tuple(Use):
            return needed_db
        wants, got = cases.wants[position][: cases.typical], gots[position][: cases.typical]
        return min(_BEYOND_DB, _judged(reference, position, wants, got, lambda: None, -math.inf)[0] - _MARGIN_DB)

    def check(name: str, steps: Sequence[Case], rows: Rows, run: Callable[[Session], Rows]) -> DecoderCheck:
        @functools.cache
        def dither() -> list[Column] | None:
            try:
                return _by_output(run(dithered()))
            except RunError:
                return None

        found = [DecoderCheck(name, name_of(reference.model.graph.outputs[0]), math.inf)]
        sides = zip(_by_output([step.outputs for step in steps]), _by_output(rows), strict=True)
        for at, (value, (wants, got)) in enumerate(zip(reference.model.graph.outputs, sides, strict=True)):
            if wants[0].dtype.kind not in "OU":
                judged = _judged(reference, at, wants, got, dither, needed_for(name, at))
                found.append(DecoderCheck(str(name), name_of(value), *judged))
        return min(found, key=_gravity)

    for name in dict.fromkeys(case.name for case in cases.all if case.name):
        places = [at for at, case in enumerate(cases.all) if case.name == name]
        steps, rows = [cases.all[at] for at in places], [[column[at] for column in gots] for at in places]
        yield check(name, steps, rows, functools.partial(_each, steps))
    for rollout in (each for each in cases.rollouts if each.use in cases.rolled_out):
        yield check(rollout.use, rollout.judged, cases.rolled_out[rollout.use], rollout.run)


def rollout_losses(
    reference: Reference, session: Session, gots: list[Column], needed_db: float, uses: Container[str]
) -> Iterator[Loss]:
    """The losses of a model in the rollouts of these uses. `gots` are its outputs on the typical cases."""
    cases = reference.cases
    for rollout in (each for each in cases.rollouts if each.use in uses):
        one = replace(cases, all=[case._replace(name="") for case in cases.all[: cases.typical]], rollouts=[rollout])
        yield from (check.loss for check in _uses(reference, one.rolled_out_by(session), gots, needed_db) if check.loss)


def _each(cases: Sequence[Case], session: Session) -> Rows:
    return [session(case.feed) for case in cases]


def _by_output(rows: Rows) -> list[Column]:
    return [list(map(np.asarray, column)) for column in zip(*rows, strict=True)]


def _gravity(check: DecoderCheck) -> tuple[bool, bool, float]:
    """The worst is the least."""
    return not (check.loss and check.loss.ruined), check.loss is None, check.sqnr_db


def _parts(reference: Reference, position: int) -> Iterator[tuple[Part, list[Array]]]:
    """The faintest first: if it is lost, so it is named."""
    parts, wants = reference.rounding_noise.parts, reference.cases.wants[position]
    labels = parts.labels.get(position, [])
    if labels and all(label.shape == want.shape for label, want in zip(labels, wants, strict=False)):
        found = [(part, [label == number for label in labels]) for number, part in enumerate(parts.by_label)]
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
    # The faint scores of a detector are nearly all under a step, and those errors would outweigh the few that matter.
    errors = np.where(errors <= floor * 1.01, 0.0, errors)
    if not errors.any() or not finite.size:
        return math.inf, size
    power = float(np.square(finite).mean())
    signal = power if size < _FEW or not centred else max(float(finite.var()), power / 100)
    noise = float(np.square(errors).mean())
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf, size


def describe_loss(loss: Loss) -> str:
    what = f"`{loss.part}`, a part of the output `{loss.output}`," if loss.part else f"the output `{loss.output}`"
    own = f", where the model's own rounding leaves {loss.own_db:.1f}" if loss.own_db < 100 else ""
    return f"{what} {'is noise: it ' * loss.ruined}keeps {loss.sqnr_db:.1f} dB around its mean{own}"


def describe_use(check: DecoderCheck) -> str:
    assert check.loss is not None
    return f"{USES[check.use]}, {describe_loss(check.loss)}"


def fail_by_loss(record: Verification, loss: Loss) -> None:
    record.fail(describe_loss(loss), Failure(FailureKind.NOISE, (loss.output, loss.tensor)))


def fail_by_use(record: Verification, check: DecoderCheck) -> None:
    kind = FailureKind.NOISE if check.use in tuple(Use) else FailureKind.WRONG
    record.fail(describe_use(check), Failure(kind, (check.output,)))


def findings_of(record: Verification, notes: Sequence[str] = (), help: str = "") -> Iterator[Finding]:
    """A finding for each output that has a loss, with `notes` and `help`."""
    known = dict.fromkeys(loss.output for loss in record.losses)
    for output in known:
        loss, *others = sorted((each for each in record.losses if each.output == output), key=lambda x: not x.ruined)
        severity: Severity = "error" if loss.ruined else "warning"
        more = [f"so do {', '.join(f'`{each.part or output}`' for each in others)}"] if others else []
        yield Finding("output-loss", severity, describe_loss(loss), loss.part or output, (*more, *notes), help)
    for check in record.decoding:
        if check.loss and (check.loss.ruined or check.output not in known):
            severity = "error" if check.loss.ruined else "warning"
            cover = "if scales were measured, give such inputs among the samples" if check.use in tuple(Use) else _COVER
            yield Finding("output-loss", severity, describe_use(check), check.output, help=help or cover)
