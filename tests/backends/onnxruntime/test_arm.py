"""These pass on any CPU. `.ci/emulated` runs them on emulated Arm cores, where the values show a kernel that wraps."""

import numpy as np
import onnx
import pytest
from graphs import codes, feeds, floats, graph, grid, largest_error, optimized, rewrites

import requant

pytestmark = pytest.mark.cpu_kernels

CLIPPED = {"low": -200, "high": 127, "dtype": np.int16}
LAYERS = {
    "depthwise": ("1,16,8,8", "1,16,6,6", "Conv<group=16>", (16, 1, 3, 3)),
    "conv": ("1,16,8,8", "1,8,8,8", "Conv", (8, 16, 1, 1)),
    "matmul": ("8,32", "8,16", "MatMul", (32, 16)),
}


def layer(kind, lowest=-128):
    before, after, op, shape = LAYERS[kind]
    weights = codes(*shape, **CLIPPED).clip(lowest) + 128
    return graph(
        f"""(float[{before}] x) => (float[{after}] y) {{ a = Pair(x, g)   t = Add(a, a)   b = Pair(t, g)
            w = Weight(k, h)   c = {op}(b, w)   d = Pair(c, o)   e = Add(d, d)   y = Pair(e, o) }}""",
        g=grid(1 / 32, 0), h=grid(1 / 256, 130 if kind == "conv" else 128),
        o=grid(1 / 4, 128), k=weights.astype(np.uint8),
    )  # fmt: skip


def types_of_weights(model):
    return {onnx.helper.tensor_dtype_to_np_dtype(t.data_type).name for t in model.graph.initializer if len(t.dims) > 1}


@pytest.mark.parametrize("kind", LAYERS)
def test_weights_that_can_wrap_stay_unsigned(kind):
    result, report = optimized(model := layer(kind), target="ort-arm64")
    assert rewrites(report)["avoid-wrapping"] == 1 and types_of_weights(result) == {"uint8"}
    assert report.layers[0].integer and largest_error(model, result, feeds(model, 1), optimized=True) <= 0.5


def test_other_weights_become_signed():
    result, report = optimized(model := layer("depthwise", lowest=-127), target="ort-arm64")
    assert "avoid-wrapping" not in rewrites(report) and types_of_weights(result) == {"int8"}
    assert largest_error(model, result, feeds(model, 1), optimized=True) <= 0.5


def test_a_product_of_two_activations_is_unsigned():
    model = graph(
        "(float[8,32] x, float[32,8] z) => (float[8,8] y) {"
        "a = Pair(x, g) b = Pair(z, g) c = MatMul(a, b) y = Pair(c, o) }",
        g=grid(0.02), o=grid(0.08),
    )  # fmt: skip
    result, _ = optimized(model, target="ort-arm64")
    assert {tensor.data_type for tensor in result.graph.initializer} == {onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8}
    assert largest_error(model, result, feeds(model, 1), optimized=True) <= 0.0801


@pytest.mark.parametrize("kind", ["depthwise", "matmul"])
def test_verification_knows_the_kernels_on_any_cpu(kind, monkeypatch):
    monkeypatch.setattr("requant.backends.onnxruntime.arm._unsign_layer", lambda job, layer: None)
    with pytest.raises(requant.VerificationError, match="is wrong"):
        requant.optimize(layer(kind), target="ort-arm64")


def test_the_bytes_of_a_16_bit_input_meet_unsigned_weights():
    model = graph(
        "(float[8,32] x) => (float[8,16] y) { a = Pair(x, g)   w = Weight(k, h)   y = MatMul(a, w) }",
        g=grid(1e-4, 0, np.uint16), h=grid(0.01, 0, np.int8), k=codes(32, 16, **CLIPPED).clip(-128).astype(np.int8),
    )  # fmt: skip
    result, _ = optimized(model, target="ort-arm64")
    assert (
        types_of_weights(result) == {"uint8"} and largest_error(model, result, feeds(model, 1), optimized=True) < 1e-4
    )


def test_a_float_matmul_after_int8_loads_on_any_cpu():
    model = graph(
        """(float[2,3,4,8] x) => (float[2,3,4] y) { a = Pair(x, g)   r = Reshape(a, shape)   b = Pair(r, h)
            c = MatMul(b, w)   d = Add(c, row)   y = Softplus(d) }""",
        g=grid(0.03, 0, np.int8), h=grid(0.02, 0, np.int8), shape=[0, 0, -1], w=floats(32, 4), row=floats(4),
    )  # fmt: skip
    assert largest_error(model, optimized(model, target="ort-arm64")[0], optimized=True) < 1e-4
