"""Help that names a flag which was given helps nobody. Say why the flag did not do it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from requant.graph.interface import fed_inputs
from requant.graph.nodes import static_shape
from requant.passes.job import Job
from requant.record import Finding
from requant.support.errors import InputError

_SPARED = "the rewrite cost too much accuracy, or its region fell back"
_NO_KERNEL = "a Q/DQ pair there would put nothing on a faster kernel"


def replace_spent_advice(job: Job) -> None:
    findings = job.editor.report.findings
    for position, finding in enumerate(findings):
        flags = re.findall(r"--allow [\w-]+|--samples|--scales", finding.help)
        if finding.help == "leave out `--exact`" and not job.editor.options.exact:
            findings[position] = replace(finding, notes=(*finding.notes, _SPARED), help="")
        elif flags and all(_was_given(job, flag) for flag in flags):
            note = f"`{flags[-1]}` did not change this: {_reason(job, finding, flags[-1])}"
            findings[position] = replace(finding, notes=(*finding.notes, note), help="")


@contextlib.contextmanager
def without_spent_remedies(job: Job) -> Iterator[None]:
    """The same for a writer's refusal."""
    try:
        yield
    except InputError as error:
        if "--input-shape" in error.remedy and all(static_shape(value) is not None for value in fed_inputs(job.model)):
            remedy = (
                "the inputs have fixed sizes, but this one depends on the data or on the runtime, as SAME padding may"
            )
        elif "--samples" in error.remedy and "--integer-io" in error.remedy and job.samples is not None:
            remedy = "the samples gave it no scale that the format takes; leave out `--integer-io`"
        else:
            raise
        raise InputError(error.message, remedy) from error


def _was_given(job: Job, flag: str) -> bool:
    options = job.editor.options
    given = {"--samples": job.samples is not None, "--scales": options.scales is not None}
    return given.get(flag, flag.removeprefix("--allow ") in options.allow)


def _reason(job: Job, finding: Finding, flag: str) -> str:
    named = {finding.node, *re.findall(r"`([^`]*)`", " ".join(finding.notes))}
    if any(name in job.editor.exact_only for name in named):
        return _SPARED
    if flag in ("--samples", "--allow calibrate"):
        return next((job.unmeasured[name] for name in sorted(named) if name in job.unmeasured), _NO_KERNEL)
    if flag == "--allow weights":
        return "its constant is not finite, or no scale of the target's type holds it"
    return f"no quantization parameters that {job.target.name} takes can stand in here"
