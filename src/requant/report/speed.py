"""The change in speed in words, the same in the terminal and on the page."""

from requant.record import Report, Speedup


def speedup(report: Report) -> Speedup | None:
    """Reports of earlier releases hold only the two times."""
    before, after = report.before, report.after
    if report.speedup or not (before and after and before.seconds and after.seconds):
        return report.speedup
    return Speedup(*[before.seconds / after.seconds] * 3)


def in_words(change: Speedup) -> str:
    if change.within_noise:
        return "no change beyond the noise"
    return f"{change.ratio:.2f} times as fast" if change.ratio > 1 else f"slower, {1 / change.ratio:.2f} times as long"


def in_short(change: Speedup) -> str:
    return "within noise" if change.within_noise else f"{change.ratio:.2f}x"
