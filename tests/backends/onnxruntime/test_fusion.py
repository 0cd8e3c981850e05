"""Dialects that ONNX Runtime leaves in float, or fuses wrongly, come out on integers and right."""

import ml_dtypes
import numpy as np
import pytest
from graphs import (
    codes,
    finding_codes,
    floats,
    graph,
    grid,
    kernels,
    largest_error,
    ops,
    optimized,
    rewrites,
    runs_on_integers,
)

STEP = 0.05
ONE_STEP = STEP * 1.001
CONSTANTS = {
    "gx": grid(0.03, 128),
    "sx": grid(0.03, 0, np.int8),
    "gy": grid(STEP, 128),
    "sy": grid(STEP, 0, np.int8),
    "relu": grid(STEP, 0),
    "gw": grid(0.004, 0, np.int8),
    "c": codes(4, 4, 1, 1),
    "b": floats(4),
}
CONV = "a = Pair(x, gx)   w = Weight(c, gw)   p = Conv(a, w, b)"


def image(body, opset=21, rank=4, **constants):
    return graph(
        f"(float[n,4,6,6] x) => (float[{','.join('?' * rank)}] y) {{ {body} }}", opset, **CONSTANTS | constants
    )


def channels(*values):
    return np.float32(values).reshape(1, 4, 1, 1)


FULL_RANGE = np.int8([[-128, 5, 9, 127]] * 4).reshape(4, 4, 1, 1)
FUSIBLE = {
    "int8 with two readers": image("""a = Pair(x, sx)   w = Weight(c, gw)   p = Conv(a, w)   q = Conv(a, w, b)
        r = Pair(p, sy)   s = Pair(q, sy)   y = Concat<axis=1>(r, s)"""),
    "twin pairs": image(f"{CONV}   r = Pair(p, gy)   s = Pair(p, gy)   y = Concat<axis=1>(r, s)"),
    "float weight behind a pair": image(
        "a = Pair(x, sx)   w = Pair(f, gw)   p = Conv(a, w, b)   y = Pair(p, sy)", 11, f=floats(4, 4, 1, 1, spread=0.1)
    ),
    "opset 10": image(f"{CONV}   r = Clip<min=0.0, max=6.0>(p)   y = Pair(r, relu)", 10),
    "narrow weights": image(
        """a = Pair(x, gx)   q = QuantizeLinear(f, gw_s, gw_z)   n = Clip(q, low, high)   w = Weight(n, gw)
        p = Conv(a, w)   y = Pair(p, gy)""",
        f=floats(4, 4, 1, 1, spread=0.1), low=np.int8(-7), high=np.int8(7),
    ),
    "narrow activations": image(
        f"{CONV}   q = QuantizeLinear(p, sy_s, sy_z)   n = Clip(q, low, high)   y = Weight(n, sy)",
        low=np.int8(-7), high=np.int8(7),
    ),
    "int4 weights": image(
        f"{CONV}   y = Pair(p, gy)",
        c=codes(4, 4, 1, 1, low=-8, high=7, dtype=ml_dtypes.int4), gw=grid(0.03, 0, ml_dtypes.int4),
    ),
    "contrib nodes": image("""q = com.microsoft.QuantizeLinear(x, sx_s, sx_z)
        a = com.microsoft.DequantizeLinear(q, sx_s, sx_z)   w = com.microsoft.DequantizeLinear(c, gw_s)
        p = Conv(a, w, b)   y = Pair(p, sy)""", 13),
    "transposed and reshaped weight": image(
        """a = Pair(x, gx)   v = Weight<axis=1>(m, gm)   t = Transpose(v)   w = Reshape(t, shape)
        p = Conv(a, w)   y = Pair(p, gy)""",
        m=codes(4, 4), gm=grid([0.002, 0.003, 0.004, 0.005], 0, np.int8), shape=[4, 4, 1, 1],
    ),
    "weight times a constant": image(
        "a = Pair(x, gx)   v = Weight(c, gw)   w = Mul(v, k)   p = Conv(a, w)   y = Pair(p, gy)",
        k=channels(1, -2, 0.3, 0).reshape(4, 1, 1, 1),
    ),
    "batch norm": image(
        f"{CONV}   n = BatchNormalization(p, gamma, b, b, variance)   y = Pair(n, gy)",
        c=FULL_RANGE, gamma=np.float32([1.2, -0.7, 0, 0.5]), variance=np.float32([0.5, 1, 1, 2]),
    ),
    "scale ops": image(
        f"{CONV}   m = Mul(k, p)   s = Sub(k, m)   d = Div(s, two)   y = Pair(d, gy)",
        k=channels(2, -1.5, 0, 1), two=2.0,
    ),
    "relu before a symmetric grid": image(f"{CONV}   r = Relu(p)   y = Pair(r, sy)"),
    "relu6 inside the grid": image(f"{CONV}   r = Clip(p, low, high)   y = Pair(r, gy)", low=0.0, high=0.62),
    "grid after pooling": image(
        f"{CONV}   r = Relu(p)   m = MaxPool<kernel_shape=[2,2]>(r)   f = Flatten(m)   y = Pair(f, relu)", rank=2
    ),
    "zero points by channel": image(
        "a = Pair(x, gx)   w = Weight<axis=0>(c, gw)   p = Conv(a, w, b)   y = Pair(p, gy)",
        gw=grid([0.004] * 4, [-20, 0, 30, 5], np.int8),
    ),
    "zero points at both ends": image(
        "a = Pair(x, gx)   w = Weight<axis=0>(c, gw)   p = Conv(a, w, b)   y = Pair(p, gy)",
        c=FULL_RANGE, gw=grid([0.002] * 4, [-128, 127, 30, 0], np.int8),
    ),
    "constant on the left": image(
        "a = Pair(x, sx)   w = Weight(m, gw)   p = MatMul(w, a)   y = Pair(p, sy)", m=codes(5, 6)
    ),
    "padding": image(
        "a = Pair(x, gx)   z = Pad(a, pads)   v = Pair(z, gx)   w = Weight(c, gw)   p = Conv(v, w)   y = Pair(p, gy)",
        pads=[0, 0, 0, 1, 0, 0, 2, 0], c=codes(4, 4, 2, 2),
    ),
    "movement on codes": image("""q = QuantizeLinear(x, sx_s, sx_z)   t = Transpose<perm=[0,1,3,2]>(q)
        a = Weight(t, sx)   w = Weight(c, gw)   p = Conv(a, w)   y = Pair(p, sy)"""),
}  # fmt: skip


@pytest.mark.parametrize("name", FUSIBLE)
@pytest.mark.parametrize("target", ["ort-x86", "ort-cpu"])
def test_layers_reach_integer_kernels(name, target):
    result, report = optimized(FUSIBLE[name], target=target)
    assert runs_on_integers(result) and all(layer.integer for layer in report.layers)
    assert not {"BatchNormalization", "Pad", "Mul", "Relu"} & set(ops(result))
    assert largest_error(FUSIBLE[name], result, optimized=True) <= ONE_STEP


@pytest.mark.parametrize("name", FUSIBLE)
def test_exact_keeps_every_bit_and_is_never_fused_wrongly(name):
    result, report = optimized(FUSIBLE[name], exact=True)
    assert {rewrite.fidelity for rewrite in report.rewrites} <= {"exact"}
    assert largest_error(FUSIBLE[name], result) == 0
    assert largest_error(FUSIBLE[name], result, optimized=True) <= ONE_STEP


def test_a_residual_conv_gets_the_range_that_the_next_grid_can_see():
    model = image(f"{CONV}   s = Add(p, a)   r = Relu(s)   y = Pair(r, sy)", b=np.float32([9, -9, 0, 3]))
    result, report = optimized(model)
    assert rewrites(report)["derive-grid"] == 1
    assert kernels(result)["QLinearAdd"] == 1 and runs_on_integers(result)
    assert largest_error(model, result, optimized=True) <= 2 * ONE_STEP


def test_a_conv_whose_range_nothing_bounds_stays_float_and_says_why():
    model = image(f"{CONV}   y = Exp(p)")
    result, report = optimized(model)
    assert [layer.cause for layer in report.layers] == ["no-output-grid"]
    assert [rewrite.allow for rewrite in report.withheld] == ["calibrate"]
    assert largest_error(model, result, optimized=True) < 1e-4


def test_scales_on_the_reduced_axis_are_kept_from_fusing():
    model = image(f"{CONV}   y = Pair(p, gy)", gw=grid([0.002, 0.02, 0.004, 0.01], 0, np.int8))
    result, report = optimized(model)
    assert "scales-on-reduced-axis" in finding_codes(report)
    assert largest_error(model, result, optimized=True) <= ONE_STEP


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("op", ["Conv", "Gemm", "MatMul"])
def test_float_weights_are_not_rounded_behind_the_users_back(op, dtype):
    weight = np.float32([[100, 0.3], [0.3, 100]])
    shape = [3, 2, 1, 1] if op == "Conv" else [3, 2]
    model = graph(
        f"(float{shape} x) => (float{shape} y) {{ a = Pair(x, gx)  p = {op}(a, w)  s = Add(p, b)  y = Pair(s, gy) }}",
        gx=grid(0.1, 0, dtype), gy=grid(STEP, 0, dtype), w=weight.reshape(2, *shape[1:]), b=np.float32([0.1]),
    )  # fmt: skip
    result, report = optimized(model)
    inputs = [{"x": np.float32([[0, 10]] * 3).reshape(shape)}]
    assert "float-weights" in finding_codes(report)
    assert largest_error(model, result, inputs, optimized=True) == 0


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16])
@pytest.mark.parametrize("between", ["Identity", "Transpose", "MaxPool<kernel_shape=[1,1]>"])
def test_unequal_pairs_in_a_row_stay_two(dtype, between):
    model = image(
        f"a = Pair(x, coarse)   t = {between}(a)   f = Pair(t, fine)   y = Sin(f)",
        coarse=grid(1, 0, dtype), fine=grid(0.007, 0, dtype),
    )  # fmt: skip
    result, _ = optimized(model)
    assert largest_error(model, result, optimized=True) < 1e-6


@pytest.mark.parametrize("op", ["AveragePool<kernel_shape=[2,2]>(a)", "Sigmoid(a)", "Add(a, a)"])
def test_a_per_axis_grid_is_kept_from_kernels_that_refuse_it(op):
    model = image(f"a = Pair(x, gx)   p = {op}   y = Pair(p, g)", g=grid([0.02, 0.03, 0.04, STEP], 128))
    result, report = optimized(model)
    assert "keep-in-float" in rewrites(report)
    assert largest_error(model, result, optimized=True) <= ONE_STEP


def test_a_float16_model_reaches_integer_kernels():
    model = graph(
        f"(float16[n,4,6,6] x) => (float16[n,4,6,6] y) {{ {CONV}   r = Relu(p)   q = Pair(r, gy)   y = Sin(q) }}",
        gx=grid(np.float16(0.03), 0, np.int8), gy=grid(np.float16(STEP), 0, np.int8),
        gw=grid(np.float16(0.004), 0, np.int8), c=codes(4, 4, 1, 1), b=floats(4).astype(np.float16),
    )  # fmt: skip
    result, _ = optimized(model)
    assert runs_on_integers(result)
    assert largest_error(model, result, optimized=True) <= STEP + 1e-3


def test_a_negative_scale_does_not_reverse_comparisons():
    model = image(
        "a = Pair(x, g)   m = MaxPool<kernel_shape=[2,2]>(a)   r = Relu(m)   y = Pair(r, g)", g=grid(-0.03, 90)
    )
    result, report = optimized(model)
    assert rewrites(report)["positive-scale"] == 2
    assert largest_error(model, result, optimized=True) == 0


def test_integer_inputs_and_outputs_keep_their_type():
    model = graph(
        """(int8[1,4,6,6] x) => (int8[1,4,6,6] y) {
            a = Weight(x, sx)   w = Weight(c, gw)   p = Conv(a, w, b)   y = QuantizeLinear(p, sy_s, sy_z) }""",
        **CONSTANTS,
    )
    result, _ = optimized(model)
    assert runs_on_integers(result)
    assert largest_error(model, result, [{"x": codes(1, 4, 6, 6, low=-128, high=127)}], optimized=True) <= 1


def test_a_matmul_keeps_its_float_output_and_bias():
    model = graph(
        """(float[2,n,8] x) => (float[2,n,3] y) {
            a = Pair(x, sx)   w = Weight(m, gm)   p = MatMul(a, w)   s = Add(row, p)   y = Tanh(s) }""",
        sx=CONSTANTS["sx"], m=codes(8, 3), gm=grid([0.002, 0.004, 0.008], 0, np.int8), row=floats(3),
    )  # fmt: skip
    result, _ = optimized(model)
    assert set(ops(result)) == {"QuantizeLinear", "MatMulIntegerToFloat", "Tanh"}
    assert largest_error(model, result, optimized=True) < 1e-5


def test_a_float_input_is_not_rounded_for_integer_weights():
    model = graph(
        "(float[3,64] x) => (float[3,2] y) { w = Weight(m, gm)   y = MatMul(x, w) }",
        m=codes(64, 2), gm=grid([0.01, 0.03], 0, np.int8),
    )  # fmt: skip
    result, report = optimized(model)
    assert "no-input-grid" in finding_codes(report)
    assert largest_error(model, result, optimized=True) < 1e-4


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_blocks_stay_packed(dtype):
    model = graph(
        "(float[3,80] x) => (float[3,5] y) { w = Weight<axis=0, block_size=32>(m, gm)   y = MatMul(x, w) }",
        m=codes(80, 5, low=0, high=7, dtype=dtype),
        gm=grid(np.abs(floats(3, 5)) / 9, codes(3, 5, low=0, high=7), dtype),
    )  # fmt: skip
    result, _ = optimized(model)
    assert set(ops(result)) == {"MatMulNBits"}
    assert largest_error(model, result, optimized=True) < 1e-4


@pytest.mark.parametrize(
    ("attributes", "scales"),
    [
        ("", ()),
        ("<axis=0>", (20,)),
        ("<axis=1>", (8,)),
        ("<axis=1, block_size=4>", (20, 2)),
        ("<axis=0, block_size=8>", (3, 8)),
    ],
)
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.uint4])
def test_embeddings_are_gathered_before_they_are_dequantized(attributes, scales, dtype):
    model = graph(
        f"(int64[2,3] ids) => (float[2,3,8] y) {{ t = Weight{attributes}(table, g)   y = Gather(t, ids) }}",
        table=codes(20, 8, low=0, high=15, dtype=dtype),
        g=grid(np.abs(floats(*scales)), codes(*scales, low=0, high=3), dtype),
    )  # fmt: skip
    result, report = optimized(model)
    assert rewrites(report)["gather-codes"] == 1 and "dequantize-ahead" not in rewrites(report)
    assert largest_error(model, result, [{"ids": np.int64([[0, 19, 7], [-1, 8, 8]])}], optimized=True) == 0
