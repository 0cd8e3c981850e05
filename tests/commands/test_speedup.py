"""The speed line: what is timed, and what is claimed. Clocks are faked, so nothing depends on this machine's load."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from graphs import graph

from requant.cli import main
from requant.commands import before_after
from requant.commands.speedup import speedup_of
from requant.execution import stopwatch
from requant.record import Report, Speedup, Survey
from requant.report.folder import part_cells
from requant.report.html import to_html
from requant.report.text import summary


@pytest.mark.parametrize(
    ("waits", "fine", "seconds"),
    [((7, 7), True, 1), ((7, 8), True, 3), ((None, None), True, 3), ((7, 7), False, 3)],
    ids=["preempted", "waits for a worker", "windows", "coarse clock"],
)
def test_only_time_lost_to_other_programs_is_left_out(monkeypatch, waits, fine, seconds):
    clocks = SimpleNamespace(thread_time=iter([10, 11]).__next__, perf_counter=iter([20, 23]).__next__)
    monkeypatch.setattr(stopwatch, "time", clocks)
    monkeypatch.setattr(stopwatch, "_waits", iter(waits).__next__)
    monkeypatch.setattr(stopwatch, "_cpu_clock_is_fine", lambda: fine)
    assert stopwatch.seconds_of(lambda: None) == seconds


def noisy(rng, seconds, runs):
    """Most runs are a little late, and one in five is interrupted."""
    return list(seconds * rng.lognormal(0, 0.1, runs) * np.where(rng.random(runs) < 0.2, 3, 1))


@pytest.mark.parametrize("runs", [5, 20, 200])
def test_noise_is_no_gain_and_a_real_gain_is_found(runs):
    rng = np.random.default_rng(runs)
    same = [speedup_of(noisy(rng, 1, runs), noisy(rng, 1, runs)) for _ in range(200)]
    assert sum(not each.within_noise for each in same) <= 2  # the interval is one of 99%
    faster = [speedup_of(noisy(rng, 5, runs), noisy(rng, 1, runs)) for _ in range(200)]
    assert not any(each.within_noise for each in faster)
    assert np.median([each.ratio for each in faster]) == pytest.approx(5, rel=0.03)


def test_neither_drift_nor_a_small_steady_difference_is_a_gain():
    warming = 0.9 ** np.arange(40)
    assert speedup_of(warming[::2], warming[1::2]).within_noise
    assert speedup_of([1.03] * 50, [1.0] * 50).within_noise


@pytest.mark.parametrize(
    ("change", "words", "cell"),
    [
        (Speedup(2, 1.8, 2.2), "2.00 times as fast", "2.00x"),
        (Speedup(2, 0.9, 3), "no change beyond the noise", "within noise"),
        (Speedup(0.8, 0.7, 0.9), "slower, 1.25 times as long", "0.80x"),
        (None, "2.00 times as fast", "2.00x"),
    ],
    ids=["faster", "noise", "slower", "older report"],
)
def test_the_summary_the_page_and_a_folder_say_the_same(change, words, cell):
    report = Report(before=Survey("a", seconds=0.002), after=Survey("b", seconds=0.001), speedup=change)
    for text in ("\n".join(summary(report)), to_html(report)):
        assert words in text and text.count("times as") == ("times as" in words)
    assert cell in part_cells(report)


def test_a_cut_model_is_timed_against_the_same_cut(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graph("(float[1,4] x) => (float[1,4] y) { middle = Sin(x)   y = Exp(middle) }"), "model.onnx")
    outputs = []

    def run_each(sessions, feeds, seconds):
        outputs.extend(session(feed) for session, feed in zip(sessions, feeds, strict=True))
        return [[1.0] * 5] * 2

    monkeypatch.setattr(before_after, "time_interleaved", run_each)
    assert main(["optimize", "model.onnx", "-o", "cut.onnx", "--outputs", "middle"]) == 0
    before, after = outputs
    np.testing.assert_array_equal(before, after)
