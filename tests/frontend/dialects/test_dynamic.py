import numpy as np
import onnx
import pytest
from dialects import decibels, standard
from graphs import codes, finding_codes, floats, graph, grid, kernels, ops, optimized, rewrites, run, runs_on_integers

import requant

SAMPLES = {"x": floats(8, 1, 8, 10, 10)}


def network(reach=60):
    """As ONNX Runtime's `quantize_dynamic` writes a Conv and a MatMul."""
    return graph(
        """(float[1,8,10,10] x) => (float[1,8,8,5] y) {
            q, s, z = DynamicQuantizeLinear(x)   units = Mul(s, w_s)   sums = ConvInteger(q, k, z, w_z)
            real = Cast<to=1>(sums)   scaled = Mul(real, units)   biased = Add(scaled, b)   r = Relu(biased)
            q2, s2, z2 = DynamicQuantizeLinear(r)   units2 = Mul(s2, c_s)   sums2 = MatMulInteger(q2, m, z2, c_z)
            real2 = Cast<to=1>(sums2)   y = Mul(real2, units2) }""",
        w=grid(0.004, 0, np.int8), k=codes(8, 8, 3, 3), b=floats(8, 1, 1, spread=0.1),
        c=grid(np.linspace(0.01, 0.02, 5), 0, np.int8), m=codes(8, 5, low=-reach, high=reach),
    )  # fmt: skip


def test_without_samples_it_stays_dynamic_and_the_slow_conv_is_named():
    result, report = optimized(model := network())
    assert ops(result) == ops(model) and "dynamic-conv" in finding_codes(report)
    layers = [(layer.op, layer.integer) for layer in report.layers]
    assert layers == [("ConvInteger", True), ("MatMulInteger", True)]
    assert [(layer.op, layer.integer) for layer in requant.inspect(result).layers] == layers


def test_with_samples_the_conv_becomes_static_and_the_matmul_stays_dynamic():
    result, report = optimized(model := network(), samples=SAMPLES, allow=["calibrate"])
    assert {"QLinearConv", "DynamicQuantizeMatMul"} <= set(kernels(result)) and runs_on_integers(result)
    assert rewrites(report)["drop-dynamic"] == 1 and "dynamic-conv" not in finding_codes(report)
    assert decibels(model, result, optimized=True) > 28 and requant.verify(model, result, SAMPLES)


def test_standard_ops_round_on_the_same_measured_scales():
    result, report = standard(model := network())
    assert decibels(model, result) > 60 and "drop-dynamic" not in rewrites(report)
    assert requant.verify(model, result)


@pytest.mark.parametrize("samples", [None, SAMPLES])
def test_a_target_with_fixed_scales_gets_none_that_is_measured(samples):
    result, report = standard(model := network(), target="tensorrt", samples=samples, allow=["calibrate"])
    assert rewrites(report)["drop-dynamic"] == 2 and "ReduceMax" not in ops(result)
    assert [layer.integer for layer in report.layers] == [samples is not None] * 2
    assert decibels(model, result) > 25


@pytest.mark.cpu_kernels
def test_weights_that_may_saturate_without_vnni_become_unsigned():
    result, report = optimized(model := network(reach=127), target="ort-x86")
    assert rewrites(report)["avoid-saturation"] == 1 and "MatMulInteger" in ops(result)
    assert decibels(standard(model)[0], result) > 60
    assert "avoid-saturation" not in rewrites(optimized(network(), target="ort-x86")[1])


def test_the_fused_matmul_is_kept_or_spelled():
    model = graph(
        "(float[N,4,8] x) => (float[N,4,5] y) { y = com.microsoft.DynamicQuantizeMatMul(x, m, c_s, c_z, b) }",
        c=grid(np.linspace(0.01, 0.02, 5), [1, 0, 2, 0, -3], np.int8), m=codes(8, 5), b=floats(5),
    )  # fmt: skip
    assert ops(optimized(model)[0]) == ops(model)
    assert decibels(model, standard(model)[0]) > 100


@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
@pytest.mark.parametrize("by_row", [False, True])
def test_a_dynamic_lstm_becomes_an_lstm_with_stored_weights(direction, count, by_row):
    scales = np.abs(floats(count, *[16] * by_row, spread=0.002)) + 0.005
    model = graph(
        f"""(float[5,2,6] x) => (float[5,{count},2,4] y, float[{count},2,4] last) {{
            y, last = com.microsoft.DynamicQuantizeLSTM<hidden_size=4, direction="{direction}">(
                x, w, r, b, "", "", "", "", g_s, g_z, g_s, g_z) }}""",
        w=codes(count, 6, 16), r=codes(count, 4, 16, seed=1), b=floats(count, 32, spread=0.2),
        g=grid(scales, 0, np.int8),
    )  # fmt: skip
    assert ops(optimized(model)[0]) == ops(model)
    result, _ = standard(model)
    assert ops(result)["LSTM"] == 1 and ops(result)["DequantizeLinear"] == 2 and decibels(model, result) > 35


def test_regrid_takes_the_zero_point_off_unsigned_conv_weights():
    k = codes(4, 8, 3, 3, low=40, high=140, dtype=np.uint8)
    k[0, 0, 0, 0] = 255
    model = graph(
        "(float[1,8,10,10] x) => (float[1,4,8,8] y) {"
        "a = Pair(x, g)   w = Weight(k, h)   c = Conv(a, w)   y = Pair(c, g) }",
        g=grid(0.03, 128), k=k, h=grid(0.002, 90),
    )  # fmt: skip
    assert "regrid" in {each.name for each in optimized(model, target="ort-x86-vnni")[1].withheld}
    result, report = optimized(model, target="ort-x86-vnni", allow=["regrid"])
    zero_points = [
        onnx.numpy_helper.to_array(t)
        for t in result.graph.initializer
        if t.data_type == onnx.TensorProto.INT8 and len(t.dims) < 2
    ]
    assert rewrites(report)["regrid"] == 1 and zero_points and not np.any(zero_points)
    (want,), (got,) = (run(each, [{"x": SAMPLES["x"][0]}])[0] for each in (model, result))
    assert np.abs(want - got)[:, 1:].max() == 0 and np.abs(want - got).max() < 0.061
