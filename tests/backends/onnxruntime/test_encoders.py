"""The float steps between an encoder's integer products, and the kernels for those products."""

import math

import numpy as np
import onnx
import pytest
import transformer_cases
from graphs import codes, feeds, floats, graph, grid, kernels, largest_error, ops, optimized, rewrites, run

import requant
from requant.backends.onnxruntime import attention_tiles

STEP = 0.0517
ONE_FLIP = STEP * 60 * 0.004 + 1e-5  # one code, times the largest weight, summed in float32
CONSTANTS = {
    "gx": grid(0.0313, 120),
    "gy": grid(STEP, 131),
    "gw": grid(0.004, 0, np.int8),
    "c": codes(32, 32),
    "half": 0.5,
    "one": 1.0,
    "three": 3.0,
    "root": math.sqrt(2),
    "cubic": 0.044715,
    "slope": math.sqrt(2 / math.pi),
}
PROJECTION = "r = Pair(g, gy)   w = Weight(c, gw)   y = MatMul(r, w)"
ERF = "s = Div(x, root)   e = Erf(s)   u = Add(e, one)"
TANH = "p = Pow(x, three)   m = Mul(p, cubic)   a = Add(x, m)   s = Mul(a, slope)   e = Tanh(s)   u = Add(e, one)"


def encoder(body, shape="1,32,32", opset=21, **constants):
    return graph(f"(float[{shape}] x) => (float[?,?,?] y) {{ {body} }}", opset, **CONSTANTS | constants)


@pytest.mark.parametrize(("gate", "kernel"), [(ERF, "Gelu"), (TANH, "FastGelu")])
@pytest.mark.parametrize("product", ["d = Mul(x, u)   g = Mul(d, half)", "d = Mul(x, half)   g = Mul(d, u)"])
def test_gelu_is_one_kernel(gate, kernel, product):
    model = encoder(f"{gate}   {product}   {PROJECTION}")
    result, report = optimized(model)
    assert "fuse-gelu" in rewrites(report) and kernel in kernels(result)
    assert {"Erf", "Tanh", "Mul"}.isdisjoint(kernels(result))
    assert largest_error(model, result, optimized=True) <= ONE_FLIP


def test_another_cubic_is_not_taken_for_gelu():
    model = encoder(f"{TANH}   d = Mul(x, u)   g = Mul(d, half)   {PROJECTION}", cubic=0.05)
    assert "fuse-gelu" not in rewrites(optimized(model)[1])


SMOOTHING = np.linspace(0.5, 2, 32)


@pytest.mark.parametrize(
    "source",
    ["n = LayerNormalization(x, gain, b)", "a = Pair(x, gx)   v = Weight(c, gw)   p = MatMul(a, v)   n = Add(p, b)"],
)
@pytest.mark.parametrize("shared", [False, True])
def test_a_factor_for_each_channel_moves_into_the_constants_before_it(source, shared):
    rest = "g = Mul(n, f)   r = Pair(g, gy)   w = Weight(c, gw)   o = MatMul(r, w)"
    end = "y = Add(o, n)" if shared else "y = Identity(o)"
    model = encoder(f"{source}   {rest}   {end}", gain=floats(32), b=floats(32, seed=1), f=SMOOTHING)
    result, _ = optimized(model)
    assert ("Mul" in ops(result)) == shared
    assert largest_error(model, result, optimized=True) <= ONE_FLIP


@pytest.mark.parametrize(("axis", "unflattened"), [(2, True), (1, False)])
def test_an_old_softmax_over_the_last_axis_needs_no_flatten(axis, unflattened):
    model = encoder(f"g = Softmax<axis={axis}>(x)   {PROJECTION}", "n,5,32", 11)
    onnx.checker.check_model(model)
    result, report = optimized(model)
    assert unflattened or "unflatten-softmax" not in rewrites(report)
    assert ("Flatten" not in ops(result)) == unflattened
    assert largest_error(model, result, optimized=True) < 1e-5


@pytest.mark.parametrize(("batch", "rows", "as_bias"), [(1, 1, True), (2, 1, False), (1, 6, False)])
def test_only_a_mask_of_one_row_becomes_a_bias(batch, rows, as_bias):
    model = graph(
        f"""(float[{batch},2,6,8] q, float[{batch},2,8,6] k, float[{batch},1,{rows},6] mask) => (float[?,?,?,?] y) {{
            a = Pair(q, gx)   b = Pair(k, gy)   s = MatMul(a, b)   m = Add(s, mask)   y = Softmax(m) }}""",
        **CONSTANTS,
    )
    result, report = optimized(model)
    assert ("mask-as-bias" in rewrites(report)) == ("Add" not in ops(result)) == as_bias
    assert largest_error(model, result, optimized=True) < 1e-5


@pytest.mark.parametrize(("shape", "kernel"), [("2,32,32", "QLinearConv"), ("2,n,32", "QLinearMatMul")])
def test_a_product_of_many_rows_takes_the_conv_kernel(shape, kernel):
    model = encoder("a = Pair(x, gx)   w = Weight(c, gw)   p = MatMul(a, w)   y = Pair(p, gy)", shape)
    result, _ = optimized(model, target="ort-x86-vnni")
    assert kernel in ops(result)
    assert largest_error(model, result, optimized=True) <= STEP * 1.001


@pytest.mark.parametrize(("target", "signed"), [("ort-x86-vnni", True), ("ort-x86", False)])
def test_two_activations_are_multiplied_as_uint8_and_int8_where_that_cannot_saturate(target, signed):
    model = graph(
        """(float[2,64,8] q, float[2,8,64] k) => (float[?,?,?] y) {
            a = Pair(q, gx)   b = Pair(k, gk)   y = MatMul(a, b) }""",
        gx=CONSTANTS["gx"],
        gk=grid(0.1, 128),  # so coarse that no sum saturates on the CPU of this test
    )
    result, _ = optimized(model, target=target)
    assert any(tensor.data_type == onnx.TensorProto.INT8 for tensor in result.graph.initializer) == signed
    assert largest_error(model, result, optimized=True) < 1e-4


@pytest.mark.parametrize("heads", [1, 3, 40])
@pytest.mark.parametrize(
    "scores",
    [
        "p = Pair(s, gy)   e = Softmax(p)   r = Pair(e, gp)",
        "m = Add(s, bias)   r = Softmax(m)",
        "m = Add(s, row)   e = Softmax(m)   r = Pair(e, gp)",
    ],
)
def test_long_attention_runs_in_tiles(heads, scores, monkeypatch):
    text = f"""(float[2,{heads},11,8] x, float[2,{heads},8,9] k, float[2,{heads},9,8] v) => (float[?,?,?,?] y) {{
        a = Pair(x, gx)   b = Pair(k, gx)   c = Pair(v, gx)   s = MatMul(a, b)   {scores}   o = MatMul(r, c)
        y = Pair(o, gy) }}"""
    masks = {"bias": floats(heads, 11, 9), "row": floats(2, 1, 1, 9), "gp": grid(1 / 255)}
    model = graph(text, gx=CONSTANTS["gx"], gy=CONSTANTS["gy"], **masks)
    whole, _ = optimized(model)
    monkeypatch.setattr(attention_tiles, "_TILE", 50)
    tiled, report = optimized(model)
    assert "tile-attention" in rewrites(report) and ops(whole)["Softmax"] == 1 < ops(tiled)["Softmax"] <= 32
    inputs = feeds(model)
    np.testing.assert_array_equal(run(tiled, inputs, optimized=True), run(whole, inputs, optimized=True))


def test_no_calibration_is_advised_for_attention_that_it_would_leave_in_float():
    plain = requant.optimize(transformer_cases.encoder(), verify=False).report
    given = {"samples": [transformer_cases.sentences(2, 9)], "allow": ["calibrate"]}
    calibrated = requant.optimize(transformer_cases.encoder(), verify=False, **given).report
    assert [layer.integer for layer in plain.layers] == [layer.integer for layer in calibrated.layers]
    assert [finding.help for finding in plain.findings if finding.code == "no-input-grid"] == ["", ""]
