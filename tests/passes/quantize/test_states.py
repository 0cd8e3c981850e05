"""A streaming model is calibrated, verified and scored over a stream, and its state's bytes can be copied back."""

import numpy as np
import onnx
import pytest
from graphs import finding_codes, graph, grid, optimized
from streams import as_firmware, cell, frames, shift_register, streamed

import requant
from requant.cli import main
from requant.execution.metrics import sqnr_db
from requant.samples import extremes

XS, LATER = frames(64), frames(64, seed=1)


@pytest.fixture(autouse=True)
def short_streams(monkeypatch):
    monkeypatch.setattr(extremes, "_MOST_FRAMES", 64)


def state_ports(report):
    ports = {port.name: (port.dtype, port.scale, port.zero_point) for port in report.footprint.ports}
    return ports["s"], ports["t"]


def test_first_states_of_zeros_do_not_set_the_scales():
    model = cell("plain")
    result, report = optimized(model, samples={"x": XS, "s": np.zeros_like(XS)}, allow=["calibrate"])
    assert sqnr_db(*([streamed(each, LATER)[0]] for each in (model, result))) > 30
    assert [check.use for check in report.verification.decoding] == ["stream"]


@pytest.mark.parametrize(("kind", "dtype"), [("plain", "int8"), ("stated", "int8"), ("leaky", "int16")])
def test_a_states_bytes_are_copied_back_and_have_16_bits_only_where_8_would_drift(kind, dtype):
    pytest.importorskip("ai_edge_litert")
    result = requant.optimize(model := cell(kind), format="tflite", integer_io=True, samples={"x": XS})
    got, port = as_firmware(result.model, LATER)
    assert port.dtype == dtype and sqnr_db([streamed(model, LATER)[0]], [got]) > 28


def test_c_has_one_scale_for_the_state():
    report = requant.optimize(cell("stated"), format="c", integer_io=True, samples={"x": XS}, verify=False).report
    taken, given = state_ports(report)
    assert taken == given and taken[1] == pytest.approx(0.008)


def test_a_state_keeps_one_layout():
    options = {"integer_io": True, "channels_last_io": True, "verify": False}
    report = requant.optimize(shift_register(), format="c", samples={"x": frames(8, 1, 4, 3)}, **options).report
    assert len({port.shape for port in report.footprint.ports if port.name in "st"}) == 1


def test_a_first_state_beyond_all_that_the_model_writes_is_held():
    samples = {"x": XS, "s": np.full((1, 16), 1.5)}
    report = requant.optimize(cell("stated"), format="c", integer_io=True, samples=samples, verify=False).report
    taken, given = state_ports(report)
    assert taken == given and (255 - taken[2]) * taken[1] >= 1.499


def test_exact_keeps_both_scales_and_says_so():
    text = """(float[1,16] x, float[1,16] s) => (float[1,16] y, float[1,16] t) {
        a = Pair(x, g) b = Pair(s, g) c = Add(a, b) t = Pair(c, h) d = Add(t, a) y = Pair(d, h) }"""
    model, options = graph(text, g=grid(0.03, 128), h=grid(0.05, 128)), {"format": "c", "integer_io": True}
    exact, usual = (requant.optimize(model, exact=each, verify=False, **options).report for each in (True, False))
    assert "state-scales-differ" in finding_codes(exact) - finding_codes(usual)
    assert len(set(state_ports(exact))) == 2 and len(set(state_ports(usual))) == 1


def drifting():
    """One step of it is within a code of the leaky cell, but its state hardly moves."""
    model = cell("leaky")
    next(node for node in model.graph.node if node.input[0] == "s").input[0] = "coarse"
    rounding = graph("(float[1,16] s) => (float[1,16] coarse) { coarse = Pair(s, step) }", step=grid(0.02, 128))
    model.graph.initializer.extend(rounding.graph.initializer)
    for node in reversed(rounding.graph.node):
        model.graph.node.insert(0, node)
    return model


def test_verify_finds_what_only_a_stream_shows():
    record = requant.verify(cell("leaky"), drifting(), {"x": XS})
    assert [check.use for check in record.decoding if check.loss] == ["stream"]


def test_eval_runs_each_model_on_its_own_state():
    def error(outputs, reference, inputs, labels):
        return float(np.abs(outputs["y"] - reference["y"]).mean())

    models = [cell("leaky"), drifting()]
    want = np.abs(np.subtract(*(streamed(model, XS)[0] for model in models))).mean()
    assert requant.evaluate(models, {"x": XS}, metrics=error).scores[-1].value == pytest.approx(want, rel=1e-4)


def test_repair_mends_a_scale_that_ruins_only_the_stream():
    result, report = optimized(drifting(), samples={"x": XS}, repair=True)
    assert [each.tensor for each in report.repairs] == ["s"]
    assert sqnr_db(*([streamed(each, LATER)[0]] for each in (cell("leaky"), result))) > 20


def test_every_command_that_reads_samples_takes_the_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "(float[1,16] x, float[1,16] s) => (float[1,16] t) { a = Pair(x, g) b = Add(a, s) t = Tanh(b) }"
    onnx.save(graph(text, g=grid(0.03, 128)), "cell.onnx")
    np.savez("frames.npz", x=XS[:4])
    commands = ["optimize cell.onnx -o out.onnx", "verify cell.onnx out.onnx", "eval cell.onnx out.onnx"]
    for command in [*commands, "inspect cell.onnx --no-profile", "bench cell.onnx out.onnx --seconds 0"]:
        words = [*command.split(), "--samples", "frames.npz"]
        assert main([*words, "--state", "s=t"]) == 0
        assert main(words) == main([*words, "--state", "s"]) == 2
