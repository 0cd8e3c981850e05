import numpy as np
import onnx
import pytest
import ruined
from graphs import finding_codes, graph, grid, kernels, optimized, runs_on_integers
from ruined import noise

import requant
from requant.cli import main

CASES = {
    "attention": (ruined.attention, "masked", "float"),
    "outliers": (ruined.outliers, "stream", "run-time scales"),
    "detector": (ruined.detector, "joined", "float"),
    "convolutions": (ruined.convolutions, "c1", "uint8, scale"),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_grid_at_fault_is_changed(case):
    build, tensor, now = CASES[case]
    (model, floats, samples), unseen, last = build(), build(100)[2], slice(-3, None)
    result, report = optimized(model, samples=samples, repair=True, strict=True)
    (repair,) = report.repairs
    assert repair.tensor == tensor and now in repair.now and repair.alone_db < 6
    assert noise(result, floats, unseen, last) < 0.01 < 0.25 < noise(model, floats, unseen, last)
    assert [value.name for value in result.graph.output] == ["y"]
    assert case == "attention" or runs_on_integers(result)
    assert [score.model for score in report.scores] == ["unrounded model", "input", "result"]


def test_a_healthy_model_is_left_alone():
    model, _, samples = ruined.convolutions(shrink=1)
    result, report = optimized(model, samples=samples, repair=True)
    assert result == optimized(model, samples=samples)[0] and "not-repaired" in finding_codes(report)


def test_probabilities_on_eight_bits_are_healthy():
    text = "(float[1,500] x) => (float[1,500] y) { a = Pair(x, g)   p = Softmax(a)   y = Pair(p, share) }"
    model = graph(text, g=grid(0.06, 128), share=grid(1 / 256))
    samples = [np.random.default_rng(seed).normal(0, 2, (1, 500)) for seed in range(4)]
    assert "not-repaired" in finding_codes(optimized(model, samples=samples, repair=True)[1])


@pytest.mark.parametrize(("step", "zero", "top"), [(6 / 255, 0, 6), (2 / 255, 128, 1)])
def test_a_grid_that_serves_as_a_clip_is_no_clipped_range(step, zero, top):
    samples = [np.random.default_rng(seed).normal(0, 3 * top, (1, 500)) for seed in range(4)]
    for factor, repairs in ((1, 0), (0.8, 1)):
        model = graph(
            "(float[1,500] x) => (float[1,500] y) { a = Pair(x, g)   y = Neg(a) }", g=grid(step * factor, zero)
        )
        assert len(optimized(model, samples=samples, repair=True)[1].repairs) == repairs


def test_allow_all_does_not_repair_and_does_not_undo_a_repair():
    model, floats, samples = ruined.attention()
    assert noise(optimized(model, samples=samples, allow="all")[0], floats, samples) > 0.25
    result, _ = optimized(model, samples=samples, allow="all", repair=True, target="generic")
    assert noise(result, floats, samples) < 0.01


def test_a_kept_layer_gets_no_new_grid():
    model, floats, samples = ruined.outliers()
    result, report = optimized(model, samples=samples, repair=True, keep_float="down")
    assert report.repairs[0].now == "float" and kernels(result)["MatMul"] == 1
    assert noise(result, floats, samples) < 0.01


@pytest.mark.parametrize("case", ["convolutions", "detector"])
def test_a_repaired_model_goes_on_to_tflite(case):
    pytest.importorskip("ai_edge_litert")
    model, floats, samples = CASES[case][0]()
    result = requant.optimize(model, format="tflite", samples=samples, repair=True)

    def error(outputs, reference, *_):
        return np.square(outputs["y"] - reference["y"])[..., -3:].mean() / reference["y"][..., -3:].var()

    assert requant.evaluate([floats, result.model], samples, metrics=error).scores[1].value < 0.01


def test_the_command_lists_each_grid_and_writes_the_same_bytes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, _, samples = ruined.outliers()
    onnx.save(model, "model.onnx")
    np.save("samples.npy", [feed["x"] for feed in samples])
    for name in "ab":
        assert main(f"optimize model.onnx -o {name}.onnx --repair --samples samples.npy --report r.html".split()) == 0
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    for text in (capsys.readouterr().out, (tmp_path / "r.html").read_text()):
        assert "stream" in text and "run-time scales" in text and "model.onnx" in text


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "needs samples"), ({"samples": [[1.0]], "exact": True}, "--exact")]
)
def test_what_repair_cannot_go_with(options, cause):
    with pytest.raises(requant.InputError, match=cause):
        requant.optimize(ruined.outliers()[0], repair=True, **options)


def warnings(model, **options):
    return [each for each in requant.inspect(model, **options).findings if each.code == "ruinous-grid"]


def test_inspect_warns_by_the_scales_alone():
    (finding,) = warnings(ruined.attention()[0], profile=False)
    assert "--repair" in finding.help
    text = "(float[4] x, float[4] m) => (float[4] y) { a = Pair(x, fine)   [sum] s = Add(a, m)   y = Pair(s, g) }"
    for step, nodes in ((39.0, ["sum"]), (0.2, [])):
        assert [each.node for each in warnings(graph(text, fine=grid(0.03, 128), g=grid(step, 255)))] == nodes


def test_inspect_warns_of_what_only_samples_show():
    model, _, samples = ruined.convolutions()
    (finding,) = warnings(model, samples=samples)
    assert "are on `c1`" in finding.notes[1] and not warnings(model)
    assert not warnings(ruined.convolutions(shrink=1)[0], samples=samples)


def test_a_model_in_operator_form_is_repaired_like_its_twin():
    (twin, floats, samples), unseen = ruined.convolutions(), ruined.convolutions(100)[2]
    model = optimized(twin, format="integer")[0]
    result, report = optimized(model, samples=samples, repair=True, strict=True)
    assert len(report.repairs) == 1 and runs_on_integers(result)
    assert noise(result, floats, unseen) < 0.01 < 0.25 < noise(model, floats, unseen)
