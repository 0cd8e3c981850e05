import numpy as np
import pytest
from dialects import decibels, standard
from graphs import (
    codes,
    feeds,
    finding_codes,
    floats,
    graph,
    grid,
    largest_error,
    ops,
    optimized,
    rewrites,
    run,
    runs_on_integers,
)

import requant
from requant.execution import ort
from requant.frontend import dialects
from requant.ops.unsigned import Overflow

X, Y = "xq, g_s, g_z", "h_s, h_z"
CASES = {
    "Conv": ("2,4,6,6", "2,3,6,6", f"QLinearConv<pads=[1,1,1,1]>({X}, k, c_s, c_z, {Y}, b)"),
    "Conv last": ("2,6,6,4", "2,4,4,3", f"com.microsoft.QLinearConv<channels_last=1>({X}, k, c_s, c_z, {Y}, b)"),
    "MatMul": ("2,5,6", "2,5,3", f"QLinearMatMul({X}, m, c_s, c_z, {Y})"),
    "MatMul of two": ("2,6,6", "2,6,6", f"QLinearMatMul({X}, {X}, {Y})"),
    "Gemm": ("5,6", "5,3", f"com.microsoft.QGemm<alpha=0.5>({X}, m, c_s, c_z, b, {Y})"),
    "Gemm turned": ("6,5", "5,3", f"com.microsoft.QGemm<transA=1, transB=1>({X}, t, c_s, c_z, b, {Y})"),
    "Add": ("4,6", "4,6", f"com.microsoft.QLinearAdd({X}, row, g_s, g_z, {Y})"),
    "Mul": ("4,6", "4,6", f"com.microsoft.QLinearMul({X}, {X}, {Y})"),
    "Concat": ("4,6", "4,12", f"com.microsoft.QLinearConcat<axis=1>({Y}, {X}, xq, h_s, h_z)"),
    "Where": ("4,6", "4,6", f"com.microsoft.QLinearWhere(flags, {X}, row, h_s, h_z, {Y})"),
    "AveragePool": (
        "1,2,6,6",
        "1,2,3,3",
        f"com.microsoft.QLinearAveragePool<kernel_shape=[2,2], strides=[2,2]>({X}, {Y})",
    ),
    "AveragePool overhanging": (
        "1,2,6,5",
        "1,2,4,3",
        "com.microsoft.QLinearAveragePool<kernel_shape=[3,2], strides=[2,2], "
        f"pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>({X}, {Y})",
    ),
    "GlobalAveragePool": ("1,5,5,3", "1,1,1,3", f"com.microsoft.QLinearGlobalAveragePool<channels_last=1>({X}, {Y})"),
    "LeakyRelu": ("4,6", "4,6", f"com.microsoft.QLinearLeakyRelu<alpha=0.2>({X}, {Y})"),
    "Sigmoid": ("4,6", "4,6", f"com.microsoft.QLinearSigmoid({X}, {Y})"),
    "Softmax": ("4,6", "4,6", f"com.microsoft.QLinearSoftmax<opset=13, axis=0>({X}, p_s, p_z)"),
    "Softmax of old": ("4,2,3", "4,2,3", f"com.microsoft.QLinearSoftmax<opset=11, axis=1>({X}, p_s, p_z)"),
}


def operator(case, dtype=np.uint8):
    before, after, call = CASES[case]
    zero, out = 0 if dtype == np.int8 else 128, "p" if "Softmax" in case else "h"
    return graph(
        f"""(float[{before}] x) => (float[{after}] y) {{
            xq = QuantizeLinear(x, g_s, g_z)   yq = {call}   y = DequantizeLinear(yq, {out}_s, {out}_z) }}""",
        g=grid(0.03, zero + 3, dtype), h=grid(0.05, zero - 5, dtype), p=grid(1 / 256, zero - 128, dtype),
        c=grid([0.004, 0.006, 0.009], 0, np.int8), k=codes(3, 4, 3, 3), m=codes(6, 3), t=codes(3, 6),
        b=codes(3, low=-900, high=900, dtype=np.int32), row=codes(6, low=0, dtype=dtype), flags=codes(4, 6) > 0,
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("case", CASES)
def test_an_operator_becomes_a_float_op_between_pairs(case, dtype):
    model = operator(case, dtype)
    result, report = standard(model)
    assert case.split()[0] in ops(result) and rewrites(report)["read-operator"] == 1
    assert largest_error(model, result) <= (1 / 256 if "Softmax" in case else 0.05) * 1.01


@pytest.mark.parametrize("case", ["Conv", "Conv last", "MatMul", "Gemm"])
def test_a_layer_goes_back_to_an_integer_kernel_under_its_own_name(case):
    model = operator(case, np.int8)
    model.graph.node[1].name = "layer"
    result, report = optimized(model, target="ort-x86-vnni")
    assert runs_on_integers(result) and [(each.node, each.integer) for each in report.layers] == [("layer", True)]
    assert largest_error(model, result, optimized=True) <= 0.0501
    assert requant.verify(model, result) and requant.verify(model, model)


def integer_conv(tail):
    return graph(
        f"""(float[1,4,6,6] x) => (float[1,3,4,4] y) {{
            xq = QuantizeLinear(x, g_s, g_z)   sums = ConvInteger(xq, k, g_z)   {tail}   y = Pair(scaled, h) }}""",
        g=grid(0.03, 120), h=grid(0.05, 128), k=codes(3, 4, 3, 3), b=codes(1, 3, 1, 1, dtype=np.int32) * 30,
        one=0.03 * 0.004, each=np.reshape([0.004, 0.006, 0.009], (3, 1, 1)), shift=floats(3, 1, 1),
    )  # fmt: skip


@pytest.mark.parametrize(
    "tail",
    [
        "biased = Add(sums, b)   real = Cast<to=1>(biased)   scaled = Mul(real, one)",
        "real = Cast<to=1>(sums)   units = Mul(g_s, each)   p = Mul(units, real)   scaled = Add(p, shift)",
        "biased = Add(b, sums)   real = Cast<to=1>(biased)   p = Mul(real, g_s)   scaled = Mul(p, each)",
    ],
)
def test_the_tail_of_an_integer_product_gives_its_scales_and_bias(tail):
    model = integer_conv(tail)
    result, report = standard(model)
    assert set(ops(result)) == {"QuantizeLinear", "DequantizeLinear", "Conv"} and report.layers[0].integer
    assert largest_error(model, result) <= 0.0501


def test_a_product_in_floats_keeps_its_bias():
    model = graph(
        """(float[2,5,6] x) => (float[2,5,3] y) { xq = QuantizeLinear(x, g_s, g_z)
            y = com.microsoft.MatMulIntegerToFloat(xq, m, g_s, c_s, g_z, c_z, b) }""",
        g=grid(0.03, 120), c=grid([0.004, 0.006, 0.009], [1, 0, -2], np.int8), m=codes(6, 3), b=floats(3),
    )  # fmt: skip
    assert decibels(model, standard(model)[0]) > 60


@pytest.mark.parametrize(
    "moves",
    [
        "a, b = Split<axis=1, num_outputs=2>(xq)   moved = Concat<axis=1>(b, a)",
        "a = Pad(xq, pads)   moved = Slice(a, starts, ends)",
        "a = Cast<to=2>(xq)   moved = Transpose(a)",
        "a = Cast<to=6>(xq)   moved = Cast<to=2>(a)",
        "a = Transpose(xq)   moved = Max(a, row)",
    ],
)
def test_codes_that_are_only_moved_stay_on_their_grid(moves):
    model = graph(
        f"""(float[6,6] x) => (float[6,3] y) {{ xq = QuantizeLinear(x, g_s, g_z)   {moves}
            yq = QLinearMatMul(moved, g_s, g_z, m, c_s, c_z, g_s, g_z)   y = DequantizeLinear(yq, g_s, g_z) }}""",
        g=grid(0.03, 120), c=grid(0.004, 0, np.int8), m=codes(6, 3), pads=[1, 0, 0, 0], starts=[0], ends=[6],
        row=codes(6, low=100, high=140, dtype=np.uint8),
    )  # fmt: skip
    result, _ = standard(model)
    codes_made = {node.output[0] for node in result.graph.node if node.op_type == "QuantizeLinear"}
    assert {node.op_type for node in result.graph.node if codes_made & set(node.input)} == {"DequantizeLinear"}
    assert largest_error(model, result) <= 0.0301


def test_exact_keeps_the_operators_and_a_target_that_lacks_them_says_so():
    model = operator("Conv", np.int8)
    result, report = optimized(model, exact=True)
    assert "QLinearConv" in ops(result) and "unsupported-op" not in finding_codes(report) and report.layers[0].integer
    _, report = optimized(model, target="tensorrt", exact=True, verify=False)
    (finding,) = (each for each in report.findings if each.code == "unsupported-op")
    assert finding.severity == "error" and "QLinearConv" in finding.message and "--exact" in finding.help
    assert "unsupported-op" not in finding_codes(standard(model, target="tensorrt")[1])


def test_sums_that_stay_integers_are_an_error_where_no_kernel_makes_them():
    model = graph("(uint8[2,6] x) => (int32[2,3] y) { y = MatMulInteger(x, m) }", m=codes(6, 3))
    spelled, _ = optimized(model, target="tensorrt")
    feed = {"x": codes(2, 6, low=0, high=255, dtype=np.uint8)}
    assert "MatMulInteger" not in ops(spelled) and largest_error(model, spelled, [feed]) == 0
    _, report = optimized(model, target="rknn", verify=False)
    (finding,) = (each for each in report.findings if each.code == "unsupported-op")
    assert "MatMulInteger" in finding.message and finding.notes == ("its sums stay integers",)


def test_an_op_that_onnx_runtime_refuses_is_verified_by_its_spelling():
    model = graph(
        """(uint8[6] x) => (uint8[6] y) { y = com.microsoft.QLinearAdd(x, s, "", x, s, "", twice) }""",
        s=0.25,
        twice=0.5,
    )
    result, report = standard(model)
    assert "is the reference" in report.verification.notes[0]
    np.testing.assert_array_equal(run(result, [{"x": (x := np.uint8([0, 1, 2, 99, 254, 255]))}])[0][0], x)


def test_a_wrong_reading_fails_verification(monkeypatch):
    monkeypatch.setattr(dialects.operators, "_integer_bias", lambda at, node: None)
    with pytest.raises(requant.VerificationError, match="is off by"):
        requant.optimize(operator("Conv"), target="generic")


def test_a_bias_that_makes_the_kernel_wrap_is_read_as_it_is_meant():
    model = graph(
        f"""(float[1,8,6,6] x) => (float[1,2,4,4] y) {{ xq = QuantizeLinear(x, g_s, g_z)
            yq = QLinearConv({X}, k, c_s, c_z, {Y}, b)   y = DequantizeLinear(yq, h_s, h_z) }}""",
        g=grid(0.03, 128), h=grid(0.05, 128), c=grid([0.004, 2e-8], 0, np.int8), k=codes(2, 8, 3, 3),
        b=np.int32([10, -(2**31) + 100]),
    )  # fmt: skip
    result, report = optimized(model)
    assert "accumulator-overflow" in finding_codes(report)
    np.testing.assert_allclose(run(result, feeds(model, 1), optimized=True)[0][0][0, 1], -1.3, atol=0.01)


@pytest.mark.parametrize("case", ["Conv", "MatMul", "Gemm"])
def test_the_reference_has_the_same_products_on_a_cpu_that_saturates(case, monkeypatch):
    model, unsigned = operator(case), []
    monkeypatch.setattr(ort, "host_overflow", lambda: Overflow.SATURATION)
    monkeypatch.setattr("requant.ops.unsigned.SAFE_CODE", 0)
    unsign = ort.unsign_weights
    monkeypatch.setattr(ort, "unsign_weights", lambda edit, node: unsigned.append(unsign(edit, node)))
    assert largest_error(model, standard(model)[0]) <= 0.0501 and unsigned


@pytest.mark.falls_back
def test_after_a_wrong_reading_the_user_gets_the_input_if_the_target_takes_it(monkeypatch):
    monkeypatch.setattr(dialects.operators, "_integer_bias", lambda at, node: None)
    result, report = optimized(model := operator("Conv"), target="generic")
    assert largest_error(model, result) == 0 and "fell-back" in finding_codes(report)
    with pytest.raises(requant.VerificationError, match="verification failed"):
        requant.optimize(model, "tensorrt")
