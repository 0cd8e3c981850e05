"""Each faster form computes what the plain one does. How much faster is for benchmarks/ to say."""

import numpy as np
import pytest
from graphs import codes, feeds, floats, graph, grid, kernels, largest_error, ops, optimized, rewrites, runs_on_integers
from hypothesis import given
from hypothesis import strategies as st

import requant
from requant import tuning
from requant.passes.choices import Choices

STEP = 0.0517
ONE_STEP = STEP * 1.001
GRIDS = {"gx": grid(0.0313, 120), "g2": grid(0.0429, 77), "gy": grid(STEP, 131), "gw": grid(0.004, 0, np.int8)}


def network(shape, body, rank=None, **constants):
    declared, result = ",".join(map(str, shape)), ",".join("?" * (rank or len(shape)))
    return graph(f"(float[{declared}] x) => (float[{result}] y) {{ a = Pair(x, gx)   {body} }}", **GRIDS | constants)


def check(model, rewrite, error=ONE_STEP, inputs=None, **options):
    result, report = optimized(model, **options)
    assert rewrite in rewrites(report)
    assert largest_error(model, result, inputs, optimized=True) <= error
    return result


@pytest.fixture
def every_alternative(monkeypatch):
    monkeypatch.setattr(Choices, "choose", lambda self, tactic, node, ways: next(w for w in ways if w != "off"))


@pytest.mark.parametrize(
    ("shape", "weight", "attributes"),
    [
        (["n", 3, 32, 64], (8, 3, 3, 3), "strides=[2,2], pads=[1,1,1,1]"),
        ([1, 3, 32, 64], (16, 3, 3, 3), "strides=[2,2], pads=[0,0,1,1]"),
        ([1, 1, 24, 48], (16, 1, 5, 7), "pads=[2,3,2,3]"),
        ([1, 8, 32, 64], (8, 1, 3, 3), "group=8, pads=[1,1,1,1]"),
        ([1, 2, 1024], (6, 2, 3), "dilations=[2], pads=[2,2]"),
    ],
)
def test_a_narrow_conv_computes_several_pixels_at_once(shape, weight, attributes):
    model = network(
        shape, f"w = Weight<axis=0>(c, gw)   p = Conv<{attributes}>(a, w, b)   r = Relu(p)   y = Pair(r, gy)",
        c=codes(*weight), b=floats(weight[0]), gw=grid(np.linspace(0.002, 0.005, weight[0]), 0, np.int8),
    )  # fmt: skip
    assert runs_on_integers(check(model, "widen-conv"))


@given(st.data())
def test_a_conv_transpose_reaches_the_integer_conv_kernel(data):
    count = data.draw(st.integers(1, 2))
    strides, kernel = (data.draw(st.lists(st.integers(1, most), min_size=count, max_size=count)) for most in (3, 5))
    kernel = [max(size, stride) for size, stride in zip(kernel, strides, strict=True)]
    pads = [data.draw(st.integers(0, size // 2)) for size in kernel * 2]
    extra = [data.draw(st.integers(0, min(stride - 1, pad))) for stride, pad in zip(strides, pads[count:], strict=True)]
    sizes = data.draw(st.sampled_from([[4, 5], ["h", "w"]]))[:count]
    model = network(
        ["n", 4, *sizes],
        f"""w = Weight(c, gw)   p = ConvTranspose<strides={strides}, pads={pads}, output_padding={extra}>(a, w, b)
        y = Pair(p, gy)""",
        c=codes(4, 15, *kernel), b=floats(15), gw=grid([0.002, 0.003, 0.004] * 5, 0, np.int8),
    )  # fmt: skip
    result = check(model, "expand-conv", inputs=[{"x": floats(2, 4, *[4, 5][:count])}])
    assert runs_on_integers(result) and "ConvTranspose" not in ops(result)


@pytest.mark.parametrize("sizes", [[5, 3], ["h", "w"]])
@pytest.mark.parametrize(
    ("attributes", "scales"),
    [('<coordinate_transformation_mode="asymmetric", nearest_mode="floor">', [2, 3]), ("", [3, 2]), ("", [1, 4])],
)
def test_upsampling_copies_codes(sizes, attributes, scales):
    model = network(["n", 4, *sizes], f"y = Resize{attributes}(a, , k)", k=np.float32([1, 1, *scales]))
    assert "Resize" not in ops(check(model, "upsample-by-copying", error=0))


@pytest.mark.parametrize(
    ("attributes", "factor"),
    [("", 1.5), ('<coordinate_transformation_mode="align_corners">', 3), ('<nearest_mode="ceil">', 2)],
)
def test_other_resizes_are_left_to_the_runtime(attributes, factor):
    model = network([1, 4, 4, 6], f"y = Resize{attributes}(a, , k)", k=np.float32([1, 1, factor, factor]))
    assert "Resize" in ops(check(model, "move-codes", error=0))


POINTWISE = {
    "average": ("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)", "QLinearConv"),
    "batch norm": ("BatchNormalization(a, signed, positive, signed, positive)", "QLinearConv"),
    "leaky relu": ("LeakyRelu<alpha=0.13>(a)", "Max"),
    "offset": ("Sub(number, a)", "QLinearAdd"),
    "negation": ("Neg(a)", "QLinearAdd"),
    "difference": ("Sub(a, other)", "QLinearAdd"),
    "concat": ("Concat<axis=1>(a, other)", "Concat"),
    "mean": ("ReduceMean(a, axes)", "QLinearGlobalAveragePool"),
    "hard swish": ("HardSwish(a)", "QLinearMul"),
}


@pytest.mark.usefixtures("every_alternative")
@pytest.mark.parametrize("name", POINTWISE)
def test_ops_between_codes_stay_on_integers(name):
    op, kernel = POINTWISE[name]
    model = network(
        [2, 16, 5, 5], f"s = Sin(x)   other = Pair(s, g2)   p = {op}   y = Pair(p, gy)",
        signed=floats(16) * (np.arange(16) > 0), positive=np.abs(floats(16)) + 0.5, number=0.77, axes=[2, 3],
    )  # fmt: skip
    result, _ = optimized(model, target="ort-x86")
    assert kernel in kernels(result) and kernels(result)["DequantizeLinear"] == 1
    assert largest_error(model, result, optimized=True) <= ONE_STEP


def test_an_average_that_often_lands_on_ties_keeps_its_own_kernel():
    model = network([1, 12, 4, 4], "p = AveragePool<kernel_shape=[2,2]>(a)   y = Pair(p, gx)")
    result, _ = optimized(model)
    assert "QLinearAveragePool" in kernels(result)


def test_silu_is_one_kernel():
    result = check(network([2, 8], "s = Sigmoid(a)   y = Mul(a, s)"), "fuse-silu", error=1e-5)
    assert set(kernels(result)) == {"QuantizeLinear", "DequantizeLinear", "QuickGelu"}


def test_a_residual_is_not_fused_into_the_slow_normalization():
    model = network([1, 4, 8], "t = Tanh(x)   s = Add(a, t)   y = LayerNormalization(s, k, k)", k=floats(8))
    assert "SkipLayerNormalization" in kernels(model)
    assert "SkipLayerNormalization" not in kernels(check(model, "unfused-norm", error=1e-5))


def test_the_scale_of_attention_scores_goes_into_the_kernel():
    model = network([2, 4, 4], "k = Pair(x, g2)   p = MatMul(a, k)   s = Div(p, root)   y = Softmax(s)", root=5.66)
    assert "Div" not in ops(check(model, "fold-scale", error=1e-6))


@pytest.mark.parametrize(
    ("dtype", "zero_point"), [(np.uint16, 0), (np.uint16, 31001), (np.uint16, 65535), (np.int16, -7)]
)
def test_every_sixteen_bit_code_is_multiplied_by_its_bytes(dtype, zero_point):
    model = network(
        [8192, 8], "w = Weight<axis=0>(c, gw)   y = Gemm<transB=1>(a, w, b)",
        gx=grid(2.0**-10, zero_point, dtype), c=codes(3, 8), gw=grid([0.5, 1, 2], 0, np.int8), b=np.float32([1, 2, 3]),
    )  # fmt: skip
    steps = np.arange(65536) + np.iinfo(dtype).min - zero_point
    inputs = [{"x": (steps * 2.0**-10).astype(np.float32).reshape(8192, 8)}]
    # With these scales float32 rounds nothing, so a single wrong byte would show.
    result = check(model, "integer-kernel", error=0, inputs=inputs, target="ort-x86-vnni")
    assert ops(result)["MatMulIntegerToFloat"] == 2


TUNABLE = network([2, 16, 5, 5], "p = HardSwish(a)   y = Pair(p, gy)")


@pytest.mark.parametrize(("ratio", "taken"), [(0.5, True), (1.0, False)])
def test_tuning_keeps_an_alternative_only_if_it_is_faster(monkeypatch, ratio, taken):
    monkeypatch.setattr(tuning, "time_interleaved", lambda sessions, feeds, seconds: [[ratio], [1.0]])
    result, report = optimized(TUNABLE, tune=True)
    assert rewrites(report)["integer-gate"] == taken
    assert "timed 1 alternatives" in next(finding.message for finding in report.findings if finding.code == "tuned")
    assert largest_error(TUNABLE, result, feeds(TUNABLE), optimized=True) <= ONE_STEP


def test_tuning_drops_an_alternative_that_does_not_verify(monkeypatch):
    from requant.backends.onnxruntime import linear_maps

    right = linear_maps.line_operands
    monkeypatch.setattr(linear_maps, "line_operands", lambda edit, x, slope, offset, y: right(edit, x, slope, 0.0, y))
    monkeypatch.setattr(tuning, "time_interleaved", lambda sessions, feeds, seconds: [[0.5], [1.0]])
    assert "integer-gate" not in rewrites(optimized(TUNABLE, tune=True)[1])


def test_only_onnx_runtime_can_be_tuned_for():
    with pytest.raises(requant.InputError, match="--tune"):
        requant.optimize(TUNABLE, target="generic", tune=True)


def test_calibration_does_not_round_the_gate_of_a_silu():
    body = "w = Weight(c, gw)   p = Conv(a, w)   s = Sigmoid(p)   m = Mul(p, s)   r = Pair(m, gy)   o = Conv(r, w)"
    model = network(
        [1, 16, 6, 6], f"{body}   y = Pair(o, gy)", c=codes(16, 16, 1, 1, low=-127, high=127), gy=grid(STEP / 4, 131)
    )
    result = check(
        model, "fuse-silu", error=STEP, samples={"x": floats(8, 1, 16, 6, 6, spread=1.5)}, allow=["calibrate"]
    )
    assert kernels(result)["QLinearConv"] == 2 and {"QLinearSigmoid", "Sigmoid"}.isdisjoint(kernels(result))
