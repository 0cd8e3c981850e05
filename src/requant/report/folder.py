"""The table of a folder's models, for the terminal and for the page."""

from requant.record import Report
from requant.report.speed import in_short, speedup
from requant.report.units import decibels, figure, size

PART_COLUMNS = ("model", "verdict", "SQNR", "integer layers", "speed", "size")


def part_cells(part: Report) -> list[str]:
    after, record, change = part.after, part.verification, speedup(part)
    return [
        part.model,
        record.status,
        decibels(min(record.outputs_db.values())) if record.outputs_db else "-",
        f"{sum(layer.integer for layer in part.layers)} of {len(part.layers)}",
        in_short(change) if change else "-",
        size(after.file_bytes) if after and after.file_bytes else "-",
    ]


def part_remarks(part: Report) -> list[str]:
    """What a table has no room for."""
    warnings = dict.fromkeys(finding.code for finding in part.findings if finding.severity != "note")
    scores = [f"{score.metric} {figure(score.value, score.unit)}" for score in part.scores[-1:]]
    listed = [f"findings: {', '.join(warnings)}"] * bool(warnings)
    return [text for text in (part.verification.failure, *scores, *listed, *part.notes) if text]
