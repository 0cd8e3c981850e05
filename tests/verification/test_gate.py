"""Outputs are judged as what they are, and against the model's own rounding noise."""

import numpy as np
import pytest
from graphs import codes, finding_codes, floats, graph, grid, largest_error, optimized, run

import requant
from requant.frontend.load import load
from requant.verification.rounding_noise import RoundingNoise

G, W = grid(0.03, 128), grid(0.01, 0, np.int8)
JOINS = {
    "concat": "y = Concat<axis = 1>(boxes, scores)",
    "moved": """j = Concat<axis = 1>(boxes, scores)  t = Transpose<perm = [0, 2, 1]>(j)
        y = Transpose<perm = [0, 2, 1]>(t)""",
    "clamped": "j = Concat<axis = 1>(boxes, scores)  y = Relu(j)",
    "factors": "j = Concat<axis = 1>(b, scores)  y = Mul(j, factors)",
}


def detector(join):
    text = f"""(float[1,8,64] x) => (float[1,7,64] y) {{ p = Conv(x, wb)  b = Sigmoid(p)  boxes = Mul(b, pixels)
        c = Conv(x, wc)  scores = Sigmoid(c)  {JOINS[join]} }}"""
    factors = np.float32([640] * 4 + [1] * 3).reshape(7, 1)
    return graph(text, wb=floats(4, 8, 1, spread=0.4), wc=floats(3, 8, 1, spread=0.6), pixels=640.0, factors=factors)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("options", [{"target": "generic"}, {"format": "integer"}], ids=str)
def test_scores_beside_boxes_survive(join, options):
    model, x = detector(join), floats(16, 8, 64)
    result, report = optimized(model, allow=["all"], samples={"x": x}, **options)
    want, got = (run(each, [{"x": x[:1]}])[0][0] for each in (model, result))
    assert np.abs(got - want)[:, 4:].max() < 0.05
    assert all(layer.integer for layer in report.layers) and not report.verification.losses


def test_scores_that_cannot_be_saved_fail():
    with pytest.raises(requant.VerificationError, match="`scores`, a part of the output `y`, is noise"):
        requant.optimize(
            detector("concat"), format="integer", allow=["all"], samples={"x": floats(16, 8, 64)}, integer_io=True
        )


def test_only_the_weight_that_would_ruin_the_output_stays_in_float():
    bad, x = floats(8, 8, spread=0.2), floats(8, 4, 8)
    bad[7], x[..., 7] = 500, 0
    text = (
        "(float[4,8] x) => (float[4,8] y) { d = Pair(x, g)  a = MatMul(d, bad)  e = Pair(a, g)  y = MatMul(e, good) }"
    )
    model = graph(text, g=G, bad=bad, good=floats(8, 8, seed=1))
    result, report = optimized(model, allow=["weights"], samples={"x": x})
    assert [layer.integer for layer in report.layers] == [False, True] and "backed-off" in finding_codes(report)
    assert largest_error(model, result, [{"x": x[0]}]) < 0.1
    assert not any("--allow" in finding.help for finding in report.findings)


def test_a_range_that_is_far_too_small_is_left_out(tmp_path):
    (table := tmp_path / "ranges.csv").write_text("tensor,min,max\nr,0,0.016\n")
    text = """(float[1,8,16] x) => (float[1,8,16] y) { d = Pair(x, g)  w = Weight(k, h)  c = Conv(d, w)  r = Relu(c)
        e = Conv(r, w)  y = Pair(e, g) }"""
    result, report = optimized(model := graph(text, g=G, h=W, k=codes(8, 8, 1)), scales=table)
    assert "backed-off" in finding_codes(report) and largest_error(model, result) <= 0.061


@pytest.mark.parametrize("finer", ["true", "false"])
def test_a_fixed_grid_that_ruins_attention_is_not_used(tmp_path, finer):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    text = """(float[1,8,577] x, float[1,577,8] v) => (float[1,8,8] y) { a = Pair(x, g)  b = Pair(v, g)  e = Softmax(a)
        p = Pair(e, fine)  m = MatMul(p, b)  y = Pair(m, h) }"""
    model = graph(text, g=grid(0.03, 0, np.int8), fine=grid(0.15 / 255), h=grid(0.003, 0, np.int8))
    feed = {"x": floats(1, 8, 577), "v": floats(1, 577, 8, seed=1)}
    (chip := tmp_path / "chip.toml").write_text(f'extends = "tflite"\nfiner_than_fixed = {finer}')
    result = requant.optimize(model, format="tflite", target=str(chip), samples=feed)
    got = interpreter.Interpreter(model_content=result.model).get_signature_runner()(**feed)["y"]
    assert np.abs(got - run(model, [feed])[0][0]).max() <= 0.0061
    assert ("backed-off" in finding_codes(result.report)) == (finer == "false")


def product(weights, scale=0.01, tail="y = Identity(m)", result="float[64,2]"):
    text = f"(float[64,8] x) => ({result} y) {{ d = Pair(x, g)  w = Weight(k, h)  m = MatMul(d, w)  {tail} }}"
    return graph(text, g=G, k=weights, h=grid(scale, 0, np.int8), coarse=grid(100.0, 128), rough=grid(2.5, 128))


def test_verify_adopts_nothing_that_is_far_from_the_original():
    weights = codes(8, 2, low=-127, high=127)
    assert not requant.verify(product(weights), product(weights * 0, 10.0))
    assert not requant.verify(product(weights), product(np.sign(weights), 10.0))
    assert "is noise" in requant.verify(product(weights), product(weights, tail="y = Pair(m, coarse)")).failure


def test_a_lesser_loss_passes_and_is_named():
    weights = codes(8, 2, low=-127, high=127)
    record = requant.verify(product(weights), product(weights, tail="y = Pair(m, rough)"))
    assert record and [(loss.output, loss.ruined) for loss in record.losses] == [("y", False)]


def test_labels_are_not_codes():
    weights, labelled = codes(8, 2), {"tail": "y = ArgMax<axis = 1>(m)", "result": "int64[64,1]"}
    assert not requant.verify(product(weights, **labelled), product(weights[:, ::-1].copy(), **labelled))
    other = {**labelled, "tail": "y = ArgMin<axis = 1>(m)"}
    assert "values of `y` differ" in requant.verify(product(weights, **labelled), product(weights, **other)).failure


def test_every_code_one_too_high_is_a_fault():
    text = "(float[1,256] x) => (float[1,256] y) { d = Pair(x, g)  s = Add(d, b)  y = Pair(s, g) }"
    assert "on average" in requant.verify(graph(text, g=G, b=0.001), graph(text, g=G, b=0.031)).failure


@pytest.mark.parametrize("options", [{}, {"target": "generic"}, {"format": "integer"}], ids=str)
def test_a_threshold_may_turn_a_few_pixels(options):
    text = """(float[1,8,4096] x) => (float[1,16,4096] y) { d = Pair(x, g)  w = Weight(k, h)  c = Conv(d, w, b)
        p = Sigmoid(c)  on = Greater(p, sure)  y = Cast<to = 1>(on) }"""
    model = graph(text, g=G, h=grid(0.02, 0, np.int8), k=codes(16, 8, 1), b=floats(16, spread=0.3), sure=0.9)
    assert optimized(model, **options)[1].verification.passed


def test_a_note_gives_the_cause_where_no_flag_would_help():
    text = """(float[1,4,4] x) => (float[1,4,4] y) { d = Pair(x, g)  q = Add(d, a)  k = Sin(d)  m = MatMul(q, k)
        y = Pair(m, g) }"""
    _, report = optimized(graph(text, g=G, a=floats(4)), samples={"x": floats(8, 4, 4)}, allow=["calibrate"])
    (finding,) = report.findings
    assert not finding.help and "calibration leaves a product of two activations" in finding.notes[-1]


def test_a_learnt_gain_near_zero_makes_no_part():
    gains = np.append(np.linspace(0.5, 1.5, 15), 1e-4)
    model = graph("(float[4,16] x) => (float[4,16] y) { y = Mul(x, gains) }", gains=gains)
    record = requant.verify(
        model, graph("(float[4,16] x) => (float[4,16] y) { m = Mul(x, gains)  y = Pair(m, g) }", gains=gains, g=G)
    )
    assert record and not record.losses


def test_stated_grids_are_not_merged_where_that_drowns_a_part():
    pytest.importorskip("ai_edge_litert")
    text = """(float[1,4,64] a, float[1,3,64] b) => (float[1,7,64] y) { boxes = Pair(a, wide)  scores = Pair(b, fine)
        y = Concat<axis = 1>(boxes, scores) }"""
    report = requant.optimize(graph(text, wide=grid(2.5), fine=grid(1 / 256)), format="tflite", strict=True).report
    assert "backed-off" in finding_codes(report) and report.verification.outputs_db["y"] > 120


def test_the_scores_of_every_head_are_saved():
    """As in YOLOv5, each head joins its own boxes and scores, and then the heads are joined."""
    heads = "  ".join(
        f"""c{at} = Conv(x, w{at})  s{at} = Sigmoid(c{at})  xy{at}, scores{at} = Split<axis = 1>(s{at}, sizes)
        boxes{at} = Mul(xy{at}, pixels)  head{at} = Concat<axis = 1>(boxes{at}, scores{at})"""
        for at in range(3)
    )
    text = f"(float[1,8,64] x) => (float[1,7,192] y) {{ {heads}  y = Concat<axis = 2>(head0, head1, head2) }}"
    weights = {f"w{at}": floats(7, 8, 1, spread=0.5, seed=at) for at in range(3)}
    model, x = graph(text, sizes=[4, 3], pixels=640.0, **weights), floats(16, 8, 64)
    result, report = optimized(model, target="generic", allow=["all"], samples={"x": x})
    want, got = (run(each, [{"x": x[:1]}])[0][0] for each in (model, result))
    assert np.abs(got - want)[:, 4:].max() < 0.05 and all(layer.integer for layer in report.layers)


def faint_scores(rounding):
    """A head that detects nothing: nearly all of its scores are under 1/256."""
    text = f"""(float[1,4,4096] x) => (float[1,8,4096] y) {{ boxes = Mul(x, pixels)  low = Sub(x, eight)
        s = Sigmoid(low)  {rounding}  y = Concat<axis = 1>(boxes, scores) }}"""
    grids = {"fine": grid(1e-4), "fixed": grid(1 / 256), "near": grid(1 / 120), "coarse": grid(2.5)}
    return graph(text, pixels=100.0, eight=8.0, **grids)


def test_a_nearly_constant_part_is_not_judged_by_its_last_bit():
    samples = {"x": floats(2, 4, 4096)}
    exact, finely = faint_scores("scores = Identity(s)"), faint_scores("scores = Pair(s, fine)")
    for original, step in ((exact, "near"), (finely, "fixed")):
        record = requant.verify(original, faint_scores(f"scores = Pair(s, {step})"), samples)
        assert record.outputs_db["y"] > 50 and not record.losses


def test_one_lost_detection_among_faint_scores_is_ruin():
    (x := floats(2, 4, 4096))[:, 0, 0] = 10
    record = requant.verify(faint_scores("scores = Identity(s)"), faint_scores("scores = Pair(s, coarse)"), {"x": x})
    assert "`scores`, a part of the output `y`, is noise" in record.failure


def test_the_own_noise_of_one_number_is_not_left_to_one_draw():
    text = "(float[1,64] x) => (float[1,1] y) { a = Pair(x, g)   y = MatMul(a, w) }"
    model = graph(text, g=grid(0.05, 128), w=np.ones((64, 1), np.float32))
    steady, single = [], []
    for feeds in ([{"x": floats(1, 64, seed=seed)}] for seed in range(20)):
        noise, want = RoundingNoise(load(model), feeds), run(model, feeds)[0][0]
        steady.append(abs(noise.dithered[0][0] - want).item())
        single.append(abs(noise.dithered_session()(feeds[0])[0] - want).item())
    assert np.std(steady) < 0.7 * np.std(single) and min(steady) > 0.04


def test_help_gives_the_cause_in_the_place_of_flags_that_were_given():
    text = """(float[1,64] x, float[1,1,4,4] image) => (float[1,1,8,4] y) {
        a = Pair(x, g)   s = Sin(a)   w = Weight(k, h)   m = MatMul(s, w)   places = Reshape(m, shape)
        y = GridSample(image, places) }"""
    model = graph(text, g=G, k=codes(64, 64), h=grid(0.01, 0, np.int8), shape=[1, 8, 4, 2])
    samples = {"x": floats(4, 1, 64), "image": floats(4, 1, 1, 4, 4)}
    _, report = optimized(model, samples=samples, allow=["calibrate"], target="rknn", verify=False)
    spent = [each for each in report.findings if each.notes and "did not change this" in each.notes[-1]]
    assert spent and not any(each.help for each in spent)
