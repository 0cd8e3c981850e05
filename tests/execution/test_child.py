import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
from graphs import graph

from requant.execution.child import _Keeper, call
from requant.execution.ort import load_reference
from requant.execution.watchdog import Hang, OutOfTime, bytes_in, time_limit
from requant.support.errors import RunError
from requant.verification.variations import Variations


def negation():
    return load_reference(ir.from_proto(graph("(float[2] x) => (float[2] y) { y = Neg(x) }")))


def test_a_crash_is_an_error_and_sessions_outlive_it():
    session = negation()
    with pytest.raises(RunError, match="the runtime crashed: Abort"):
        call("the runtime", os.abort)
    assert session({"x": np.float32([1, 2])})[0].tolist() == [-1, -2]


def test_a_hang_is_stopped_and_sessions_outlive_it(monkeypatch):
    session = negation()
    with monkeypatch.context() as patch, pytest.raises(Hang, match="the runtime gave no answer"):
        patch.setattr("requant.execution.watchdog._LEAST_SECONDS", 0.1)
        call("the runtime", time.sleep, 3600)
    assert session({"x": np.float32([1, 2])})[0].tolist() == [-1, -2]


def test_a_call_that_is_meant_to_last_is_no_hang(monkeypatch):
    negation()
    monkeypatch.setattr("requant.execution.watchdog._LEAST_SECONDS", 0.01)
    assert call("the runtime", time.sleep, 0.1, lasting=3600) is None


def test_patience_grows_with_the_model_its_data_and_its_inputs(tmp_path):
    (tmp_path / "model.onnx").write_bytes(bytes(10))
    (tmp_path / "weights").write_bytes(bytes(200))
    assert bytes_in((tmp_path / "model.onnx", [{"x": np.zeros(1000, np.float32)}])) == 4210
    assert bytes_in([negation()]) > 0


def test_an_inner_time_limit_does_not_extend_the_outer():
    with time_limit(0), time_limit(3600), pytest.raises(OutOfTime):
        call("the runtime", int)


def test_threads_get_their_own_answers():
    session = negation()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda n: session({"x": np.float32([n, 0])})[0][0], range(64)))
    assert answers == [-n for n in range(64)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_gets_a_child_of_its_own():
    ours, context = call("", os.getpid), multiprocessing.get_context("fork")
    theirs = context.SimpleQueue()
    process = context.Process(target=lambda: theirs.put(call("", os.getpid)))
    process.start()
    process.join()
    assert theirs.get() != ours == call("", os.getpid)


def test_where_no_interpreter_can_be_started_runtimes_run_in_this_process(monkeypatch):
    monkeypatch.setattr("requant.execution.child._keeper", _Keeper())
    monkeypatch.setattr("sys.executable", "/no/such/python")
    assert call("", os.getpid) == os.getpid()
    assert negation()({"x": np.float32([1, 2])})[0].tolist() == [-1, -2]
    with pytest.raises(RunError, match="cannot run"):
        negation()({"x": np.float32([1, 2, 3])})


@pytest.mark.skipif(os.name == "nt", reason="needs a shell")
@pytest.mark.parametrize(
    ("name", "frozen", "started", "in_process"),
    [("python", False, True, True), ("python", True, False, True), ("editor", False, False, False)],
    ids=["broken", "frozen", "embedded"],
)
def test_an_executable_that_is_no_interpreter(tmp_path, monkeypatch, name, frozen, started, in_process):
    negation()  # so that the janitor is started with the real one
    (program := tmp_path / name).write_text(f"#!/bin/sh\ntouch '{tmp_path}/started'\nexit 2\n")
    program.chmod(0o755)
    monkeypatch.setattr("requant.execution.child._keeper", keeper := _Keeper())
    monkeypatch.setattr("sys.executable", str(program))
    monkeypatch.setattr("sys.frozen", frozen, raising=False)
    assert negation()({"x": np.float32([1, 2])})[0].tolist() == [-1, -2]
    assert (call("", os.getpid) == os.getpid()) == in_process
    assert (tmp_path / "started").exists() == started
    keeper.stop()


@pytest.mark.parametrize(
    ("executable", "tried"), [(sys.executable, True), ("/no/such/python", False)], ids=["child", "none"]
)
def test_empty_inputs_are_tried_only_where_a_crash_is_survived(monkeypatch, executable, tried):
    monkeypatch.setattr("sys.executable", executable)
    if not tried:
        monkeypatch.setattr("requant.execution.child._keeper", _Keeper())
    model = ir.from_onnx_text('<ir_version: 10, opset_import: ["": 21]> g (float[n,m] x) => (y) { y = Neg(x) }')
    variations = Variations(lambda feed: [feed["x"]], model)
    variations.usual()
    sizes = {case.feed["x"].size for case in variations.edges()}
    assert 1 in sizes and (0 in sizes) == tried
