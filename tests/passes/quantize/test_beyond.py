"""Measured scales hold what the graph shows to be possible, and not only what the samples show."""

import numpy as np
import pytest
from graphs import codes, finding_codes, floats, graph, grid, optimized, run

import requant
from requant.execution.metrics import sqnr_db

CONSTANTS = {"g": grid(0.03, 128), "h": grid(0.004, 0, np.int8), "w": codes(16, 16), "v": codes(16, 4, seed=1)}
START = "xq = Pair(x, g) wd = Weight(w, h) vd = Weight(v, h) a = MatMul(xq, wd)"


def calibrated(model, samples):
    return optimized(model, target="generic", samples=samples, allow=["calibrate"])


def kept(model, result, *feeds):
    return sqnr_db(*([outputs[0] for outputs in run(each, feeds)] for each in (model, result)))


def uses(report):
    return [check.use for check in report.verification.decoding]


def embedding(table, how="wide = Weight(table, t) rows = Gather(wide, ids)"):
    text = f"(int64[1,8] ids) => (float[1,8,4] y) {{ {how} vd = Weight(v, h) s = Sin(rows) y = MatMul(s, vd) }}"
    return graph(text, table=table, t=grid(0.01, 0, np.int8), v=CONSTANTS["v"], h=CONSTANTS["h"])


@pytest.mark.parametrize("how", ["rows = Gather(table, ids)", "c = Gather(table, ids) rows = Weight(c, t)"])
def test_a_row_that_no_sample_picks_is_not_clipped(how):
    table = codes(5000, 16, low=-20, high=20)
    table[4321] *= 6
    model = embedding(table if "Weight" in how else table / 100, how)
    result, report = calibrated(model, {"ids": codes(16, 8, low=0, high=4000, dtype=np.int64)})
    assert kept(model, result, {"ids": np.full((1, 8), 4321)}) > 30 and uses(report) == ["rare rows"]


def test_verify_fails_one_wrong_row_and_passes_rounded_ones():
    damaged = (table := codes(30000, 16)).copy()
    damaged[101] = damaged[102]
    assert not requant.verify(embedding(table), embedding(damaged))
    assert requant.verify(
        embedding(table / 100 + floats(30000, 16, spread=1e-3), "rows = Gather(table, ids)"), embedding(table)
    )


@pytest.mark.parametrize(
    ("kind", "test", "usual", "other"),
    [
        ("bool", "c = Identity(k)", True, False),
        ("int64", "c = Equal(k, rate)", 16000, 8000),
        ("bool", "low = ReduceMax<keepdims=0>(x) c = Greater(low, zero)", True, None),
    ],
    ids=["flag", "setting", "data"],
)
def test_the_branch_that_no_sample_takes_is_not_clipped(kind, test, usual, other):
    text = f"""(float[1,16] x, {kind} k) => (float[1,4] y) {{ {START} {test}
        b = If(c) <then_branch = yes () => (float[1,16] one) {{ one = Relu(a) }},
                   else_branch = no () => (float[1,16] two) {{ two = Mul(a, gain) }}> y = MatMul(b, vd) }}"""
    model = graph(text, gain=3.0, rate=16000, zero=0.0, **CONSTANTS)
    result, report = calibrated(model, {"x": floats(32, 16), "k": np.full(32, usual)})
    xs = -np.abs(floats(8, 1, 16, seed=1)) if other is None else floats(8, 1, 16, seed=1)
    assert kept(model, result, *({"x": x, "k": np.array(bool(other) if other is None else other)} for x in xs)) > 25
    assert uses(report) == ["other branch"]


@pytest.mark.parametrize("length", [2, 5000])
def test_a_mean_is_right_at_any_length(length):
    text = f"""(float[1,t,16] x) => (float[1,4] y) {{ {START} b = Relu(a) total = ReduceSum<keepdims=0>(b, time)
        size = Shape<start=1,end=2>(x) count = Cast<to=1>(size) mean = Div(total, count) y = MatMul(mean, vd) }}"""
    model = graph(text, time=[1], **CONSTANTS)
    result, report = calibrated(model, {"x": floats(32, 32, 16)})
    assert kept(model, result, {"x": floats(1, length, 16, seed=1)}) > 25
    assert "total" in {hole.tensor for hole in report.holes} and uses(report) == ["long input", "short input"]


def test_attention_does_not_round_to_zero_after_a_long_past():
    text = f"""(float[1,n,16] x, float[1,past,16] old) => (float[1,n,4] y, float[1,total,16] all) {{ {START}
        all = Concat<axis=1>(old, a) keys = Transpose<perm=[0,2,1]>(all) p = MatMul(xq, keys) s = Mul(p, factor)
        shares = Softmax(s) mixed = MatMul(shares, all) y = MatMul(mixed, vd) }}"""
    model, xs = graph(text, factor=0.1, **CONSTANTS), floats(1, 700, 16) + 0.5

    def step(length):
        ((_, past),) = run(model, [{"x": xs[:, :length], "old": xs[:, :0]}])
        return {"x": xs[:, length : length + 1], "old": past}

    result, report = calibrated(model, [step(length) for length in range(1, 12)])
    assert kept(model, result, step(600)) > 20 and "long past" in uses(report)


def test_a_sum_over_a_whole_stream_gets_no_scale():
    text = f"""(float[1,16] x, float[1,16] s) => (float[1,4] y, float[1,16] t) {{ {START}
        b = Abs(a) t = Add(s, b) share = Div(b, t) y = MatMul(share, vd) }}"""
    _, report = calibrated(graph(text, **CONSTANTS), {"x": floats(8, 16)})
    assert {"s", "t"} <= {hole.tensor for hole in report.holes}


LAYERS = f"(float[1,16] x) => (float[1,4] y) {{ {START} b = Relu(a) y = MatMul(b, vd) }}"


@pytest.mark.parametrize("spread", [0, 0.01, 1])
def test_blank_and_narrow_samples_set_no_scales(spread):
    model = graph(LAYERS, **CONSTANTS)
    result, report = calibrated(model, {"x": floats(16, 16, spread=spread)})
    assert kept(model, result, *({"x": x} for x in floats(8, 1, 16, seed=1))) > 25
    assert ("blank-samples" in finding_codes(report)) == (spread < 1)


def test_nothing_is_measured_on_blank_samples_if_no_range_is_stated():
    model = graph(LAYERS.replace("Pair(x, g)", "Identity(x)"), **CONSTANTS)
    result, report = calibrated(model, {"x": np.zeros((1, 16))})
    assert kept(model, result, {"x": floats(1, 16)}) > 100 and "blank-samples" in finding_codes(report)
