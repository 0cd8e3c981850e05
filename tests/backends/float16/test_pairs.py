"""What becomes of pairs and of integer weights."""

import numpy as np
import onnx
import pytest
from graphs import codes, feeds, floats, graph, grid, largest_error, ops
from halves import constants_of, factors, float32_ops, halved, stacked, weight, wide


def one_pair(pair="h = Pair(m, g)", opset=21, **constants):
    text = f"(float[4,8] x) => (float[4,8] y) {{ a = Pair(x, gx)  m = MatMul(a, w)  {pair}  y = Neg(h) }}"
    return graph(text, opset, **{"gx": wide(5), "w": floats(8, 8, spread=30), **constants})


def test_the_clamp_stays_at_both_ends():
    result, _ = halved(one_pair(g=grid(0.001, 0, np.uint16)))
    assert "QuantizeLinear" not in ops(result)
    assert [float(constants_of(result, "Clip", side)[-1]) for side in (1, 2)] == [0, 65.5625]


@pytest.mark.parametrize(
    ("pair", "clips"),
    [
        ("h = Pair(m, huge)", 1),
        ("s = Softmax(m)  h = Pair(s, unit)", 1),
        ("p = Pair(m, g)  t = Transpose(p)  q = Pair(t, g)  h = Transpose(q)", 2),
        ("r = Relu(m)  h = Pair(r, positive)", 2),
    ],
)
def test_a_clamp_goes_when_it_is_proved_idle(pair, clips):
    grids = {"huge": wide(2000), "unit": grid(1 / 65536, 0, np.uint16), "positive": grid(0.001, 0, np.uint16)}
    result, _ = halved(one_pair(pair, g=wide(50), **grids), at_least=40)
    assert (ops(result)["Clip"], ops(result)["Relu"]) == (clips, 0)


def test_samples_do_not_prove_a_clamp_idle():
    model = one_pair(g=wide(50))
    halved(model, samples=stacked(feeds(model, spread=0.01)))


@pytest.mark.parametrize(
    ("pair", "scales"),
    [
        ("h = Pair<axis=1>(m, g)", np.linspace(0.001, 0.004, 8)),
        ("h = Pair<axis=1, block_size=4>(m, g)", np.linspace(0.001, 0.004, 8).reshape(4, 2)),
    ],
)
def test_each_channel_keeps_its_own_clamp(pair, scales):
    result, _ = halved(one_pair(pair, g=grid(scales, 0, np.int16)))
    assert "QuantizeLinear" not in ops(result)


def test_the_zero_point_may_be_omitted():
    pair = "q = QuantizeLinear<output_dtype=5>(m, scale)  h = DequantizeLinear(q, scale)"
    assert "QuantizeLinear" not in ops(halved(one_pair(pair, scale=0.002))[0])


def test_onnx_runtimes_own_pairs_are_stripped_in_an_old_opset():
    text = """q = com.microsoft.QuantizeLinear(x, g_s, g_z)  a = com.microsoft.DequantizeLinear(q, g_s, g_z)
              w = Weight(c, gw)  m = MatMul(a, w)  s = Softmax(m)  y = Add(s, m)"""
    result, _ = halved(graph(f"(float[N,8] x) => (float[N,8] y) {{ {text} }}", 13, g=wide(5), **weight(1000)))
    assert [opset.domain for opset in result.opset_import] == [""]


def test_an_8_bit_pair_with_a_large_step_is_left_alone():
    result, report = halved(one_pair(g=grid(2, 128)), at_least=35)
    assert not factors(report)
    for op in ("QuantizeLinear", "DequantizeLinear"):
        (scale,) = constants_of(result, op, 1)
        assert (scale, scale.dtype) == (2, np.float16)


@pytest.mark.parametrize("size", [1e-9, 1e4])
def test_an_8_bit_pair_gets_a_scale_that_is_a_normal_float16(size):
    result, _ = halved(one_pair(g=grid(2 * size, 128), w=floats(8, 8, spread=30 * size)), at_least=35)
    (scale,) = constants_of(result, "QuantizeLinear", 1)
    assert scale.dtype == np.float16
    assert np.finfo(np.float16).smallest_normal <= scale <= 65504 / 128


def test_an_8_bit_pair_saturates_on_the_right_side():
    halved(one_pair(g=grid(1e-3, 128)))


def layer(stored, weight_grid, attributes="<axis=1>"):
    text = f"a = Pair(x, gx)  w = Weight{attributes}(c, gw)  m = MatMul(a, w)  y = Mul(m, even)"
    scales = weight_grid[0]
    even = 1 / scales if scales.ndim == 1 else np.float32(1)
    return graph(f"(float[4,8] x) => (float[4,8] y) {{ {text} }}", gx=wide(5), c=stored, gw=weight_grid, even=even)


@pytest.mark.parametrize(
    ("stored", "weight_grid", "attributes"),
    [
        (codes(8, 8), grid(np.geomspace(1e-8, 1e-7, 8), 0, np.int8), "<axis=1>"),
        (codes(8, 8), grid(np.geomspace(1e5, 1e6, 8), 0, np.int8), "<axis=1>"),
        (codes(8, 8), grid(np.geomspace(1e-6, 1e-2, 8), 0, np.int8), "<axis=1>"),
        (codes(8, 8), grid(np.geomspace(100, 900, 16).reshape(2, 8), 3, np.int8), "<axis=0, block_size=4>"),
        (codes(8, 8, low=0, high=65535, dtype=np.uint16), grid(1e-5, 65535, np.uint16), ""),
    ],
)
def test_integer_weights_keep_their_codes_whatever_their_scales(stored, weight_grid, attributes):
    result, _ = halved(layer(stored, weight_grid, attributes))
    assert np.array_equal(constants_of(result, "DequantizeLinear", 0)[0], stored)
    (scale,) = constants_of(result, "DequantizeLinear", 1)
    assert np.isfinite(scale).all()
    assert (scale >= np.finfo(scale.dtype).smallest_normal).all()


@pytest.mark.parametrize(("kind", "dtype", "step"), [("uint8", np.uint8, 900.0), ("uint16", np.uint16, 4.0)])
def test_integer_inputs_and_outputs_keep_their_meaning(kind, dtype, step):
    text = "a = DequantizeLinear(x, g_s, g_z)  m = MatMul(a, w)  y = QuantizeLinear(m, g_s, g_z)"
    top = np.iinfo(dtype).max
    model = graph(f"({kind}[4,8] x) => ({kind}[4,8] y) {{ {text} }}", g=grid(step, top // 2, dtype), w=floats(8, 8) / 4)
    halved(model, [{"x": codes(4, 8, low=0, high=top, dtype=dtype)}])


def test_a_model_that_is_partly_float16_already():
    text = "f = Cast<to=1>(x)  a = Pair(f, g)  m = MatMul(a, w)  n = LayerNormalization(m, ones)  y = Cast<to=10>(n)"
    constants = {"g": wide(5), "w": floats(8, 8, spread=1e5), "ones": np.ones(8, np.float32)}
    result, _ = halved(graph(f"(float16[4,8] x) => (float16[4,8] y) {{ {text} }}", **constants))
    assert not float32_ops(result)
    assert result.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_an_8_bit_pair_on_an_input_gives_the_references_own_codes():
    model = graph("(float[64,64] x) => (float[64,64] y) { a = Pair(x, g)  y = Neg(a) }", g=grid(0.0313, 128))
    result, _ = halved(model, at_least=64)
    assert [node.op_type for node in result.graph.node] == ["QuantizeLinear", "DequantizeLinear", "Neg", "Cast"]


def test_arithmetic_between_8_bit_pairs_gives_the_references_own_codes():
    text = """(float[64,64] x) => (float[64,64] y) {
        a = Pair(x, g)  t = Sin(a)  b = Pair(t, h)  s = Add(a, b)  r = LeakyRelu(s)  y = Pair(r, h) }"""
    model = graph(text, g=grid(0.01703, 146), h=grid(0.02555, 63))
    result, _ = halved(model)
    assert largest_error(model, result) == 0 and not ops(result)["Cast"]
