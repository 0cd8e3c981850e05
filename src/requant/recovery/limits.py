"""A result must load in its consumer. Where a limit of the target stands in the way, the target needs a rewrite."""

from dataclasses import replace

from requant.backends.backend import Backend
from requant.compilation import Attempt, Compilation, Exclusions
from requant.record import Finding, Report

_LIMIT_CODES = ("target-limit", "unsupported-op")
_MEETS_LIMITS = frozenset({"regrid", "merge-grids"})


def within_limits(compilation: Compilation, exclusions: Exclusions) -> Attempt:
    """An attempt, made with the lossy rewrites that its consumer cannot do without. Later attempts have them too."""
    attempt, options = compilation.attempt(exclusions), compilation.options
    breaks_limit = any(each.code == "target-limit" for each in refusals(attempt.report, compilation.backend))
    needed = _MEETS_LIMITS.intersection(rewrite.allow for rewrite in attempt.report.withheld)
    # With no reference, the attempt has rewritten the input model in place, and there can be no other.
    if options.exact or compilation.reference is None or not (breaks_limit and needed):
        return attempt
    compilation.options = replace(options, allow=options.allow | needed)
    return within_limits(compilation, exclusions)


def refusals(report: Report, backend: Backend) -> list[Finding]:
    """The error findings that forbid writing a result."""
    return [each for each in report.findings if each.severity == "error" and not only_costs_speed(each, backend)]


def only_costs_speed(finding: Finding, backend: Backend) -> bool:
    """True for a broken limit if the consumer runs such nodes on the CPU. Verification shows whether it does."""
    return finding.code in _LIMIT_CODES and backend.runtime.has_cpu_fallback
