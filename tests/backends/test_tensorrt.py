"""The rules of TensorRT's parser are met where a rewrite can, and the result is refused where none can."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid, largest_error, ops, optimized

import requant

U4, S4 = ml_dtypes.uint4, ml_dtypes.int4
SCALES = np.random.default_rng(0).uniform(0.05, 0.1, (2, 16))


def limits(report):
    return " ".join(note for finding in report.findings if finding.code == "target-limit" for note in finding.notes)


def blocked(dtype, low, high, zero):
    text = "(float[3,128] x) => (float[3,16] y) { w = Weight<axis=0, block_size=64>(c, g) y = MatMul(x, w) }"
    return graph(text, c=codes(128, 16, low=low, high=high, dtype=dtype), g=grid(SCALES, zero, dtype))


def weight_of(model):
    """Its type and block size, if it has no zero point."""
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    (node,) = [node for node in model.graph.node if node.op_type == "DequantizeLinear"]
    assert not constants[node.input[2]].astype(int).any()
    return constants[node.input[0]].dtype, next((each.i for each in node.attribute if each.name == "block_size"), 0)


@pytest.mark.parametrize("weights", [(S4, -8, 7, 0), (U4, 0, 15, 8), (np.int8, -5, 9, 2)], ids=["s4", "u4", "s8"])
def test_blocks_that_fit_symmetric_int4_are_recoded(weights):
    result, report = optimized(model := blocked(*weights), target="tensorrt", exact=True)
    assert weight_of(result) == (S4, 64) and not limits(report)
    assert largest_error(model, result) == 0


@pytest.mark.parametrize(
    ("weights", "written", "error"),
    [((U4, 0, 15, 6), (S4, 64), 0.9 / 7 / 2), ((np.int8, -60, 60, 0), (np.int8, 0), 6 / 127 / 2)],
)
def test_other_blocks_are_rounded_again(weights, written, error):
    model = blocked(*weights)
    result, report = optimized(model, target="tensorrt", exact=True)
    assert ops(result) == {"MatMul": 1} and not limits(report) and largest_error(model, result) == 0
    result, report = optimized(model, target="tensorrt")
    assert weight_of(result) == written and not limits(report)
    rows = [{"x": np.eye(3, 128, start, np.float32)} for start in range(0, 128, 3)]
    assert 0 < largest_error(model, result, rows) <= error  # half a step of the new weights


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 128), (np.int8, 0), (np.int8, -7)])
def test_ports_are_moved_as_floats_and_int8_is_never_cast(dtype, zero):
    kind = np.dtype(dtype).name
    model = graph(
        f"""({kind}[16,16] x) => ({kind}[256] y) {{
            t = Transpose(x) a = DequantizeLinear(t, g_s, g_z)
            s = Sin(a) q = QuantizeLinear(s, g_s, g_z) y = Reshape(q, k) }}""",
        g=grid(0.02, zero, dtype),
        k=np.int64([256]),
    )
    result, report = optimized(model, target="tensorrt", exact=True)
    assert " on " not in limits(report) and ("Cast" in ops(result)) == (dtype == np.uint8)
    assert largest_error(model, result, [{"x": np.arange(256, dtype=np.uint8).view(dtype).reshape(16, 16)}]) == 0


def test_a_table_is_dequantized_before_it_is_gathered_from():
    text = "(int64[5] x) => (float[5,8] y) { r = Gather(rows, x) y = DequantizeLinear(r, g_s, g_z) }"
    model = graph(text, rows=codes(20, 8), g=grid(0.02, 0, np.int8))
    result, report = optimized(model, target="tensorrt")
    assert [node.op_type for node in result.graph.node][:2] == ["DequantizeLinear", "Gather"] and not limits(report)
    assert largest_error(model, result, [{"x": np.int64([3, 0, 19, 7, 7])}]) == 0


def test_a_dilated_pool_is_spelled_out():
    text = "(float[1,2,9,9] x) => (float[1,2,7,7] y) { y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x) }"
    result, report = optimized(model := graph(text), target="tensorrt")
    assert ops(result).keys() == {"Slice", "Max"} and not limits(report)
    assert largest_error(model, result) == 0


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("(float[3,3] x) => (float y) { y = Det(x) }", "Det"),
        ("(uint16[4] x) => (float[4] y) { y = DequantizeLinear(x, g_s, g_z) }", "Cast on uint16"),
        ("(uint8[4] x) => (uint8[4] y) { y = Max(x, x) }", "Max on uint8"),
    ],
)
def test_what_no_rewrite_mends_is_an_error(text, note):
    model = graph(text, g=grid(0.001, 9, np.uint16))
    with pytest.raises(requant.VerificationError, match=f"(?s){note}.*--no-verify"):
        requant.optimize(model, "tensorrt")
    _, report = optimized(model, target="tensorrt", verify=False)
    assert note in limits(report) and "error" in {finding.severity for finding in report.findings}


def test_a_scale_found_at_run_time_is_one_error():
    model = graph("(float[4] x) => (uint8[4] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    _, report = optimized(model, target="tensorrt", verify=False)
    (error,) = [finding for finding in report.findings if finding.severity == "error"]
    assert error.code == "unsupported-op" and "DynamicQuantizeLinear" in error.message


def test_blocks_are_split_until_they_fill_their_axis():
    text = "(float[3,192] x) => (float[3,16] y) { w = Weight<axis=0, block_size=128>(c, g) y = MatMul(x, w) }"
    model = graph(text, c=codes(192, 16, low=-8, high=7, dtype=S4), g=grid(SCALES, 0, S4))
    result, report = optimized(model, target="tensorrt")
    assert weight_of(result) == (S4, 64) and not limits(report) and largest_error(model, result) == 0


def test_block_scales_may_be_quantized_themselves():
    text = """(float[4,32] x) => (float[4,16] y) { scales = DequantizeLinear(steps, scale)
        w = DequantizeLinear<axis = -1, block_size = 16>(c, scales)  y = Gemm<transB = 1>(x, w) }"""
    steps, weights = np.ones((16, 2), ml_dtypes.float8_e4m3fn), np.ones((16, 32), ml_dtypes.float4_e2m1fn)
    model = graph(text, opset=23, scale=0.01, steps=steps, c=weights)
    model.ir_version = 11
    assert not limits(requant.optimize(model, "tensorrt", verify=False).report)
