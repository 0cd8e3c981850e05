"""Layers whose weights are computed, coarse, negated or blocked still reach integer kernels."""

import numpy as np
import pytest
from graphs import codes, floats, graph, grid, largest_error, ops, optimized, rewrites, runs_on_integers

GRIDS = {"g": grid(0.03, 128), "h": grid(0.05, 128), "gw": grid(0.004, 0, np.int8)}
COMPUTED = """(float[4,6] x, float[4,6] v) => (float[4,4] y) {
    a = Pair(x, g) w = Pair(v, gw) t = Gemm<transB=1>(a, w, b) y = Pair(t, h)
}"""
CONV = "(float[1,4,6,6] x) => (float[1,4,6,6] y) {{ a = Pair(x, g) w = Weight(c, gw) {} y = Pair(t, h) }}"


def assert_integer_and_right(model):
    result, report = optimized(model)
    assert runs_on_integers(result)
    assert largest_error(model, result, optimized=True) <= 0.0501
    return result, report


def test_a_bias_joins_the_accumulator_of_a_computed_weight():
    model = graph(COMPUTED, b=floats(4), **GRIDS)
    assert_integer_and_right(model)
    result, report = optimized(model, target="generic")
    assert rewrites(report)["bias-to-int32"] == 1
    assert largest_error(model, result) <= 0.0501


def test_a_bias_that_overflows_beside_a_computed_weight_stays_float():
    model = graph(COMPUTED, b=np.full(4, 5.0), **{**GRIDS, "g": grid(1e-4, 128), "gw": grid(1e-5, 0, np.int8)})
    result, report = optimized(model)
    assert not report.layers[0].integer
    assert largest_error(model, result, optimized=True) <= 0.0501


def test_weights_with_codes_to_spare_make_room_for_a_fine_bias():
    coarse = {**GRIDS, "g": grid(0.5, 128), "gw": grid(0.5, 0, np.int8)}
    model = graph(CONV.format("t = Conv(a, w, b)"), c=codes(4, 4, 1, 1, low=-2, high=2), b=floats(4), **coarse)
    assert rewrites(assert_integer_and_right(model)[1])["refine-weight-scale"] == 1


def test_a_negated_weight_is_folded():
    weights = codes(4, 4, 1, 1, low=-128, high=-100)
    assert_integer_and_right(graph(CONV.format("n = Neg(w) t = Conv(a, n)"), c=weights, **GRIDS))


@pytest.mark.parametrize("gamma", [1e-38, -1e-42])
def test_a_batch_norm_with_a_vanishing_factor_is_folded(gamma):
    body = CONV.format("p = Conv(a, w) t = BatchNormalization(p, gamma, b, b, ones)")
    model = graph(body, c=codes(4, 4, 1, 1), gamma=[gamma, 1, -1, 2], b=floats(4), ones=np.ones(4), **GRIDS)
    assert not ops(assert_integer_and_right(model)[0])["BatchNormalization"]


def test_one_block_for_each_column_is_a_scale_for_each_column():
    text = """(float[3,4] x) => (float[3,2] y) {
        a = Pair(x, g) w = Weight<axis=0, block_size=4>(c, gw) t = MatMul(a, w) y = Pair(t, h)
    }"""
    assert_integer_and_right(graph(text, c=codes(4, 2), **{**GRIDS, "gw": grid([[0.004, 0.002]], 0, np.int8)}))
