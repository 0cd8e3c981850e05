"""Graphs that ONNX Runtime's optimizer would spoil if they were passed on as they are."""

import ml_dtypes
import numpy as np
import pytest
from graphs import feeds, finding_codes, graph, grid, kernels, largest_error, ops, optimized


@pytest.mark.parametrize(
    ("attributes", "on_integers"),
    [
        ("dilations=[1,1]", True),
        ("dilations=[2,2]", False),
        ("strides=[2,2], ceil_mode=1, count_include_pad=1", True),
        ("strides=[2,2], ceil_mode=1, count_include_pad=1, pads=[1,1,1,1]", False),
        ("strides=[2,2], ceil_mode=1, count_include_pad=1, pads=[1,1,0,0]", True),
    ],
)
def test_an_average_pool_is_fused_only_where_the_kernel_is_right(attributes, on_integers):
    text = f"""(float[1,3,6,6] x) => (float[1,3,H,W] y) {{
        a = Pair(x, g) t = AveragePool<kernel_shape=[3,3], {attributes}>(a) y = Pair(t, h)
    }}"""
    model = graph(text, g=grid(0.03, 128), h=grid(0.011, 128))
    result, _ = optimized(model)
    assert bool(kernels(result)["QLinearAveragePool"]) == on_integers
    assert largest_error(model, result, optimized=True) <= 0.0111


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("op", ["Dropout(a)", "Add(zero, a)", "Sub(a, zero)", "Mul(a, one)"])
def test_unequal_pairs_stay_apart_around_an_op_that_does_nothing(op, dtype):
    text = f"(float[4,8] x) => (float[4,8] y) {{ a = Pair(x, g) t = {op} b = Pair(t, h) y = Neg(b) }}"
    model = graph(text, g=grid(0.5, 128, dtype), h=grid(0.007, 100, dtype), zero=0.0, one=1.0)
    assert largest_error(model, optimized(model)[0], optimized=True) == 0


def test_a_clip_of_codes_keeps_sharing_their_quantizer():
    text = """(float[4,8] x) => (float[4,8] y, float[4,8] v, float[4,8] copy) {
        a = Pair(x, g) y = Sin(a) v = Relu(a) copy = Identity(v)
    }"""
    model = graph(text, g=grid(0.03, 128))
    once, _ = optimized(model)
    twice, _ = optimized(once)
    assert ops(twice) == ops(once)
    assert ops(twice)["QuantizeLinear"] == 1
    assert largest_error(model, twice, optimized=True) == 0


@pytest.mark.parametrize(
    "clamp",
    ["r = Relu(c)", "r = Clip(c, low, high)", "t = Relu(c)   r = MaxPool<kernel_shape=[2,2]>(t)"],
    ids=["relu", "clip", "relu and pool"],
)
def test_a_clamp_before_a_float8_pair_is_kept(clamp):
    model = graph(
        f"(float[1,4,6,6] x) => (float[1,4,?,?] y) {{ c = Sin(x)   {clamp}   y = Pair(r, g) }}",
        g=grid(0.01, 0, ml_dtypes.float8_e4m3fn), low=0.0, high=0.5,
    )  # fmt: skip
    result, report = optimized(model)
    assert largest_error(model, result, optimized=True) == 0 and "runtime-differs" not in finding_codes(report)


@pytest.mark.parametrize(
    ("first", "pooled"), [("b = Pair(x, g)", False), ("c = MaxPool<kernel_shape=[1,1]>(x)   b = Pair(c, g)", True)]
)
def test_a_mean_becomes_a_pool_only_where_its_image_cannot_be_empty(first, pooled):
    model = graph(
        f"(float[1,8,4,t] x) => (float[1,8,1,1] y) {{ {first}   m = ReduceMean(b, axes)   y = Pair(m, g) }}",
        g=grid(0.03, 128), axes=[2, 3],
    )  # fmt: skip
    result, _ = optimized(model)
    assert ("QLinearGlobalAveragePool" in kernels(result)) == pooled
    empty = [] if pooled else [{"x": np.zeros((1, 8, 4, 0), np.float32)}]
    assert largest_error(model, result, [*feeds(model), *empty], optimized=True) <= 0.0301
