"""requant demo"""

from requant.cli.terminal import say, working
from requant.report.layout import table
from requant.report.text import summary
from requant.report.units import decibels, duration


def demo() -> None:
    """Optimize a small built-in network, and show it before and after."""
    with working():
        from requant.demo import run_demo

        report, measurements = run_demo()
    rows, (before, *_, after) = [["", "integer kernels", "fidelity", "latency"]], measurements.values()
    for label, side in measurements.items():
        rows.append([label, f"{side.integer_layers} of {side.layers}", decibels(side.decibels), duration(side.seconds)])
    say(["A residual network in GPU-style QDQ: symmetric int8, pairs on inputs only.", "", *summary(report), ""])
    say([*table(rows, indent=""), "", f"{before.seconds / after.seconds:.1f} times as fast, on one thread."])
