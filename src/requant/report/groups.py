"""Findings of one kind, taken together."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from requant.record import Finding

_SEVERITIES = ("error", "warning", "note")
_MOST_REMEDIES = 3


@dataclass(frozen=True)
class Group:
    first: Finding
    """The one that takes most time."""
    others: list[Finding]
    share: float


def grouped(findings: Iterable[Finding]) -> list[Group]:
    """Errors first, and within a severity the most costly first. A few different remedies stay apart."""
    kinds: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    remedies: dict[str, list[str]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: -(finding.share or 0)):
        known = remedies[finding.code]
        if finding.help not in known and len(known) < _MOST_REMEDIES:
            known.append(finding.help)
        kinds[finding.code, finding.severity, finding.help if finding.help in known else known[-1]].append(finding)
    groups = [Group(kind[0], kind[1:], sum(finding.share or 0 for finding in kind)) for kind in kinds.values()]
    return sorted(groups, key=lambda group: (_SEVERITIES.index(group.first.severity), -group.share))
