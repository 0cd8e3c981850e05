"""requant demo"""

from requant.cli.terminal import say, working
from requant.report.layout import table
from requant.report.text import summary
from requant.report.units import decibels, duration


def demo() -> None:
    """Optimize a small built-in network, and show it before and after."""
    with working():
        from requant.demo import run_demo

        report, before, after = run_demo()
    rows = [["in ONNX Runtime", "integer kernels", "fidelity", "latency"]]
    for label, side in (("before", before), ("after", after)):
        kernels = f"{side.integer_kernels} of {side.integer_kernels + side.float_kernels}"
        rows.append([label, kernels, decibels(side.decibels), duration(side.seconds)])
    say(["A residual network in GPU-style QDQ: symmetric int8, pairs on inputs only.", "", *summary(report), ""])
    say([*table(rows, indent=""), "", f"{before.seconds / after.seconds:.1f} times as fast, on one thread."])
