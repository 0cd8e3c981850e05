"""requant demo"""

import statistics

from requant.cli.terminal import say, working
from requant.report.layout import table
from requant.report.speed import in_words
from requant.report.text import summary
from requant.report.units import decibels, duration


def demo() -> None:
    """Optimize a small built-in network, and show it before and after."""
    with working():
        from requant.commands.speedup import speedup_of
        from requant.demo import run_demo

        report, measurements = run_demo()
    rows, (before, *_, after) = [["", "integer layers", "SQNR", "latency"]], measurements.values()
    for label, side in measurements.items():
        latency = duration(statistics.median(side.times))
        rows.append([label, f"{side.integer_layers} of {side.layers}", decibels(side.decibels), latency])
    say(
        [
            "A small residual network, quantized to int8 as it would be for a GPU.",
            "",
            *summary(report, next_steps=False),
            "",
        ]
    )
    say([*table(rows, indent=""), "", f"On one thread: {in_words(speedup_of(before.times, after.times))}."])
