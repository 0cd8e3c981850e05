"""requant show"""

from pathlib import Path

from requant.cli.arguments import Flag, check_report_path, present
from requant.report.files import load_report


def show(record: Path, /, *, report: Path | None = None, rewrites: Flag = False) -> None:
    """Print a stored JSON report, or make a page of it.

    Args:
        record: What `--report FILE.json` or `--json` wrote, in this or any earlier release.
        report: Also write the report, to a .json or .html file.
        rewrites: List the rewrites that were made.
    """
    check_report_path(report, others=[record])
    present(load_report(record), report, rewrites=rewrites)
