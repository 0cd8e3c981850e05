"""The verdict. A result is given only if it is verified, loads in its consumer, and has no loss but an accepted one."""

from dataclasses import replace

from requant.backends.backend import Backend
from requant.options import Options
from requant.record import Finding, Report
from requant.recovery.limits import only_costs_speed, refusals
from requant.report.units import drop
from requant.support.errors import VerificationError

_ANYWAY = "`--no-verify` writes the result anyway"
_WIDEN = "give a wider `--max-drop`, or a target with more bits or a float unit"
_ACCEPT = "`--allow loss` accepts the loss, and `--max-drop` with `--metric` and `--samples` bounds it"


def give_verdict(
    report: Report, backend: Backend, options: Options, *, verify: bool, budgeted: bool, strict: bool
) -> None:
    """Raise a `VerificationError` that names the cause and the flag that accepts it, unless the result may be given."""
    if verify:
        _require_right(report, backend)
    if budgeted and not (report.budget and report.budget.met):
        raise VerificationError(f"the budget cannot be met: {_overrun(report)}", _WIDEN, report)
    if report.verification.has_loss and not (budgeted or options.accepts_loss):
        report.findings = [replace(x, severity="error") if x.code == "output-loss" else x for x in report.findings]
        cause = next(each.message for each in report.findings if each.code == "output-loss")
        raise VerificationError(f"the result loses accuracy, and requant cannot prevent that: {cause}", _ACCEPT, report)
    if strict and (fallen := next((each for each in report.findings if each.code == "fell-back"), None)):
        remedy = "leave out `--strict` to write the result"
        raise VerificationError(f"`--strict` refuses the result: {fallen.message}", remedy, report)


def _require_right(report: Report, backend: Backend) -> None:
    record = report.verification
    if record.status == "failed":
        raise VerificationError(f"verification failed: {record.failure}", _ANYWAY, report)
    if errors := refusals(report, backend):
        raise VerificationError(_described(errors[0]), "; ".join(filter(None, [errors[0].help, _ANYWAY])), report)
    if record.status == "skipped":
        cause, *remedies = record.notes or ["not verified"]
        raise VerificationError(f"the result is {cause}", "; ".join([*remedies, _ANYWAY]), report)
    if backend.runs_what_it_loads and backend.runtime.has_cpu_fallback:
        report.findings = [each for each in report.findings if each.code != "unsupported-op"]
    report.findings = [replace(x, severity="warning") if only_costs_speed(x, backend) else x for x in report.findings]


def _described(finding: Finding) -> str:
    return f"{finding.message} ({finding.notes[0]})" if finding.notes else finding.message


def _overrun(report: Report) -> str:
    assert report.budget is not None
    last = report.scores[-1]
    worse = drop(report.budget.drop, last.unit)
    return f"with every step back that the target permits, {last.metric} is worse by {worse}"
