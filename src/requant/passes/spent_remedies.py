"""Advice to give a flag is useless if the flag was given, or if `--exact` refuses it. Say so instead."""

from dataclasses import replace

from requant.passes.job import Job
from requant.record import Finding
from requant.remedy import Flag

EXCLUDED = "the rewrite cost too much accuracy, or its region fell back"
_NO_KERNEL = "a Q/DQ pair there would put nothing on a faster kernel"
_ALLOWANCES = {
    Flag.CALIBRATE: "calibrate",
    Flag.WEIGHTS: "weights",
    Flag.REGRID: "regrid",
    Flag.MERGE_GRIDS: "merge-grids",
}


def explain_spent_remedies(job: Job) -> None:
    findings, job.editor.report.exact = job.editor.report.findings, job.editor.options.exact
    for position, finding in enumerate(findings):
        flags = finding.remedy.flags if finding.remedy else ()
        if flags and all(_was_given(job, flag) for flag in flags):
            note = f"`{flags[-1]}` did not change this: {_reason(job, finding, flags[-1])}"
            findings[position] = replace(finding, notes=(*finding.notes, note), help="", remedy=None)
        elif job.editor.options.exact and finding.remedy and not _ALLOWANCES.keys().isdisjoint(flags):
            findings[position] = replace(finding, help=f"without `--exact`, {finding.remedy.text()}")


def _was_given(job: Job, flag: Flag) -> bool:
    return job.samples is not None if flag == Flag.SAMPLES else _ALLOWANCES[flag] in job.editor.options.allow


def _reason(job: Job, finding: Finding, flag: Flag) -> str:
    names = (finding.node, *finding.related)
    if any(name in job.editor.exact_only for name in names):
        return EXCLUDED
    if flag in (Flag.SAMPLES, Flag.CALIBRATE):
        return next((job.unmeasured[name] for name in names if name in job.unmeasured), _NO_KERNEL)
    if flag == Flag.WEIGHTS:
        return "its constant is not finite, or no scale of the target's type holds it"
    return f"no quantization parameters that {job.target.name} takes can stand in here"
