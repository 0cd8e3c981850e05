"""`--repair` tells a Clip that a quantizer left to a pair from a range that is too narrow."""

import numpy as np
import pytest
from graphs import codes, finding_codes, floats, graph, grid, optimized, run
from ruined import noise, quantized

TEXT = """(float[64,32] x) => (float[64,32] y) {
    w0 = Weight(k0, s)   w1 = Weight(k1, s)   w2 = Weight(k2, s)
    a = Round(x)   h0 = MatMul(a, w0)   first = Clip(h0, low0, high0)   b = Round(first)
    h1 = MatMul(b, w1)   second = Clip(h1, low1, high1)   c = Round(second)   h2 = MatMul(c, w2)   y = Round(h2) }"""
WIDE = (-1e9, 1e9)


def folded(first, second, shrink=None):
    """The quantized model, without its Clips, and the float one."""
    samples = [{"x": floats(64, 32, spread=30, seed=seed)} for seed in range(4)]
    limits = dict(zip(("low0", "high0", "low1", "high1"), map(float, (*first, *second)), strict=True))
    weights = {f"k{n}": codes(32, 32, seed=n) for n in range(3)}
    model, plain = quantized(TEXT, samples, shrink, s=grid(0.01, 0, np.int8), **limits, **weights)
    for node in (node for node in model.graph.node if node.op_type == "Clip"):
        node.op_type, node.input[:] = "Identity", node.input[:1]
    return model, plain, samples


@pytest.mark.parametrize(
    ("first", "second"),
    [((0, 20), (0, 20)), ((-2.5, 7), WIDE), ((0, 13.718), WIDE), ((-11.513, 1e9), WIDE), ((0, 17.31), (0, 9.127))],
    ids=str,
)
def test_a_folded_clip_is_no_damage(first, second):
    model, _, samples = folded(first, second)
    report = optimized(model, samples=samples, repair=True)[1]
    assert not report.repairs and "not-repaired" in finding_codes(report)
    assert "ruinous-grid" not in finding_codes(optimized(model, samples=samples)[1])


def test_a_narrow_range_after_a_folded_clip_is_repaired_and_the_clip_stays():
    model, plain, samples = folded((0, 20), WIDE, {"second": 0.2})
    result, report = optimized(model, samples=samples, repair=True)
    assert [repair.tensor for repair in report.repairs] == ["h1"]
    assert noise(result, plain, samples) < 0.01 < 0.1 < noise(model, plain, samples)


def test_a_narrow_range_that_happens_to_be_round_is_still_damage():
    peak = folded((0, 1e9), WIDE)[0].graph.initializer
    step = next(np.frombuffer(each.raw_data, np.float32)[0] for each in peak if each.name == "g_first_s")
    model, plain, samples = folded((0, 1e9), WIDE, {"first": 20 / 255 / float(step)})
    result, report = optimized(model, samples=samples, repair=True)
    assert [repair.tensor for repair in report.repairs] == ["h0"] and noise(result, plain, samples) < 0.01


def test_ranges_from_quieter_samples_are_no_clips():
    model, plain, samples = folded((0, 1e9), (0, 1e9), dict.fromkeys(("first", "second", "h2"), 0.25))
    assert noise(optimized(model, samples=samples, repair=True)[0], plain, samples) < 0.01


def test_a_clip_of_the_codes_stays():
    text = """(float[1,500] x) => (float[1,500] y) {
        q = QuantizeLinear(x, g_s, g_z)   c = Clip(q, low, high)   a = DequantizeLinear(c, g_s, g_z)   y = Neg(a) }"""
    model = graph(text, g=grid(0.0123, 128), low=np.uint8(40), high=np.uint8(200))
    samples = [{"x": floats(1, 500, spread=4, seed=seed)} for seed in range(4)]
    result, report = optimized(model, samples=samples, repair=True)
    assert not report.repairs and np.array_equal(run(result, samples), run(model, samples))
