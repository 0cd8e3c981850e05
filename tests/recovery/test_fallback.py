"""The user gets a right model, whatever a pass or a runtime does."""

import numpy as np
import onnx
import pytest
from graphs import codes, feeds, floats, graph, grid, kernels, largest_error, ops, optimized

import requant
from requant.cli import main
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import nodes_of
from requant.passes.simplify import fold

pytestmark = pytest.mark.falls_back


def two_layers():
    text = """(float[1,8,6,6] x) => (float[1,8,6,6] y) { d = Pair(x, g)  w = Weight(k, h)  c = Conv(d, w, b)
        s = Add(c, shift)  e = Pair(s, g)  f = Conv(e, w, b)  y = Pair(f, g) }"""
    constants = {"k": codes(8, 8, 1, 1), "b": floats(8, spread=0.5), "shift": floats(8, 1, 1, seed=1)}
    return graph(text, g=grid(0.04, 128), h=grid(0.01, 0, np.int8), **constants)


@pytest.fixture
def faulty_folding(monkeypatch):
    set_bias = fold.set_bias
    monkeypatch.setattr(fold, "set_bias", lambda edit, layer, bias: set_bias(edit, layer, -bias))


@pytest.mark.parametrize("options", [{}, {"target": "generic"}, {"format": "integer"}], ids=str)
def test_only_the_wrong_region_falls_back(faulty_folding, options):
    result, report = optimized(model := two_layers(), **options)
    assert report.verification.passed and report.findings[0].code == "fell-back"
    assert {layer.node: layer.integer for layer in report.layers} == {"Conv_c": False, "Conv_f": True}
    assert kernels(result)["QLinearConv"] == 1 and largest_error(model, result, optimized=True) <= 0.041


def test_a_tflite_region_falls_back(faulty_folding):
    pytest.importorskip("ai_edge_litert")
    report = requant.optimize(two_layers(), format="tflite").report
    assert [layer.integer for layer in report.layers] == [False, True] and report.verification.outputs_db["y"] > 40


def test_a_fault_that_no_region_escapes_gives_the_model_as_it_came(monkeypatch):
    def spoil(job):
        for pair in nodes_of(job.model, PAIR):
            job.editor.respell().set_grid(pair, node_grid(pair).times(0.5))

    monkeypatch.setattr("requant.compilation.FIT", spoil)
    result, report = optimized(model := two_layers(), target="generic")
    assert "the whole model" in report.findings[0].message
    assert ops(result) == ops(model) and largest_error(model, result) == 0


def test_strict_refuses_a_fall_back(faulty_folding, tmp_path, capsys):
    onnx.save(two_layers(), path := tmp_path / "model.onnx")
    command = ["optimize", str(path), "-o", str(output := tmp_path / "out.onnx")]
    assert main([*command, "--strict"]) == 1 and not output.exists() and "conservative" in capsys.readouterr().err
    assert main(command) == 0 and output.exists()


def test_strict_refuses_nothing_else():
    assert requant.optimize(two_layers(), strict=True).report.verification.passed
    assert requant.optimize(two_layers(), strict=True, verify=False).report.verification.status == "skipped"


def test_float_arithmetic_that_the_runtime_reorders_in_the_input_too_is_a_finding():
    text = "(float[16,64] x) => (float[16,64] y) { t = Mul(x, rate)  p = MatMul(t, mix)  y = Sin(p) }"
    result, report = optimized(model := graph(text, rate=77777.7, mix=floats(64, 64)), exact=True)
    assert report.verification.passed and ops(result) == ops(model)
    assert [finding.severity for finding in report.findings if finding.code == "runtime-differs"] == ["warning"]


def test_a_model_that_crashes_openvino_comes_out_right():
    pytest.importorskip("openvino")
    text = """(float[n,3] x) => (float[n,6] y) { d = Pair(x, g)  c = Concat<axis = 1>(d, d)
        e = Pair(c, h)  y = Pair(e, g) }"""
    model = graph(text, g=grid(0.5, -20, np.int8), h=grid(0.75, -20, np.int8))
    result, report = optimized(model, target="openvino")
    assert report.verification.passed and largest_error(model, result, spread=20) == 0


def test_what_float16_is_too_coarse_for_stays_in_float32():
    model = graph(
        "(float[4,8] x) => (float[4,8] y, float[4,8] z) { a = Mul(x, big)  y = Sin(a)  z = Tanh(x) }", big=3000.0
    )
    result, report = optimized(model, format="float16", samples=feeds(model))
    assert report.findings[0].code == "fell-back" and report.verification.outputs_db["y"] > 100
    assert ops(result)["Cast"] == 2 and largest_error(model, result) < 2e-3  # around the Tanh
