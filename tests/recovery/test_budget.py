import numpy as np
import onnx
import pytest
import ruined
from graphs import codes, finding_codes, floats, graph, grid, kernels, optimized, rewrites, run, runs_on_integers
from networks import network

import requant
from requant.cli import main

ROOMY = {"allow": "all", "metric": "cosine"}


def delicate(loud_axis, loudness=300):
    """Three float layers. What the second reads has one loud token, or one loud channel that it ignores."""
    shape = {"token": (1, 12, 1), "channel": (1, 1, 32)}[loud_axis]
    loud = np.where(np.arange(np.prod(shape)) == 0, loudness, 1).reshape(shape).astype(np.float32)
    weights = {f"w{n}": floats(32, 32, spread=0.2, seed=n) for n in range(3)}
    weights["w1"][0] *= loud_axis == "token"
    text = """(float[1,12,32] x) => (float[1,12,32] y) {
        [first] a = MatMul(x, w0)   t = Tanh(a)   b = Mul(t, loud)   [second] c = MatMul(b, w1)
        n = LayerNormalization(c, gain)   [third] y = MatMul(n, w2) }"""
    return graph(text, loud=loud, gain=np.ones(32), **weights)


def samples(count=16, seed=0):
    return [{"x": floats(1, 12, 32, seed=seed + number)} for number in range(count)]


def cosine_drop(model, result, feeds):
    a, b = (np.array(run(each, feeds)).reshape(len(feeds), -1) for each in (model, result))
    return 1 - np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    ("loud", "budget", "ways", "integer"),
    [
        ("token", 0.002, {"run-time scales": 1}, 3),
        ("channel", 0.002, {"16 bits": 1}, 3),
        ("channel", 0.0, None, 0),
    ],
)
def test_the_cheapest_way_that_keeps_the_budget_is_taken(loud, budget, ways, integer):
    result, report = optimized(model := delicate(loud), samples=samples(), max_drop=budget, **ROOMY)
    assert report.budget.met and (ways is None or report.budget.ways == ways)
    assert sum(layer.integer for layer in report.layers) == integer and runs_on_integers(result) == bool(integer)
    assert cosine_drop(model, result, samples(seed=100)) <= budget + 1e-6
    assert [each.drop for each in report.budget.tried if each.chosen] == [report.budget.drop]


def test_a_budget_that_the_fastest_plan_keeps_takes_nothing_back():
    result, report = optimized(model := delicate("token", 1), samples=samples(), max_drop=0.002, **ROOMY)
    assert report.budget.ways == {} and len(report.budget.tried) == 1 and runs_on_integers(result)
    assert cosine_drop(model, result, samples(seed=100)) < 0.002


def test_without_sixteen_bits_the_one_layer_stays_in_float():
    options = ROOMY | {"target": "ort-x86"}
    result, report = optimized(model := delicate("channel"), samples=samples(), max_drop=0.002, **options)
    assert [layer.node for layer in report.layers if not layer.integer] == ["second"]
    assert kernels(result)["MatMulNBits"] == 0 and cosine_drop(model, result, samples(seed=100)) < 0.002


def test_it_is_judged_on_samples_that_it_did_not_calibrate_on():
    seen, feeds = set(), samples(8)

    def metric(outputs, reference, inputs, labels):
        seen.add(float(inputs["x"].sum()))
        return 0

    for feed in feeds[1::2]:
        feed["x"][0, 0, 0] = 20
    _, report = optimized(delicate("token", 1), samples=feeds, max_drop=0.1, **ROOMY | {"metric": metric})
    assert seen == {float(feed["x"].sum()) for feed in feeds[1::2]}
    (detail,) = [each.detail for each in report.rewrites if each.name == "calibrate" and each.node == "x"]
    assert float(detail.split("scale ")[1].split(",")[0]) < 0.05


@pytest.mark.parametrize(("count", "budget", "warns"), [(1, 0.1, True), (4, 0.01, True), (40, 0.5, False)])
def test_it_says_when_the_samples_are_too_few(count, budget, warns):
    options = ROOMY | {"metric": "agreement"}
    _, report = optimized(delicate("token"), samples=samples(count), max_drop=budget, **options)
    assert ("too-few-samples" in finding_codes(report)) == warns


def test_sixteen_bits_are_narrowed_only_where_the_budget_allows():
    text = """(float[1,12,32] x) => (float[1,12,32] y) {
        w0 = Weight(k0, s)   w1 = Weight(k1, s)
        a = Pair(x, snug)   h = MatMul(a, w0)   t = Tanh(h)   b = Pair(t, loose)   y = MatMul(b, w1) }"""
    grids = {
        "snug": grid(1.3e-4, 32768, np.uint16),
        "loose": grid(4e-3, 32768, np.uint16),
        "s": grid(0.005, 0, np.int8),
    }
    model = graph(text, k0=codes(32, 32), k1=codes(32, 32, seed=1), **grids)
    result, report = optimized(model, samples=samples(), max_drop=0.002, **ROOMY)
    assert [each.node for each in report.rewrites if each.name == "narrow-grid"] == ["a"]
    assert kernels(result)["MatMulIntegerToFloat"] == 3 and 0 < cosine_drop(model, result, samples(seed=100)) < 0.002
    for options in ({"allow": "all"}, ROOMY | {"allow": "calibrate", "max_drop": 0.5}):
        assert not rewrites(optimized(model, samples=samples(), **options)[1])["narrow-grid"]


def test_a_repair_goes_on_until_the_budget_is_kept():
    model, original, feeds = ruined.outliers()
    result, report = optimized(model, samples=feeds * 2, repair=True, metric="cosine", max_drop=2e-5)
    assert len(report.repairs) > 1 and cosine_drop(original, result, feeds) < 2e-5


def test_a_budget_that_cannot_be_met_exits_1_and_writes_only_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    np.save("samples.npy", floats(8, 8, 12, 12))
    line = "optimize model.onnx -o out.onnx --format float16 --samples samples.npy --metric cosine --report r.html"
    assert main([*line.split(), "--max-drop", "0"]) == 1 and "budget cannot be met" in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists() and "Not met" in (tmp_path / "r.html").read_text()
    assert main([*line.split(), "--max-drop", "0.01"]) == 0 and "budget    met" in capsys.readouterr().out


def test_a_budget_holds_in_tflite():
    pytest.importorskip("ai_edge_litert")
    model = delicate("channel")
    result = requant.optimize(model, format="tflite", samples=samples(), metric="cosine", max_drop=0.005)
    assert result.report.scores[-1].runtime == "litert"
    assert requant.evaluate([model, result.model], samples(seed=100), metrics="cosine").scores[1].value > 0.995


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_drop": 0.1}, "needs a metric"),
        ({"max_drop": 1, "metric": "agreement"}, "0.01 is one point"),
        ({"max_drop": float("nan"), "metric": "kl"}, "out of range"),
        ({"max_drop": 1, "metric": "sqnr"}, "cannot drop"),
        ({"max_drop": 0.1, "metric": "kl", "samples": None}, "needs samples"),
        ({"max_drop": 0.1, "metric": "kl", "verify": False}, "--no-verify"),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused(options, cause):
    with pytest.raises(requant.InputError, match=cause):
        requant.optimize(delicate("token"), **{"samples": samples(2)} | options)


def two_heads():
    """The second head reads a tensor with one loud channel, which it ignores."""
    weights = {name: floats(32, 32, spread=0.2, seed=seed) for seed, name in enumerate(("w", "v", "w2", "v2"))}
    weights["w2"][:, 0] *= 150
    weights["v2"][0] = 0
    text = """(float[n,32] x) => (float[n,32] first, float[n,32] second) {
        a = MatMul(x, w)   b = Relu(a)   first = MatMul(b, v)
        c = MatMul(x, w2)   d = Relu(c)   second = MatMul(d, v2) }"""
    return graph(text, **weights)


@pytest.mark.parametrize(("metric", "budget"), [("cosine", 0.002), ("top1", 0.1)])
def test_a_budget_covers_the_second_output(metric, budget):
    model, feeds, unseen = two_heads(), {"x": floats(128, 32)}, [{"x": floats(200, 32, seed=9)}]
    labels = run(model, [feeds])[0][0].argmax(1) if metric == "top1" else None
    result, _ = optimized(model, samples=feeds, labels=labels, allow="all", metric=metric, max_drop=budget)
    want, got = (run(each, unseen)[0][1] for each in (model, result))
    assert np.square(want - got).mean() < 0.015 * want.var()


def test_an_output_that_the_metric_does_not_read_is_not_given_up():
    text = "(float[1,32] x) => (float[1,32] y, float[1,32] second) { y = Neg(x)  a = Mul(x, big)  second = Sin(a) }"
    model, feeds = graph(text, big=5000.0), floats(16, 1, 32)
    options = {"samples": feeds, "labels": feeds[:, 0].argmin(1), "metric": "top1", "max_drop": 0.2}
    with pytest.raises(requant.VerificationError, match="second"):
        requant.optimize(model, format="float16", **options)


def test_a_baseline_at_chance_is_refused():
    model, feeds = two_heads(), {"x": floats(128, 32)}
    labels = (run(model, [feeds])[0][0].argmax(1) - 1) % 32
    with pytest.raises(requant.InputError, match=r"no better than chance(.|\n)*background"):
        requant.optimize(model, samples=feeds, labels=labels, allow="all", metric="top1", max_drop=0.02)
    assert "baseline-at-chance" in finding_codes(requant.evaluate(model, feeds, labels=labels))
    assert "baseline-at-chance" not in finding_codes(requant.evaluate(model, feeds, labels=(labels + 1) % 32))
