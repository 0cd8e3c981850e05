"""`race`. Where a test needs an order of finishing, it scripts the times, and nothing here depends on a clock."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import codes, feeds, graph, grid, largest_error
from networks import network, scaled

import requant
from requant.backends import registry
from requant.cli import main
from requant.commands import contenders
from requant.commands import race as racing
from requant.execution.child import call
from requant.execution.watchdog import OutOfTime, time_limit
from requant.record import Verification
from requant.support.errors import RunError

ORT, *OTHERS = registry.racing_engines()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(dtype=np.int8), "model.onnx")
    monkeypatch.setattr(contenders, "time_once", lambda session, feeds: 1.0)


def enter(monkeypatch, *runtimes):
    monkeypatch.setattr(registry, "ENGINES", {each.name: each for each in runtimes})


def finish_in(monkeypatch, *seconds):
    """The times of the contenders that run, in the order in which they enter."""
    monkeypatch.setattr(racing, "time_interleaved", lambda sessions, *_: [[t] * 5 for t in seconds[: len(sessions)]])


def race(model="model.onnx", **options):
    return requant.race(model, seconds=0, **{"runtimes": "onnxruntime", **options})


def standings(report):
    return {(each.runtime, each.kind): each.status for each in report.race.contenders}


def test_the_fastest_right_file_wins_and_is_written(monkeypatch):
    finish_in(monkeypatch, 4.0, 1.0)
    report = race(output="out/fast")
    first, second = report.race.contenders
    assert report.race.winner is first and first.compiled and report.result == "model.onnxruntime.onnx"
    assert [(each.seconds, each.ratio, each.status) for each in (first, second)] == [
        (1, 0.25, "right"),
        (4, 1, "right"),
    ]
    assert list(Path("out/fast").iterdir()) == [Path(first.path)]
    assert requant.verify("model.onnx", first.path, runtime="onnxruntime")


def test_the_untouched_file_can_win(monkeypatch, capsys):
    finish_in(monkeypatch, 1.0, 2.0)
    assert main("race model.onnx --runtime onnxruntime".split()) == 0
    assert "Ship `model.onnx` as it is on onnxruntime." in capsys.readouterr().out


@pytest.mark.parametrize(("factor", "status"), [(2, "lossy"), (-4, "wrong")])
def test_a_file_that_its_runtime_misreads_does_not_win_however_fast(monkeypatch, factor, status):
    onnx.save(scaled(network(dtype=np.int8), "g_second_s", factor), "wrong.onnx")

    def misread(path, like, threads):
        return ORT.load(Path("wrong.onnx").absolute() if path.name == "model.onnx" else path, like, threads)

    enter(monkeypatch, replace(ORT, load=misread))
    finish_in(monkeypatch, 1.0, 2.0)
    fastest, winner = (report := race()).race.contenders
    assert (fastest.kind, fastest.status) == ("untouched", status) and "output `y`" in fastest.cause
    assert report.race.winner is winner


def test_a_result_that_is_not_verified_neither_wins_nor_is_written(monkeypatch):
    def unverified(*arguments, **options):
        result = requant.optimize(*arguments, **options)
        result.report.verification = Verification("skipped", notes=["it could not be checked"])
        return result

    monkeypatch.setattr(contenders, "optimize", unverified)
    finish_in(monkeypatch, 2.0, 1.0)
    fastest, winner = (report := race(output="out")).race.contenders
    assert (fastest.status, fastest.cause) == ("unverified", "it could not be checked")
    assert report.race.winner is winner and not winner.compiled and not any(Path("out").iterdir())


def refuse(path, like, threads):
    raise RunError("it has no such kernel")


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"package": "no_such_runtime"}, "missing", "`openvino` extra"),
        ({"load": refuse}, "failed", "it has no such kernel"),
        ({"load": lambda *_: call("the runtime", os.abort)}, "failed", "crashed: Abort"),
        ({"load": lambda *_: call("the runtime", time.sleep, 3600)}, "slow", "stopped after"),
    ],
    ids=["missing", "refuses", "crashes", "hangs"],
)
def test_a_runtime_that_does_not_run_is_a_row_with_its_cause(monkeypatch, change, status, cause):
    enter(monkeypatch, ORT, replace(ORT, name="other", extra="openvino", **change))
    if status == "slow":
        monkeypatch.setattr(racing, "_LEAST_PATIENCE", 0.5)
        monkeypatch.setattr(racing, "_PATIENCE", 0)
    report = race(runtimes=())
    others = [each for each in report.race.contenders if each.runtime == "other"]
    assert others and all(each.status == status and cause in each.cause and not each.seconds for each in others)
    assert report.race.winner.runtime == "onnxruntime" and report.race.winner.runs >= 5


def test_a_runtime_that_crashes_while_it_is_timed_is_withdrawn(monkeypatch):
    timing, untouched = racing.time_interleaved, []

    def remember(path, like, threads):
        loaded = ORT.load(path, like, threads)
        untouched.extend([loaded.session] * (path.name == "model.onnx"))
        return loaded

    def crash(sessions, *rest):
        return call("the runtime", os.abort) if untouched[0] in sessions else timing(sessions, *rest)

    enter(monkeypatch, replace(ORT, load=remember))
    monkeypatch.setattr(racing, "time_interleaved", crash)
    assert standings(race()) == {("onnxruntime", "compiled"): "right", ("onnxruntime", "untouched"): "failed"}


def test_with_no_right_contender_the_status_is_1_and_the_report_is_written(monkeypatch, capsys):
    enter(monkeypatch, replace(ORT, load=refuse))
    assert main("race model.onnx --report race.json".split()) == 1
    assert "no such kernel" in capsys.readouterr().out
    assert requant.load_report("race.json").race.winner is None


def open_ended():
    text = "(float[1,4,6,6] x) => (float[1,4,6,6] y) { a = Pair(x, g)\nw = Weight(k, g)\ny = Conv(a, w) }"
    return graph(text, g=grid(0.02, 0, np.int8), k=codes(4, 4, 1, 1))


def test_samples_and_allowances_reach_the_compiler():
    model = open_ended()
    report = race(model, samples=feeds(model, 16), allow=["calibrate"], threads=2, output="out")
    compiled = next(each for each in report.race.contenders if each.compiled)
    assert (compiled.status, compiled.lossy_rewrites, report.race.threads) == ("right", 1, 2)
    assert 0 < largest_error(model, onnx.load(compiled.path), feeds(model, 16)) < 0.1


def test_a_format_that_needs_a_lossy_rewrite_wins_only_if_that_is_allowed(monkeypatch):
    pytest.importorskip("ai_edge_litert")
    model = open_ended()
    finish_in(monkeypatch, 3.0, 2.0, 1.0)
    options = {"samples": feeds(model, 16), "runtimes": ["onnxruntime", "litert"]}
    refused = race(model, **options).race
    assert refused.contenders[0].status == "lossy" and "--allow calibrate" in refused.contenders[0].cause
    assert refused.winner.runtime == "onnxruntime"
    assert race(model, allow="calibrate", **options).race.winner.runtime == "litert"


@pytest.mark.parametrize("runtime", OTHERS, ids=lambda runtime: runtime.name)
def test_each_runtime_runs_its_own_file(runtime):
    if not runtime.installed:
        pytest.skip(f"needs the {runtime.extra} extra")
    compiled = next(each for each in race(runtimes=runtime.name, output="out").race.contenders if each.compiled)
    assert compiled.status == "right" and compiled.runs >= 5 and compiled.sqnr_db > 25
    assert (
        Path(compiled.path).name == f"model.{runtime.name}{runtime.format.suffixes[0]}" and Path(compiled.path).exists()
    )


def test_the_text_the_record_and_the_page_agree(capsys):
    assert main("race model.onnx --runtime onnxruntime --seconds 0 -o out --report race.json".split()) == 0
    out, record = capsys.readouterr().out, json.loads(Path("race.json").read_text())
    assert record["command"] == "race" and record["result"] in out.split("Ship")[1]
    assert max(map(len, out.splitlines())) <= 80
    assert main("show race.json --report race.html".split()) == 0 and capsys.readouterr().out == out
    assert f"{record['result']}</code>" in Path("race.html").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.onnx", "absent.onnx"),
        ("model.onnx --runtime openvimo", "unknown runtime"),
        ("model.onnx --runtime qnn", "emulated"),
        ("model.onnx --allow everything", "unknown `--allow` name"),
        ("model.onnx --threads 0", "--threads"),
        ("model.onnx --samples absent.npz", "absent.npz"),
        ("model.onnx -o model.onnx", "cannot make the folder"),
    ],
)
def test_bad_input_is_an_error_and_no_row(capsys, line, cause):
    assert main(["race", *line.split()]) == 2
    assert cause in capsys.readouterr().err


def test_after_a_time_limit_no_call_begins():
    with time_limit(0), pytest.raises(OutOfTime):
        call("the runtime", int)
    assert call("the runtime", int) == 0
