"""Grids, types and clamps in the file. The O numbers name cases that other converters get wrong."""

import ml_dtypes
import numpy as np
import pytest
from flat_cases import convert, float_kinds, ints, kinds, layer
from graphs import codes, feeds, floats, graph, grid, run

import requant
from requant.backends.tflite.runtimes import litert
from requant.grid import INT8, Grid

pytest.importorskip("ai_edge_litert")
pytest.importorskip("circle_schema")


def s8(scale, zero=0):
    return grid(scale, zero, np.int8)


def s16(scale):
    return grid(scale, 0, np.int16)


def outputs(model, x, **options):
    """What the TFLite file gives, which must be what the reference gives."""
    x = np.asarray(x, np.float32)
    result, flat = convert(model, **options)
    (got,), (want,) = litert.run(result.model, [[x]]), run(model, [{"x": x}])
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-9)
    return got, flat


def gemm(ga, gy, c, gw, bias=None):
    bias = floats(len(c), spread=0.2) if bias is None else bias
    return graph(
        f"""(float[2,{c.shape[1]}] x) => (float[2,{len(c)}] y) {{
            a = Pair(x, ga) w = Weight<axis=0>(c, gw) p = Gemm<transB=1>(a, w, bias) y = Pair(p, gy) }}""",
        ga=ga,
        gy=gy,
        c=c,
        gw=gw,
        bias=bias,
    )


def stored(dtype, low, high, scale, zero=0):
    return codes(3, 7, low=low, high=high, dtype=dtype), grid([scale] * 3, zero, dtype)


def the_layer(flat):
    (found,) = [op for op in flat.operators if op.kind in ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")]
    return found


@pytest.mark.parametrize(("shape", "group", "axis"), [((6, 4, 3, 3), 1, 0), ((4, 1, 3, 3), 4, 3)])
def test_stated_scales_are_kept_and_their_axis_moves(shape, group, axis):
    given = layer(*shape)
    model = graph(
        f"""(float[1,4,5,5] x) => (float[1,{shape[0]},3,3] y) {{
            a = Pair(x, ga) w = Weight<axis=0>(c, gw) p = Conv<group={group}>(a, w, bias) y = Pair(p, gy) }}""",
        ga=grid(0.03, 100),
        gy=s8(0.02, 9),
        **given,
    )
    conv = the_layer(convert(model)[1])
    x, weight, bias = conv.inputs
    assert (x.grid.scale, x.grid.zero_point, x.dtype) == (np.float32(0.03), -28, np.int8)
    assert (conv.outputs[0].grid.scale, conv.outputs[0].grid.zero_point) == (np.float32(0.02), 9)
    assert weight.grid.axis == axis
    assert np.array_equal(weight.grid.scale, given["gw"][0])
    assert np.array_equal(weight.data, given["c"].transpose((0, 2, 3, 1) if axis == 0 else (1, 2, 3, 0)))
    assert bias.dtype == np.int32


@pytest.mark.parametrize("gy", [s8(0.1), s16(0.0004)], ids=["int8", "int16"])
@pytest.mark.parametrize(
    ("clamp", "fused", "others"),
    [
        ("Relu(p)", 1, ""),
        ("Clip(p, zero, six)", 3, ""),
        ("Clip(p, minus, one)", 2, ""),
        ("Clip(p, zero, one)", 1, "MINIMUM"),
        ("Clip(p, minus, six)", 0, "MAXIMUM MINIMUM"),
    ],
)
def test_clamps_are_fused(clamp, fused, others, gy):
    model = graph(
        f"(float[8,8] x) => (float[8,8] y) {{ a = Pair(x, g) p = Add(a, a) r = {clamp} y = Pair(r, g) }}",
        g=gy,
        zero=0.0,
        one=1.0,
        six=6.0,
        minus=-1.0,
    )
    _, flat = outputs(model, floats(8, 8, spread=3))
    if fused == 2 and gy[1].dtype == np.int16:  # LiteRT has no such kernel
        fused, others = 0, "MAXIMUM MINIMUM"
    assert [op.kind for op in flat.operators[1:-1]] == ["ADD", *others.split()]
    assert flat.operators[1].options["fusedActivationFunction"] == fused


@pytest.mark.parametrize("narrow", [grid(0.25, 3, ml_dtypes.uint4), grid(0.25, -2, ml_dtypes.int4)], ids=["u4", "s4"])
def test_four_bit_activations_keep_their_clamp(narrow):
    model = graph("(float[64] x) => (float[64] y) { y = Pair(x, g) }", g=narrow)
    assert not float_kinds(outputs(model, floats(64, spread=3))[1])


def test_o1_two_stated_grids_meet_in_a_requantization():
    model = graph(
        "(float[2] x) => (float[1,2] y) { a = Pair(x, one) r = Reshape(a, k) y = Pair(r, tenth) }",
        one=s8(1.0),
        tenth=s8(0.1),
        k=ints(1, 2),
    )
    (y,), flat = outputs(model, [0.4, 1.4])
    assert y.tolist() == [[0, 1]]
    assert kinds(flat)["QUANTIZE"] == 2


def test_o2_o3_a_concat_input_with_a_second_reader_is_requantized_on_that_edge():
    model = graph(
        """(float[2] x) => (float[4] y, float[2] z) {
            a = Pair(x, fine) b = Pair(x, coarse) c = Concat<axis=0>(a, b) y = Pair(c, coarse) z = Identity(a) }""",
        fine=s8(0.1),
        coarse=s8(1.0),
    )
    (y, z), flat = outputs(model, [0.3, 1.8])
    np.testing.assert_allclose([*y, *z], [0, 2, 0, 2, 0.3, 1.8], rtol=1e-6)
    assert not float_kinds(flat)


def test_o4_four_bit_weights_in_uint8_lose_their_zero_point():
    model = gemm(s16(0.001), s16(0.001), np.array([[9, 0, 15]], np.uint8), grid([0.5], 8))
    weight = the_layer(convert(model, "circle")[1]).inputs[1]
    assert weight.dtype.name == "int4"
    assert weight.grid.dequantize(weight.data).tolist() == [[0.5, -4, 3.5]]


def test_o7_a_fixed_grid_is_followed_by_the_stated_one():
    model = graph(
        "(float[4] x) => (float[2,2] y) { a = Pair(x, g) s = Sigmoid(a) b = Pair(s, fine) y = Reshape(b, k) }",
        g=s16(0.001),
        fine=s16(1e-5),
        k=ints(2, 2),
    )
    result, flat = convert(model)
    (sigmoid,) = [op for op in flat.operators if op.kind == "LOGISTIC"]
    assert sigmoid.outputs[0].grid.step == 1 / 32768
    x = np.array([-4, -2, -1, 3], np.float32)
    np.testing.assert_allclose(litert.run(result.model, [[x]])[0][0], run(model, [{"x": x}])[0][0], atol=1e-4)


def test_o9_the_lowest_code_has_an_opposite():
    model = graph("(float[2] x) => (float[2] y) { a = Pair(x, g) n = Neg(a) y = Pair(n, h) }", g=s8(1.0), h=s8(1.0, -1))
    (y,), flat = outputs(model, [-128, 127])
    assert y.tolist() == [128, -127]
    assert not float_kinds(flat)


def test_o10_a_tiny_constant_survives():
    model = graph(
        "(float[2] x) => (float[2] y) { a = Pair(x, g) s = Add(a, tiny) y = Pair(s, g) }", g=grid(1e-7), tiny=1e-6
    )
    (y,), flat = outputs(model, [0, 2e-6])
    np.testing.assert_allclose(y, [1e-6, 3e-6], rtol=1e-5)
    assert not float_kinds(flat)


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize(
    ("ga", "gy"), [(grid(0.03, 120), s16(1e-4)), (s16(2e-4), grid(0.02, 120))], ids=["8-16", "16-8"]
)
def test_o13_where_widths_meet_the_layer_runs_on_16_bits(ga, gy, format):
    result, flat = convert(gemm(ga, gy, codes(4, 16), s8(0.004)), format)
    product = the_layer(flat)
    assert product.outputs[0].dtype == np.int16
    assert product.outputs[0].grid.step == gy[0]
    assert result.report.verification.outputs_db["y"] > 45


@pytest.mark.parametrize(("width", "bias"), [(64, np.int32), (1024, np.int64)])
def test_a_16_bit_layer_that_could_overflow_gets_the_wide_accumulator(width, bias):
    model = gemm(s16(1e-4), s16(0.02), np.full((2, width), 127, np.int8), s8(0.001), np.zeros(2))
    result, flat = convert(model)
    assert the_layer(flat).inputs[2].dtype == bias
    x = np.full((2, width), 3.2, np.float32)
    np.testing.assert_allclose(litert.run(result.model, [[x]])[0][0], run(model, [{"x": x}])[0][0], atol=0.021)


@pytest.mark.parametrize(
    ("target", "g", "weights", "types"),
    [
        ("circle", s8(0.03), (codes(4, 7), s8(0.004)), "uint8 uint8 int32"),
        ("circle", grid(0.03, 9), stored(np.uint8, 0, 255, 0.002, [0, 128, 200]), "uint8 uint8 int32"),
        ("circle", s16(2e-4), (codes(4, 7), s8(0.004)), "int16 int8 int64"),
        ("circle", s16(2e-4), stored(np.int16, -9000, 9000, 2e-5), "int16 int16 int64"),
        ("circle", s16(2e-4), stored(ml_dtypes.int4, -8, 7, 0.05), "int16 int4 int64"),
        ("circle", s16(2e-4), stored(np.uint8, 0, 15, 0.05, [3, 8, 12]), "int16 uint4 int64"),
        ("circle-int16", s16(2e-4), (codes(4, 7), s8(0.004)), "int16 int16 int64"),
        ("circle-int8", grid(0.03, 120), (codes(4, 7), s8(0.004)), "int8 int8 int32"),
    ],
)
def test_conventions_of_circle(target, g, weights, types):
    result, flat = convert(gemm(g, g, *weights), "circle", target=target)
    assert " ".join(x.dtype.name for x in the_layer(flat).inputs) == types
    assert result.model[4:8] == b"CIR0"
    assert any("circle-int16" in note for note in result.report.verification.notes) == ("int16 int8" in types)
    assert all(rewrite.fidelity != "lossy" for rewrite in result.report.rewrites)
    assert result.report.verification.outputs_db["y"] > 35


def test_a_mask_does_not_overflow_a_kernel():
    model = graph("(float[4] x) => (float[4] y) { a = Pair(x, g) m = Mul(a, k) y = Pair(m, g) }", g=s16(1.0), k=-1e20)
    (y,), _ = outputs(model, [0, 1, -1, 300])
    assert y.tolist() == [0, -32768, 32767, -32768]


@pytest.mark.parametrize(
    "g", [grid(0.001, 100, np.uint16), grid([0.01, 0.1, 1.0], [0, 5, 9])], ids=["asymmetric-16", "per-axis"]
)
def test_exact_computes_a_grid_that_no_tensor_can_carry(g):
    model = graph("(float[5,3] x) => (float[5,3] y) { y = Pair(x, g) }", g=g)
    _, flat = outputs(model, floats(5, 3, spread=4), exact=True)
    assert "ROUND" in kinds(flat)


def test_a_layer_without_an_output_grid_is_reported_as_float():
    given = layer(8, 5, axis=1)
    model = graph(
        "(float[2,8] x) => (float[2,5] y) { a = Pair(x, g) w = Weight(c, gw) y = MatMul(a, w) }", g=s8(0.03), **given
    )
    result, flat = convert(model)
    assert float_kinds(flat) == {"FULLY_CONNECTED"}
    assert [status.integer for status in result.report.layers] == [False]
    assert "no-samples" in {finding.code for finding in result.report.findings}
    result, flat = convert(model, samples={"x": np.stack([feed["x"] for feed in feeds(model)])})
    assert not float_kinds(flat)
    assert [status.integer for status in result.report.layers] == [True]


def test_all_unsupported_ops_are_named_at_once():
    model = graph(
        """(float[2,2,3,3] x) => (float[?] y) {
            a = Pair(x, g) [unread] z = DFT(a) [first] d = Det(a) [second] e = Det(d)
            r = Relu(e) [last] y = Unique(r) }""",
        g=s8(0.1),
    )
    with pytest.raises(requant.InputError) as raised:
        convert(model)
    first, last = raised.value.message.splitlines()
    assert first.startswith("Det `first` cannot be written as TFLite") and first.endswith("(and 1 more like it)")
    assert last.startswith("Unique `last`")


def test_the_indices_of_a_max_pool_are_refused():
    model = graph(
        "(float[1,1,4,4] x) => (float[1,1,4,4] y, int64[1,1,4,4] i) { y, i = MaxPool<kernel_shape=[1,1]>(x) }"
    )
    with pytest.raises(requant.InputError, match="no output of indices"):
        convert(model)


def gated(gate):
    text = """(float[256] x) => (float[256] y) {
        a = Pair(x, g) s = Sigmoid(a) b = Pair(s, gate) m = Mul(a, b) y = Pair(m, h) }"""
    return graph(text, g=s8(0.05), gate=gate, h=s8(0.03, -110))


def test_no_requantization_follows_a_sigmoid_whose_reader_takes_any_grid():
    result, flat = convert(gated(s8(1 / 255, -128)), integer_io=True)
    assert kinds(flat) == {"LOGISTIC": 1, "MUL": 1}
    assert result.report.verification.outputs_db["y"] > 35


@pytest.mark.parametrize("gate", [s8(0.003, -128), s8(1 / 15, -128)], ids=["clips", "coarse"])
def test_a_grid_after_a_sigmoid_stays_if_it_shapes_the_function(gate):
    flat = convert(gated(gate), integer_io=True)[1]
    assert flat.operators[-1].inputs[1].grid == Grid.of(INT8, *gate)


@pytest.mark.parametrize(
    ("op", "g", "fine"),
    [
        ("Sigmoid", s8(0.05, 127), s8(0.0002, -128)),
        ("Tanh", s8(0.0005), s8(0.0005)),
        ("Softmax", s8(0.01), s8(0.00005, -128)),
        ("Sigmoid", s16(0.0004), s16(1e-7)),
        ("Sigmoid", s16(8.0), s16(2.0**-15)),
    ],
    ids=["sigmoid", "tanh", "softmax", "16-bit", "coarse-input"],
)
def test_a_fixed_grid_does_not_ruin_a_finer_one(op, g, fine):
    model = graph(f"(float[2,300] x) => (float[2,300] y) {{ a = Pair(x, g) s = {op}(a) y = Pair(s, h) }}", g=g, h=fine)
    result, flat = convert(model)
    x = (codes(2, 300, low=np.iinfo(g[1].dtype).min, high=np.iinfo(g[1].dtype).max, dtype=np.int32) - g[1]) * g[0]
    got, want = litert.run(result.model, [[np.float32(x)]])[0][0], run(model, [{"x": np.float32(x)}])[0][0]
    assert np.abs(got - want).max() <= fine[0] * 1.01
    assert not float_kinds(flat)


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("inside", ["Identity({})", "Pair({}, inner)"], ids=["plain", "rounded"])
@pytest.mark.parametrize(
    ("kind", "nodes"),
    [
        ("HARD_SWISH", "p = HardSigmoid<alpha=0.16666667>(a) q = {} r = Mul(a, q)"),
        ("HARD_SWISH", "s = Add(a, three) p = Clip(s, zero, six) q = {} m = Mul(a, q) r = Div(m, six)"),
        ("GELU", "d = Div(a, root) p = Erf(d) q = {} s = Add(q, one) m = Mul(a, s) r = Mul(m, half)"),
    ],
)
def test_spelled_out_activations_become_their_ops(kind, nodes, inside, opset):
    numbers = {"zero": 0.0, "half": 0.5, "one": 1.0, "root": 2**0.5, "three": 3.0, "six": 6.0}
    inner = s8(1 / 127) if kind == "GELU" else grid(6 / 255 if "Clip" in nodes else 1 / 255)
    text = f"(float[4,64] x) => (float[4,64] y) {{ a = Pair(x, g) {nodes.format(inside.format('p'))} y = Pair(r, g) }}"
    result, flat = convert(graph(text, opset, g=s8(0.03), inner=inner, **numbers), samples={"x": floats(4, 4, 64)})
    assert [op.kind for op in flat.operators] == ["QUANTIZE", kind, "DEQUANTIZE"]
    assert result.report.verification.outputs_db["y"] > 30


def test_a_coarse_grid_inside_an_activation_stays():
    text = """(float[64] x) => (float[64] y) {
        a = Pair(x, g) p = HardSigmoid<alpha=0.16666667>(a) q = Pair(p, h) r = Mul(a, q) y = Pair(r, g) }"""
    assert "HARD_SWISH" not in kinds(convert(graph(text, g=s8(0.03), h=grid(0.5)))[1])


@pytest.mark.parametrize("shape", ["1,6,16,16", "256,6"])
def test_a_batch_norm_with_dead_channels_stays_on_codes(shape):
    model = graph(
        f"""(float[{shape}] x) => (float[{shape}] y) {{
            a = Pair(x, g) n = BatchNormalization(a, k, o, m, v) y = Pair(n, h) }}""",
        g=s8(1.0, 3),
        h=s8(1 / 32, -20),
        k=np.float32([1.4, 1.4, -1.4, 1.4, 1.4, 0.02]),
        o=np.float32([0.3, 1.7, -2.2, 0.0, 90, 0.4]),
        m=np.float32([0, 0, 2, -1, 0.5, 0]),
        v=np.float32([60, 0, 0, 0, 0, 0]),
    )
    result, flat = convert(model)
    (feed,) = feeds(model, 1, spread=2)
    assert np.abs(litert.run(result.model, [[feed["x"]]])[0][0] - run(model, [feed])[0][0]).max() <= 1 / 32
    assert not float_kinds(flat)


def test_a_requantization_between_narrowed_16_bit_grids():
    model = graph(
        """(float[2,6] x) => (float[2,12] y) {
            a = Pair(x, g) c = Clip(a, zero, six) b = Pair(c, h) j = Concat<axis=1>(a, b) y = Pair(j, k) }""",
        g=grid(0.9885, 59),
        h=grid(0.02353),
        k=grid(1.4828, 59),
        zero=0.0,
        six=6.0,
    )
    assert not float_kinds(convert(model, target="tflite-int16")[1])


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("w = Weight(c, gw) y = MatMul(a, w)", "1,64,2"),
        ("s = Sqrt(a) r = Reciprocal(s) y = Pair(r, h)", "1,64,4"),
        ("s = ReduceSum(a, last) y = Pair(s, h)", "1,64,1"),
    ],
    ids=["float-product", "infinity", "saturating-sum"],
)
def test_faults_of_onert_are_avoided(nodes, shape):
    pytest.importorskip("onert")
    text = f"(float[1,64,4] x) => (float[{shape}] y) {{ a = Pair(x, g) {nodes} }}"
    model = graph(
        text, g=grid(0.01), h=grid(0.02, 128), c=codes(4, 2, low=0, dtype=np.uint8), gw=grid(0.01, 9), last=ints(-1)
    )
    result, flat = convert(model, "circle")
    assert result.report.verification.runtime == "onert"
    assert "Sum" not in nodes or not float_kinds(flat)
