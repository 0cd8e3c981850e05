"""Verification varies what a model leaves free."""

import numpy as np
import pytest
from graphs import floats, graph, grid, largest_error, ops, optimized, rewrites

import requant
from requant.frontend.opening import open_model
from requant.verification.reference import Reference

G = grid(0.03, 128)


def images(body, more=""):
    constants = {"g": G, "space": np.int64([2, 3]), "most": np.int64([0, 2, 3]), "fixed": np.int64([-1, 2, 32, 32])}
    return graph(f"(float[n,2,h,w] x {more}) => (float[n,2,h,w] y) {{ d = Pair(x, g)  {body} }}", **constants)


def branches(other, test=""):
    bodies = f"""then_branch = a () => (float[n,2,h,w] p) {{ p = Relu(d) }},
        else_branch = b () => (float[n,2,h,w] q) {{ q = {other}(d) }}"""
    return f"{test} y = If(flag) <{bodies}>"


ON_DATA = "top = ReduceMax<keepdims = 0>(d)  zero = Constant<value_float = 0.0>()  flag = Greater(top, zero)"
ON_RATE = "usual = Constant<value_int = 8000>()  same = Equal(rate, usual)  flag = Not(same)"
FAULTS = {
    "batch": ("m = ReduceMean(d, space)  y = Sub(d, m)", "m = ReduceMean(d, most)  y = Sub(d, m)", ""),
    "size": ("y = Relu(d)", "r = Relu(d)  y = Reshape(r, fixed)", ""),
    "flag": (branches("Tanh"), branches("Neg"), ", bool flag"),
    "data": (branches("Tanh", ON_DATA), branches("Neg", ON_DATA), ""),
    "number": (branches("Tanh", ON_RATE), branches("Neg", ON_RATE), ", int64 rate"),
    "mask": ("m = Cast<to = 1>(mask)  y = Mul(d, m)", "y = Identity(d)", ", int64[n,1,h,w] mask"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_needs_another_input_is_found(fault):
    right, wrong, more = FAULTS[fault]
    assert requant.verify(images(right, more), images(right, more))
    assert not requant.verify(images(right, more), images(wrong, more))


@pytest.mark.parametrize("fault", ["batch", "size"])
def test_sizes_vary_beyond_the_samples(fault):
    right, wrong, _ = FAULTS[fault]
    assert not requant.verify(images(right), images(wrong), {"x": floats(4, 2, 32, 32)})


def test_blank_samples_do_not_stand_for_the_file():
    x = floats(16, 2, 4, 4)
    x[:5] = x[8] = x[12] = 0
    assert not requant.verify(images("y = Relu(d)"), images("y = Neg(d)"), {"x": x})


def test_what_was_never_exercised_is_said():
    never = "top = ReduceMax<keepdims = 0>(d)  huge = Constant<value_float = 99.0>()  flag = Less(top, huge)"
    record = requant.verify(model := images(branches("Tanh", never)), model)
    assert record and record.unexercised == ["the else branch of If `If_y`"]
    model = graph("(float[n,t] x) => (float[n,32] y) { d = Pair(x, g)  y = MatMul(d, w) }", g=G, w=floats(32, 32))
    assert requant.verify(model, model).unexercised == ["any size but 32 for axis 1 of `x`"]


def decoder(join="Concat<axis = 2>(c, n)"):
    text = f"""(float[1,4,past] cache, float[1,4,fresh] new, float[1,1,both] mask) => (float[1,4,both] y) {{
        c = Pair(cache, g)  n = Pair(new, h)  j = {join}  k = Pair(j, h)  y = Mul(k, mask) }}"""
    return graph(text, g=grid(0.01, 128), h=grid(0.023, 120))


def test_a_size_that_is_the_sum_of_two_is_found_and_an_empty_cache_runs():
    result, report = optimized(model := decoder())
    assert (
        report.verification.passed and not report.verification.unexercised and report.verification.variation_count > 2
    )
    feed = {"cache": floats(1, 4, 0), "new": floats(1, 4, 1), "mask": floats(1, 1, 1)}
    assert "QLinearAdd" not in ops(result)  # it would crash, on two threads
    assert largest_error(model, result, [feed], optimized=True) == 0


def test_a_product_over_an_empty_cache_is_zero_and_on_integers():
    text = """(float[2,3,past] p, float[2,past,8] v) => (float[2,3,8] y) { a = Pair(p, g)  b = Pair(v, g)
        m = MatMul(a, b)  y = Pair(m, h) }"""
    result, report = optimized(model := graph(text, g=G, h=grid(0.1, 100)))
    assert report.layers[0].integer and rewrites(report)["pad-empty-sum"] == 1
    cases = [{"p": floats(2, 3, past), "v": floats(2, past, 8)} for past in (0, 5)]
    assert largest_error(model, result, cases, optimized=True) <= 0.101


def test_generated_inputs_stay_small():
    model = open_model(graph("(float[n,c,512,2048] x) => (float[n,c,512,2048] y) { y = Pair(x, g) }", g=G))
    assert max(feed["x"].size for feed in Reference.of(model, None).cases.feeds) <= 3 * 2**22
