import numpy as np
import onnx
import pytest
from graphs import codes, finding_codes, floats, graph, grid, largest_error, ops, optimized, rewrites, runs_on_integers

STEP = 0.05
ONE_STEP = STEP * 1.001
GRIDS = {"gx": grid(0.03, 128), "gy": grid(STEP, 128)}


def layer(op, x_shape, weight, bias, scales=0.004, axis=0, attributes="", **overrides):
    stored_bias = "b = Weight(bc, gb)" if "gb" in overrides else ""
    text = f"""(float{x_shape} x) => (float[{",".join("?" * len(x_shape))}] y) {{
        a = Pair(x, gx)   w = Weight<axis={axis}>(c, gw)   {stored_bias}
        p = {op}{attributes}(a, w, b)   y = Pair(p, gy) }}"""
    constants = {**GRIDS, "c": weight, "gw": grid(scales, 0, np.int8), "bc" if stored_bias else "b": bias}
    return graph(text, **constants | overrides)


def operands(model, node):
    """The constants that each dequantized input of a node is made from."""
    makers = {output: each for each in model.graph.node for output in each.output}
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return [[arrays.get(name) for name in makers[value].input] for value in node.input]


def assert_int32_biases(model):
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm")]
    assert layers
    for node in layers:
        (_, input_scale, _), (_, weight_scale, _), (bias, bias_scale, zero) = operands(model, node)
        assert bias.dtype == np.int32 and not zero.any()
        np.testing.assert_allclose(bias_scale, np.resize(input_scale * weight_scale, bias_scale.shape), rtol=1e-6)


THREE = [0.002, 0.003, 0.005]
LAYERS = {
    "conv": layer("Conv", [1, 4, 5, 5], codes(3, 4, 2, 2), floats(3)),
    "conv per channel": layer("Conv", [1, 4, 5, 5], codes(3, 4, 2, 2), floats(3), THREE),
    "grouped transposed": layer("ConvTranspose", [1, 4, 3, 3], codes(4, 3, 2, 2), floats(6), THREE, 1, "<group=2>"),
    "depthwise transposed": layer("ConvTranspose", [1, 3, 3, 3], codes(3, 1, 2, 2), floats(3), THREE, 0, "<group=3>"),
    "transB": layer("Gemm", [2, 5], codes(3, 5), floats(3), THREE, 0, "<transB=1>"),
    "transA": layer("Gemm", [5, 2], codes(5, 3), floats(3), THREE, 1, "<transA=1>"),
    "alpha and beta": layer("Gemm", [2, 5], codes(5, 3), floats(3), THREE, -1, "<alpha=-2.0, beta=0.5>"),
    "scalar bias": layer("Gemm", [2, 5], codes(5, 3), np.float32(0.7), THREE, 1),
    "column bias": layer("Gemm", [2, 5], codes(5, 3), floats(2, 1), THREE, 1),
    "matrix bias": layer("Gemm", [2, 5], codes(5, 3), floats(2, 3), THREE, 1),
    "another scale": layer("Gemm", [2, 5], codes(5, 3), np.int32([4, -3, 1]), gb=grid(0.5, 0, np.int32)),
    "zero point": layer("Gemm", [2, 5], codes(5, 3), np.uint8([200, 3, 90]), gb=grid(0.01, 100)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_bias_becomes_int32_in_the_unit_of_the_products(name):
    result, _ = optimized(LAYERS[name], target="generic")
    assert_int32_biases(result)
    assert largest_error(LAYERS[name], result) <= ONE_STEP


@pytest.mark.parametrize("name", [name for name in LAYERS if "transposed" not in name])
def test_every_bias_reaches_an_integer_kernel(name):
    result, _ = optimized(LAYERS[name])
    assert runs_on_integers(result)
    assert largest_error(LAYERS[name], result, optimized=True) <= ONE_STEP


@pytest.mark.parametrize("shape", [[2, 5], [2, 4, 5]])
def test_the_add_after_a_matmul_is_its_bias(shape):
    model = graph(
        f"""(float{shape} x) => (float{[*shape[:-1], 3]} y) {{
            a = Pair(x, gx)   w = Weight(c, gw)   p = MatMul(a, w)   s = Add(b, p)   y = Pair(s, gy) }}""",
        **GRIDS, c=codes(5, 3), gw=grid(THREE, 0, np.int8), b=floats(3),
    )  # fmt: skip
    result, report = optimized(model, target="generic")
    assert rewrites(report)["bias-to-int32"] == 1
    assert ops(result)["Gemm"] == (len(shape) == 2)
    assert largest_error(model, result) <= ONE_STEP


def test_a_shared_bias_is_quantized_for_each_reader():
    model = graph(
        """(float[1,4,3,3] x) => (float[1,3,3,3] y, float[1,3,3,3] z) {
            w = Weight(c, gw)
            a = Pair(x, gx)    p = Conv(a, w, b)    y = Pair(p, gy)
            a2 = Pair(x, g2)   p2 = Conv(a2, w, b)  z = Pair(p2, gy) }""",
        **GRIDS, g2=grid(0.07, 100), c=codes(3, 4, 1, 1), gw=grid(0.004, 0, np.int8), b=floats(3),
    )  # fmt: skip
    result, _ = optimized(model, target="generic")
    assert_int32_biases(result)
    assert largest_error(model, result) <= ONE_STEP


TINY = {"gx": grid(1e-4, 128)}
OVERFLOWING = {
    "bias": layer("Conv", [1, 4, 3, 3], codes(2, 4, 1, 1), np.float32([5, 0.1]), 1e-5, **TINY),
    "accumulator": layer(
        "Conv", [1, 4, 3, 3], codes(2, 4, 1, 1), np.int32([2**31 - 50, 7]), 1e-5, gb=grid(1e-9, 0, np.int32), **TINY
    ),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_weight_scale_is_widened_until_nothing_overflows(name):
    result, report = optimized(OVERFLOWING[name])
    assert rewrites(report)["widen-weight-scale"] == 1
    assert runs_on_integers(result)
    assert largest_error(OVERFLOWING[name], result, optimized=True) <= ONE_STEP


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_layer_that_may_not_be_widened_is_kept_from_fusing(name):
    result, report = optimized(OVERFLOWING[name], exact=True)
    assert "accumulator-overflow" in finding_codes(report)
    assert not runs_on_integers(result)
    assert largest_error(OVERFLOWING[name], result, optimized=True) <= ONE_STEP


def test_a_dead_channel_keeps_its_bias():
    model = layer("Conv", [1, 4, 3, 3], codes(3, 4, 1, 1), np.float32([1.7, -1, 0.3]), [0.004, 0, 0.005])
    result, _ = optimized(model)
    assert runs_on_integers(result)
    assert largest_error(model, result, optimized=True) <= ONE_STEP


def test_a_bias_finer_than_the_accumulator_stays_float():
    weights = codes(2, 4, 1, 1, low=-1, high=1)
    weights[:, 0] = 127  # so that their scale cannot be made finer
    model = layer("Conv", [1, 4, 3, 3], weights, np.float32([0.4, 1.3]), 1.0, gx=grid(1, 128))
    result, report = optimized(model)
    assert "float-bias" in finding_codes(report)
    assert largest_error(model, result, optimized=True) <= ONE_STEP
