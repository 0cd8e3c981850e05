"""Whole models agree with the reference, whatever ops they hold."""

import numpy as np
import onnx
import pytest
from detectors import detector, images
from flat_cases import CASES, build
from graphs import codes, feeds, floats, graph, grid, run
from native_cases import compiled, kernels_of, on_each_path
from random_graphs import random_graph

import requant
from requant.backends.native.library import Library

pytest.importorskip("ziglang")


def outputs(result, feed):
    """They are the same on every path."""
    plain, *others = (library.run(None, feed) for library in on_each_path(result.model).values())
    assert all(a.tobytes() == b.tobytes() for other in others for a, b in zip(plain, other, strict=True))
    return plain


def verified(model, **options):
    result = compiled(model, verify=True, **options)
    assert result.report.verification.status == "passed"
    return result


@pytest.mark.parametrize(("storage", "steps"), [(None, 0), ("int8", 2), ("int16", 4)])
@pytest.mark.parametrize("name", CASES)
def test_each_op_agrees_with_the_reference(name, storage, steps):
    model = build(name, storage)
    (feed,) = feeds(model, 1)
    ((wanted,),), (got,) = run(model, [feed]), outputs(compiled(model), feed)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    step = next((onnx.numpy_helper.to_array(x) for x in model.graph.initializer if x.name == "gy_s"), 0)
    assert np.abs(got.astype(float) - wanted).max() <= 1.01 * steps * step + 1e-5 * np.abs(wanted).max()


EDGES = [0, -0.0, 1e-30, 1e-4, 0.3, 0.5, 1, 1.5, 2.5, 3, 10, 88, 100, 12345.5, 1e7, np.inf]
FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tanh": np.tanh,
    "Atan": np.arctan,
    "Sqrt": np.sqrt,
    "Round": np.rint,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sign": np.sign,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_elementary_functions_are_right_to_the_last_bits(op):
    x = np.array([*EDGES, *np.negative(EDGES), np.nan, *floats(200, spread=5)], np.float32)
    (got,) = outputs(compiled(graph(f"(float[{len(x)}] x) => (float[{len(x)}] y) {{ y = {op}(x) }}")), {"x": x})
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, FUNCTIONS[op](x.astype(np.float64)).astype(np.float32), rtol=5e-7, atol=2e-38)


@pytest.mark.parametrize(("op", "function"), [("Pow", np.power), ("Mod<fmod=1>", np.fmod)])
def test_functions_of_two_floats_follow_c(op, function):
    x = np.array([*EDGES, *np.negative(EDGES), np.nan], np.float32)
    model = graph(f"(float[33,1] x, float[33] e) => (float[33,33] y) {{ y = {op}(x, e) }}")
    (got,) = outputs(compiled(model), {"x": x[:, None], "e": x})
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, function(x[:, None], x), rtol=3e-7, atol=2e-38)


def test_every_half_precision_number_comes_back_and_floats_round_to_even():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        between = (halves.astype(np.float32) + np.roll(halves, 1).astype(np.float32)) / 2
        wanted = halves.astype(np.float32), between.astype(np.float16)
    model = graph(
        """(float16[65536] h, float[65536] x) => (float[65536] y, float16[65536] z) {
            y = Cast<to=1>(h)   z = Cast<to=10>(x)
        }"""
    )
    for got, want in zip(outputs(compiled(model), {"h": halves, "x": between}), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16"])
@pytest.mark.parametrize("scale", [0.1, 0.25])
def test_an_input_is_rounded_as_onnx_rounds_it(dtype, scale):
    x = np.array([*(np.arange(-300, 300) + 0.5) * np.float32(scale), 1e30, -1e30, np.inf, -np.inf], np.float32)
    text = f"(float[604] x) => ({dtype}[604] y) {{ y = QuantizeLinear(x, g_s, g_z) }}"
    model = graph(text, g=grid(scale, 3, dtype))
    assert np.array_equal(outputs(compiled(model), {"x": x})[0], run(model, [{"x": x}])[0][0])


@pytest.mark.parametrize("length", [1, 2, 3, 15, 16, 17, 81, 1000])
def test_softmax_of_any_length(length):
    model = graph(f"(float[37,{length}] x) => (float[37,{length}] y) {{ y = Softmax(x) }}")
    feed = {"x": floats(37, length, spread=30)}
    np.testing.assert_allclose(outputs(compiled(model), feed)[0], run(model, [feed])[0][0], rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("dtype", ["float", "uint8"])
def test_top_k_puts_the_lower_index_first(dtype):
    model = graph(f"({dtype}[3,500] x) => ({dtype}[3,40] y, int64[3,40] i) {{ y, i = TopK(x, k) }}", k=np.array([40]))
    feed = {"x": codes(3, 500, low=0, high=30, dtype=np.float32 if dtype == "float" else np.uint8)}
    for got, wanted in zip(outputs(compiled(model), feed), run(model, [feed])[0], strict=True):
        assert np.array_equal(got, wanted)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_of_moves_and_pairs(seed):
    builder, results = random_graph(seed)
    verified(builder.model(results))


def test_constant_codes_are_rounded_again_as_the_reference_rounds_them():
    """YOLOv8's stride of 16 lies on a tie in float64, and just under it in float32."""
    model = graph(
        """(float[3] x) => (float[3] y) { a = Weight(low, g)   b = Weight(middle, h)   c = Weight(high, k)
            all = Concat<axis=0>(a, b, c)   strides = Pair(all, k)   y = Mul(x, strides) }""",
        g=grid(8 / 255), h=grid(16 / 255), k=grid(32 / 255),
        **dict.fromkeys(("low", "middle", "high"), np.uint8([255])),
    )  # fmt: skip
    feed = {"x": np.ones(3, np.float32)}
    assert np.array_equal(outputs(compiled(model), feed)[0], run(model, [feed])[0][0])


@pytest.mark.parametrize(
    ("picks", "kernel"), [(1, "copy"), ([0, 2, 4], "copy"), ([0, 1, 4], "gather"), ([3, 1], "gather")]
)
def test_evenly_spaced_picks_are_a_copy(picks, kernel):
    model = graph("(float[6,5] x) => (float y) { y = Gather<axis=1>(x, picks) }", picks=np.array(picks))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    result, (feed,) = compiled(model), feeds(model, 1)
    assert {step.kernel for step in result.artifact.plan.steps} == {kernel}
    assert np.array_equal(outputs(result, feed)[0], feed["x"][:, picks])


@pytest.mark.parametrize("channels", [6, 70])
def test_a_channel_shuffle_by_gathers(channels):
    model = graph(
        f"""(uint8[9,{channels},2] x) => (uint8[9,{2 * channels}] y) {{
            odd = Gather<axis=2>(x, one)   even = Gather<axis=2>(x, zero)   y = Concat<axis=1>(odd, even) }}""",
        zero=0, one=1,
    )  # fmt: skip
    x = codes(9, channels, 2, low=0, high=255, dtype=np.uint8)
    assert np.array_equal(outputs(compiled(model), {"x": x})[0], np.hstack([x[..., 1], x[..., 0]]))


def test_a_detector_with_its_head_runs_on_integers():
    result = verified(detector(), samples=images())
    assert all(layer.integer for layer in result.report.layers)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_the_steps_of_a_recurrent_layer_share_their_weights(op, gates):
    model = graph(
        f"""(float[12,1,40] x) => (float[12,1,1,64] y) {{
            a = Pair(x, g)   w = Weight(cw, gw)   r = Weight(cr, gw)   y = {op}<hidden_size=64>(a, w, r)
        }}""",
        cw=codes(1, gates * 64, 40),
        cr=codes(1, gates * 64, 64, seed=1),
        g=grid(0.03, 128),
        gw=grid(0.003, 0, np.int8),
    )
    result, (feed,) = verified(model), feeds(model, 1)
    np.testing.assert_allclose(outputs(result, feed)[0], run(model, [feed])[0][0], atol=1e-5)
    assert result.report.footprint.constant_bytes < 1.5 * gates * 64 * (40 + 64)


def test_a_depthwise_transposed_conv_keeps_its_size():
    model = graph(
        """(float[1,96,5,5] x) => (float[1,96,10,10] y) {
            a = Pair(x, g)   w = Weight(c, gw)
            r = ConvTranspose<group=96, strides=[2,2], pads=[1,1,1,1]>(a, w)   l = Relu(r)   y = Pair(l, g)
        }""",
        c=codes(96, 1, 4, 4),
        g=grid(0.03, 128),
        gw=grid(0.003, 0, np.int8),
    )
    result = verified(model)
    assert "conv_u8" in kernels_of(result) and result.report.footprint.constant_bytes < 96 * 96


def test_a_pool_that_is_larger_than_its_image_costs_no_more():
    """As EfficientNet is exported from Transformers."""
    pool = "AveragePool<kernel_shape=[1280,1280], strides=[1280,1280], ceil_mode=1, count_include_pad=1>"
    text = f"(float[1,16,7,7] x) => (float[1,16,1,1] y) {{ a = Pair(x, g)   r = {pool}(a)   y = Pair(r, h) }}"
    result = verified(graph(text, g=grid(0.03, 128), h=grid(0.01, 128)))
    assert result.report.footprint.constant_bytes == 0


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_an_average_with_negative_padding_skips_what_the_reference_skips(mode):
    pool = f'AveragePool<kernel_shape=[3,1], strides=[1,4], auto_pad="{mode}">'
    model = graph(f"(float[1,2,5,12] x) => (float[1,2,5,3] y) {{ y = {pool}(x) }}")
    (feed,) = feeds(model, 1)
    np.testing.assert_allclose(outputs(verified(model), feed)[0], run(model, [feed])[0][0], atol=1e-6)


def test_a_layer_norm_before_opset_17_has_a_shape():
    text = "(float[1,2,4] x) => (float[1,2,2] y) { n = LayerNormalization(x, k)   y = MaxPool<kernel_shape=[3]>(n) }"
    verified(graph(text, opset=13, k=floats(4)))


@pytest.mark.parametrize(("op", "given"), [("Softmax", None), ("Exp", {"x": floats(8, 1, 6)})])
def test_an_output_that_must_hold_integers_gets_a_scale(op, given):
    model = graph(f"(float[1,6] x) => (float[1,6] y) {{ a = Pair(x, g)   y = {op}(a) }}", g=grid(0.02, 128))
    library = Library(verified(model, integer_io=True, samples=given).model)
    (port,), x = library.get_outputs(), codes(1, 6, low=100, high=150, dtype=np.uint8)
    got = (library.run(None, {"x": x})[0].astype(int) - port.zero_point) * port.scale
    assert np.abs(got - run(model, [{"x": (x - np.float32(128)) * 0.02}])[0][0]).max() <= port.scale


def test_constants_may_start_like_a_byte_order_mark():
    first = np.frombuffer(b"\xff\xfe\x00\x3f" * 4, np.float32)
    result = compiled(graph("(float[4] x) => (float[4] y) { y = Add(x, c) }", c=first))
    assert np.array_equal(outputs(result, {"x": np.zeros(4, np.float32)})[0], first)


def test_an_index_out_of_range_is_an_error():
    model = graph("(int64[2] i) => (float[2,3] y) { y = Gather(table, i) }", table=floats(5, 3))
    library = Library(compiled(model).model)
    assert np.array_equal(library.run(None, {"i": np.array([4, -5])})[0], floats(5, 3)[[4, 0]])
    for index in (5, -6, 2**32, -(2**40)):
        with pytest.raises(requant.RequantError, match="out of range"):
            library.run(None, {"i": np.array([0, index])})


def test_all_that_cannot_be_written_is_one_error():
    model = graph(
        """(float[1,2,4,4,4] x) => (float[1,2,4] y, int64[5,?] z, float[1,2,4,4,4] u) {
            y = Det(x)   z = NonZero(x)   u = RandomNormalLike(x)
        }"""
    )
    with pytest.raises(requant.InputError) as caught:
        compiled(model)
    assert [cause.split()[0] for cause in caught.value.causes] == ["Det", "NonZero", "RandomNormalLike"]


def test_symbolic_sizes_need_a_shape_only_in_firmware():
    model = graph("(float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
    with pytest.raises(requant.InputError, match="--input-shape x=1,4"):
        compiled(model, "c")
    assert verified(model, input_shapes={"x": (3, 4)}).report.footprint.ports[1].shape == (3, 4)


@pytest.mark.parametrize(
    "nodes",
    [
        "v = Reshape(a, volume)  w = Weight(c, gw)  r = Conv<pads=[1,0,0,1,0,0]>(v, w)",
        "at = Reshape(a, points)  r = GridSample(a, at)",
        "s = Reshape(a, signal)  r = STFT(s, step, window)",
    ],
    ids=["volume", "grid-sample", "stft"],
)
def test_ops_that_are_spelled_in_others(nodes):
    model = graph(
        f"(float[1,4,6,6] x) => (y) {{ a = Pair(x, g)  {nodes}  y = Pair(r, h) }}",
        g=grid(0.01, 128),
        h=grid(0.05, 128),
        c=codes(3, 2, 2, 3, 3),
        gw=grid(0.005, 0, np.int8),
        volume=[1, 2, 2, 6, 6],
        points=[1, 9, 8, 2],
        signal=[1, 144, 1],
        step=np.int64(8),
        window=np.hanning(16),
    )
    assert verified(onnx.shape_inference.infer_shapes(model)).report.verification.outputs_db["y"] > 40
