"""`--repair` restores what the model is for, changes no more than that takes, and fails if it cannot."""

import numpy as np
import onnx
import pytest
import ruined
from graphs import codes, finding_codes, floats, graph, grid, kernels, optimized, run
from ruined import noise, quantized

import requant
from requant.backends.registry import find_runtime
from requant.cli import main
from requant.execution.metrics import sqnr_db


def images(seed=0, count=8):
    return [{"x": floats(1, 64, 32, seed=seed + n)} for n in range(count)]


def head(tail, outputs, prior=-2.0):
    text = f"""(float[1,64,32] x) => ({outputs}) {{
        w0 = Weight(k0, s)   w1 = Weight(k1, s)   a = Round(x)
        b = MatMul(a, w0)   c = Round(b)   d = Sigmoid(c)   boxes = Mul(d, side)
        e = MatMul(a, w1)   f = Add(e, prior)   g = Round(f)   scores = Sigmoid(g)   {tail} }}"""
    numbers = {"ten": [10], "five": np.int64(5), "last": [-1], "times": [1, 1, 4], "parts": [4, 5]}
    weights = {"k0": codes(32, 4), "k1": codes(32, 5, seed=1), "s": grid(0.005, 0, np.int8)}
    return quantized(text, images(), side=640.0, most=[0.99], prior=prior, **numbers, **weights)


RANKED = """flat = Flatten(among)   best, place = TopK(flat, ten)   upright = Unsqueeze(place, last)
    row = Div(upright, five)   rows = Tile(row, times)   kept = GatherElements<axis=1>(places, rows)
    number = Mod(upright, five)   label = Cast<to=1>(number)   classes = Round(label)   sure = Unsqueeze(best, last)
    all = Concat<axis=2>(kept, sure, classes)   y = Round(all)"""


@pytest.mark.parametrize(
    "before",
    [
        "both = Concat<axis=2>(boxes, scores)   joined = Round(both)   places, among = Split<axis=2>(joined, parts)",
        "places = Round(boxes)   among = Round(scores)",
    ],
    ids=["joined twice", "joined after the ranking"],
)
def test_scores_and_classes_come_back_through_a_ranking(before):
    model, plain = head(f"{before} {RANKED}", "float[1,10,6] y")
    result, report = optimized(model, samples=images(), repair=True)
    want, was, got = (np.array(run(each, images(100)))[:, 0, 0] for each in (plain, model, result))
    assert not was[..., 4].any() and np.abs(got - want)[..., 4].max() < 0.03
    assert (got[..., 5] == got[..., 5].round()).all() and all(layer.integer for layer in report.layers)
    assert report.scores[-1].metric == "detections" and report.scores[-1].value > 0.8


def test_scores_come_back_through_suppression():
    tail = """both = Concat<axis=2>(boxes, scores)   joined = Round(both)   places, among = Split<axis=2>(joined, parts)
        turned = Transpose<perm=[0,2,1]>(among)
        chosen = NonMaxSuppression<center_point_box=1>(places, turned, ten, most)
        sure = GatherND(turned, chosen)   y = Round(sure)"""
    model, plain = head(tail, "float[n] y")
    result, _ = optimized(model, samples=images(), repair=True)
    assert run(result, images(100))[0][0].max() == pytest.approx(run(plain, images(100))[0][0].max(), abs=0.03)


def test_a_grid_after_a_ranking_is_tried_in_any_model():
    text = """(float[1,200] x) => (float[1,20] y, int64[1,20] place) {
        a = Pair(x, fine)   best, place = TopK(a, k)   shares = Softmax(best)   y = Pair(shares, coarse) }"""
    model = graph(text, fine=grid(0.03, 128), coarse=grid(0.37, 128), k=[20])
    samples = [{"x": floats(1, 200, seed=seed)} for seed in range(4)]
    result, report = optimized(model, samples=samples, repair=True)
    assert [repair.tensor for repair in report.repairs] == ["shares"]
    assert run(result, samples)[0][0].sum() == pytest.approx(1, abs=0.01)


def test_zeroed_scores_are_repaired_even_if_no_sample_shows_an_object():
    model, _ = head("both = Concat<axis=2>(boxes, scores)   y = Round(both)", "float[1,64,9] y", prior=-12.0)
    result, report = optimized(model, samples=images(), repair=True)
    assert [repair.now for repair in report.repairs] == ["float"] and run(result, images())[0][0][..., 4:].any()


def test_a_ruinous_grid_inside_a_branch_is_removed():
    text = """(float[1,4,50] x, bool flag) => (float[1,8,50] y) { s = Sigmoid(x)   boxes = Mul(s, pixels)
        y = If(flag) <then_branch = a () => (float[1,8,50] t) { both = Concat<axis=1>(boxes, s)   t = Pair(both, g) },
                      else_branch = b () => (float[1,8,50] e) { e = Concat<axis=1>(s, s) }> }"""
    samples = [{"x": floats(1, 4, 50, seed=seed), "flag": np.array(True)} for seed in range(4)]
    result, report = optimized(graph(text, g=grid(2.5), pixels=640.0), samples=samples, repair=True)
    assert len(report.repairs) == 1 and run(result, samples)[0][0][:, 4:].all()


def in_a_branch(model):
    """As the halves of a merged decoder are."""
    inner = onnx.helper.make_graph(model.graph.node, "inner", [], model.graph.output)
    inner.node[-1].output[0] = inner.output[0].name = "inner_y"
    other = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["other_y"])], "other", [], model.graph.output)
    other.output[0].name = "other_y"
    del model.graph.node[:]
    model.graph.node.append(onnx.helper.make_node("If", ["flag"], ["y"], then_branch=inner, else_branch=other))
    model.graph.input.append(onnx.helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    return model


@pytest.mark.parametrize("now", ["float", "uint8 with run-time scales"])
def test_samples_find_the_scale_at_fault_inside_a_branch(now):
    model, plain, samples = ruined.outliers()
    model, plain = map(in_a_branch, (model, plain) if now == "float" else (dynamic("integer"), dynamic("float")))
    samples = [feed | {"flag": np.array(True)} for feed in samples]
    result, report = optimized(model, samples=samples, repair=True)
    assert [(repair.tensor, repair.now) for repair in report.repairs] == [("stream", now)]
    assert noise(result, plain, samples) < 0.01 < 0.25 < noise(model, plain, samples)


def test_noisy_duplicates_do_not_make_a_detector_ruined():
    text = """(float[1,1,96] x, float[1,4,96] boxes) => (float[1,5,96] y) {
        a = Pair(x, coarse)   w = Weight(k, s)   c = Conv(a, w)
        sure = Sigmoid(c)   y = Concat<axis=1>(boxes, sure) }"""
    model = graph(text, coarse=grid(3.1, 128), k=np.int8([[[100]]]), s=grid(0.01, 0, np.int8))
    logits = np.r_[6, np.full(40, -0.5), np.full(55, -9)]
    samples = [
        {"x": (logits + floats(1, 1, 96, seed=n)).astype(np.float32), "boxes": floats(1, 4, 96, seed=n) + 100}
        for n in range(8)
    ]
    assert not optimized(model, samples=samples, repair=True)[1].repairs
    assert "ruinous-grid" not in finding_codes(optimized(model, samples=samples)[1])


def test_a_named_metric_that_is_whole_needs_no_repair():
    model = graph("(float[8,10] x) => (float[8,10] y) { a = Pair(x, g)   y = Neg(a) }", g=grid(0.031, 128))
    samples = [{"x": floats(8, 10, spread=0.3, seed=n) - 9 * np.eye(8, 10, dtype=np.float32)} for n in range(4)]
    assert optimized(model, samples=samples, repair=True)[1].repairs
    assert not optimized(model, samples=samples, repair=True, metric="agreement")[1].repairs
    assert optimized(model, samples=samples[:1], repair=True, metric="agreement")[1].repairs


PRODUCTS = {
    "integer": """q{n}, step{n}, zero{n} = DynamicQuantizeLinear({x})   sums{n} = MatMulInteger(q{n}, k{n}, zero{n})
        real{n} = Cast<to=1>(sums{n})   unit{n} = Mul(step{n}, s)   {y} = Mul(real{n}, unit{n})""",
    "fused": "{y} = com.microsoft.DynamicQuantizeMatMul({x}, k{n}, s)",
    "float": "w{n} = DequantizeLinear(k{n}, s)   {y} = MatMul({x}, w{n})",
}


def dynamic(form, loudness=1000, batch=1):
    first, second = PRODUCTS[form].format(n=0, x="x", y="h"), PRODUCTS[form].format(n=1, x="stream", y="o")
    text = f"""(float[{batch},12,32] x) => (float[{batch},12,32] y) {{
        {first}   stream = Mul(h, loud)   {second}   y = LayerNormalization(o, gain) }}"""
    loud = np.where(np.arange(12) == 0, loudness, 1).astype(np.float32)[None, :, None]
    return graph(text, k0=codes(32, 32), k1=codes(32, 32, seed=1), s=0.005, loud=loud, gain=np.ones(32))


@pytest.mark.parametrize("form", ["integer", "fused"])
def test_a_dynamic_product_gets_a_scale_for_each_row(form):
    samples, model = ruined.outliers()[2], dynamic(form)
    result, report = optimized(model, samples=samples, repair=True, strict=True)
    assert [(repair.tensor, repair.now) for repair in report.repairs] == [("stream", "uint8 with run-time scales")]
    assert (
        noise(result, dynamic("float"), ruined.outliers(100)[2])
        < 0.001
        < 0.25
        < noise(model, dynamic("float"), samples)
    )
    assert not kernels(result)["MatMul"] and kernels(result)["DynamicQuantizeMatMul"] == 1
    assert "ruinous-grid" in finding_codes(optimized(model, samples=samples)[1])
    assert not optimized(dynamic(form, 1), samples=samples, repair=True)[1].repairs


@pytest.mark.parametrize("options", [{"target": "ort-native"}, {"format": "native"}], ids=str)
def test_native_kernels_take_a_scale_for_each_row(options):
    pytest.importorskip("ziglang")
    samples = ruined.outliers()[2]
    result = requant.optimize(dynamic("integer", batch="n"), samples=samples, repair=True, **options)
    assert [repair.now for repair in result.report.repairs] == ["uint8 with run-time scales"]
    assert [layer.integer for layer in result.report.layers] == [True, True]
    session = result.artifact.load(find_runtime("onnxruntime")).session
    assert sqnr_db([want for (want,) in run(dynamic("float"), samples)], [session(feed)[0] for feed in samples]) > 30


@pytest.mark.parametrize("form", ["integer", "fused"])
@pytest.mark.parametrize("batch", [1, 4, "n"])
def test_it_says_when_rows_depend_on_their_batch(form, batch):
    model = dynamic(form, 1, batch)
    for report in (requant.inspect(model, profile=False), requant.optimize(model, verify=False).report):
        assert ("batch-dependent" in finding_codes(report)) == (batch != 1)


def depthwise(loud, quiet, gain):
    """Of 32 channels, the first `loud` have large weights. The next layer multiplies the others by `gain`."""
    weights = np.where(np.arange(32)[:, None, None, None] < loud, codes(32, 1, 3, 3, low=-127, high=127), quiet)
    text = """(float[1,32,8,8] x) => (float[1,32,6,6] y) {
        a = Pair(x, g)   w = Weight(k, s)   [deep] c = Conv<group=32>(a, w)   y = Mul(c, gains) }"""
    gains = np.where(np.arange(32) < loud, 1.0, gain)[:, None, None]
    return graph(text, g=grid(0.03, 128), k=weights.astype(np.int8), s=grid(0.01, 0, np.int8), gains=gains)


def test_ruined_weights_fail_a_repair_and_are_named():
    options = {"samples": [{"x": floats(1, 32, 8, 8, seed=n)} for n in range(4)], "repair": True}
    with pytest.raises(requant.VerificationError, match=r"weights of Conv `deep` are ruined.*31 of 32 channels"):
        requant.optimize(depthwise(1, 0, 300), **options)
    for model, more in (
        (depthwise(1, 0, 300), {"allow": "loss"}),
        (depthwise(1, 0, 1), {}),
        (depthwise(16, 0, 999), {}),
    ):
        findings = requant.optimize(model, **options, **more).report.findings
        assert [each.severity for each in findings if each.code in ("ruined-weights", "not-repaired")] == ["warning"]
    assert "ruined-weights" not in finding_codes(requant.optimize(depthwise(16, 0, 1), **options).report)


def test_a_repair_that_leaves_the_labels_at_chance_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(graph("(float[1,50] x) => (float[1,50] y) { a = Pair(x, g)   y = Neg(a) }", g=grid(3.3, 128)), "m.onnx")
    np.save("x.npy", samples := floats(64, 1, 50))
    line = "optimize m.onnx -o out.onnx --repair --samples x.npy --labels y.npy --report r.html".split()
    for shift, status in ((1, 1), (0, 0)):
        np.save("y.npy", (samples.argmin(-1)[:, 0] + shift) % 50)
        assert main(line) == status and (tmp_path / "out.onnx").exists() != status
        assert ("did not work" in capsys.readouterr().err) == status


def test_calibration_does_not_take_random_ops_for_its_own_harm():
    text = """(float[64,32] x) => (float[64,32] y) {
        w = Weight(k, s)   h = MatMul(x, w)   n = RandomNormalLike(h)   y = Add(h, n) }"""
    model = graph(text, k=codes(32, 32), s=grid(0.005, 0, np.int8))
    assert optimized(model, samples=floats(4, 64, 32), allow="calibrate")[1].layers[0].integer


def test_a_model_that_gives_nan_is_not_passed_as_repaired():
    model = graph("(float[1,50] x) => (float[1,50] y) { a = Pair(x, g)   y = Log(a) }", g=grid(0.03, 128))
    with pytest.raises(requant.VerificationError, match="NaN"):
        requant.optimize(model, samples=[floats(1, 50)], repair=True)


def test_random_ops_do_not_look_like_damage():
    text = "(float[1,500] x) => (float[1,500] y) { a = Pair(x, g)   n = RandomNormalLike(a)   y = Add(a, n) }"
    report = optimized(graph(text, g=grid(0.03, 128)), samples=floats(4, 1, 500), repair=True)[1]
    assert not report.repairs and report.scores[-1].value > 60
