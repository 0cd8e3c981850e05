import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import SHARED, codes, feeds, finding_codes, floats, graph, grid, largest_error, ops, optimized, run

import requant
from requant.graph.builder import Builder

ARITHMETIC = {"Div", "Round", "Add", "Clip", "Cast", "Sub", "Mul"}
INTEGERS = [ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8, np.int16, np.uint16]
FLOAT8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]
AWKWARD = [np.nan, np.inf, -np.inf, -0.0, 0.25, 0.75, 1.25, -1.25, 40000, -40000, 1e-7, 65504]


def legalized(model, inputs=None, **options):
    """The result, which has no Q or DQ anywhere and gives the same bits."""
    result, report = optimized(model, format="primitives", **options)
    assert "uantizeLinear(" not in onnx.printer.to_text(result).replace(" ", "").replace("<", "(")
    inputs = inputs or feeds(model, spread=3)
    for wants, gots in zip(run(model, inputs), run(result, inputs), strict=True):
        assert [(a.dtype, a.shape, a.tobytes()) for a in gots] == [(a.dtype, a.shape, a.tobytes()) for a in wants]
    return result, report


@pytest.mark.parametrize("real", ["float", "float16"])
@pytest.mark.parametrize("code", INTEGERS + FLOAT8)
def test_every_type_keeps_its_bits(code, real):
    dtype = np.float32 if real == "float" else np.float16
    model = graph(
        f"({real}[n] x) => ({real}[n] y) {{ y = Pair(x, g) }}", 25, g=grid(dtype(0.5), code in INTEGERS, code)
    )
    x = np.concatenate([AWKWARD, floats(200, spread=3), floats(200, spread=3000)]).astype(dtype)
    result, report = legalized(model, [{"x": x}])
    assert set(ops(result)) <= ARITHMETIC
    assert any("bit-identical" in note for note in report.verification.notes)


@pytest.mark.parametrize(("code", "name", "highest"), [(np.int16, "int16", 32767), (np.uint16, "uint16", 65535)])
def test_float16_clamps_in_a_wider_type(code, name, highest):
    text = f"(float16[1] x) => ({name}[1] y) {{ y = QuantizeLinear(x, g_s, g_z) }}"
    inputs = [{"x": np.float16([40000])}]
    result, _ = legalized(graph(text, g=grid(np.float16(0.5), 0, code)), inputs)
    assert run(result, inputs)[0][0] == highest


@pytest.mark.parametrize(
    "op",
    [
        "b = Add(a, a)",
        "b = Mul(a, x)",
        "b = Softmax(a)",
        "w = Weight(c, g)  b = MatMul(a, w)",
        "p = Pair(a, h)  t = Tanh(a)  b = Mul(p, t)",
    ],
)
def test_float16_ops_between_pairs(op):
    text = f"(float16[24, 24] x) => (float16[24, 24] y) {{ a = Pair(x, g)  {op}  y = Pair(b, h) }}"
    legalized(
        graph(
            text,
            c=codes(24, 24, low=-9, high=9),
            g=grid(np.float16(0.0313), 3, np.int8),
            h=grid(np.float16(0.0011), 0, np.int16),
        )
    )


@pytest.mark.parametrize("shape", ["[3, 5, 10]", "[n, 5, 10]"])
@pytest.mark.parametrize(
    ("attributes", "size"), [("<axis=-2>", (5,)), ("<axis=2>", (10,)), ("<axis=-1, block_size=4>", (3, 5, 3))]
)
def test_axes_and_blocks(shape, attributes, size):
    text = f"(float{shape} x) => (float{shape} y) {{ y = Pair{attributes}(x, g) }}"
    model = graph(text, g=grid(np.abs(floats(*size)) / 20 + 0.01, codes(*size), np.int8))
    model_inputs = [{"x": floats(3, 5, 10, spread=4)}]
    samples = {"x": model_inputs[0]["x"][None]}
    result = requant.optimize(model, format="primitives", samples=samples).model
    assert run(result, model_inputs)[0][0].tobytes() == run(model, model_inputs)[0][0].tobytes()
    assert set(ops(result)) <= ARITHMETIC | {"Gather"}


@pytest.mark.parametrize("known_rank", [True, False])
@pytest.mark.parametrize(
    ("attributes", "size"),
    [("", ()), ("<axis=5>", (1,)), ("<axis=1>", (5,)), ("<axis=-3>", (3,)), ("<axis=2, block_size=4>", (3, 5, 3))],
)
def test_grids_that_are_given_at_run_time(attributes, size, known_rank):
    sizes = ", ".join(f"d{axis}" if size != (1,) else "1" for axis in range(len(size)))
    sizes = f"[{sizes}]" if size else ""
    text = f"""(float[a, b, c] x, int64[r] to, float{sizes} g_s, int8{sizes} g_z) => (float[?] y) {{
        v = {"Identity(x)" if known_rank else "Reshape(x, to)"}
        p = Pair{attributes}(v, g)
        y = Reshape(p, flat) }}"""
    scale, zero = grid(np.abs(floats(*size)) / 20 + 0.01, codes(*size), np.int8)
    feed = {"x": floats(3, 5, 10, spread=4), "to": np.array([3, 5, 10]), "g_s": scale, "g_z": zero}
    legalized(graph(text, flat=np.array([-1])), [feed], samples=[feed])


@pytest.mark.parametrize("opset", [21, 23])
def test_float16_divides_as_its_opset_says(opset):
    text = """(float16[400] x) => (int16[400] y, int16[400] w) {
        y = QuantizeLinear(x, g_s, g_z)  w = QuantizeLinear(c, g_s, g_z) }"""
    legalized(graph(text, opset, g=grid(np.float16(0.00113), 5, np.int16), c=floats(400).astype(np.float16) * 4))


def test_a_block_size_that_is_only_implied():
    text = "(float[2, 6] x) => (float[2, 6] y) {{ y = Pair{}(x, g) }}"
    g = grid([[0.1, 0.2], [0.3, 0.4]], 100)
    stated = graph(text.format("<block_size=3>"), g=g)
    result = requant.optimize(graph(text.format(""), g=g), format="primitives").model
    assert np.array_equal(run(result, feeds(stated)), run(stated, feeds(stated)))


def test_mixed_types_and_precision():
    text = """(float[99] x, float16[99] h) => (int16[99] a, int16[99] b, int16[99] c, int16[99] e, float16[99] d) {
        a = QuantizeLinear<precision=10>(x, wide, z)
        b = QuantizeLinear(x, half, z)
        c = QuantizeLinear(h, wide, z)
        e = QuantizeLinear<precision=1>(h, half, z)
        d = DequantizeLinear<output_dtype=10>(b, wide, z) }"""
    legalized(graph(text, 25, wide=0.00113, half=np.float16(0.00113), z=np.int16(5)))


def test_float8_without_saturation():
    text = "(float[n] x) => (float[n] y) { q = QuantizeLinear<saturate=0>(x, g_s, g_z)  y = DequantizeLinear(q, g_s) }"
    legalized(graph(text, g=grid(0.5, 0, ml_dtypes.float8_e5m2)), [{"x": np.float32(AWKWARD[1:])}])


def test_weights_stay_integers():
    text = """(float[2, 512] x) => (float[2, 256] y) {
        w = Weight<axis=0, block_size=32>(c, g)  b = Weight(d, h)  p = MatMul(x, w)  y = Add(p, b) }"""
    weights = codes(512, 256, low=-8, high=7).astype(ml_dtypes.int4)
    g, bias = grid(np.abs(floats(16, 256)), 1, ml_dtypes.int4), codes(256, high=2**30, dtype=np.int32)
    result, _ = legalized(graph(text, c=weights, g=g, d=bias, h=grid(1e-7, 7, np.int32)))
    assert {t.data_type for t in result.graph.initializer if list(t.dims) == [512, 256]} == {onnx.TensorProto.INT8}


def test_packed_codes_that_other_ops_read():
    text = """(float[4, 6] x) => (float[6, 4] y) {
        q = QuantizeLinear(x, g_s, g_z)  t = Transpose(q)  y = DequantizeLinear(t, g_s, g_z) }"""
    legalized(graph(text, g=grid(0.5, 3, ml_dtypes.uint4)))


def test_narrow_ranges_contrib_nodes_and_old_opsets():
    text = """(float[40] x) => (float[40] y) {
        q = QuantizeLinear(x, g_s, g_z)  c = Clip(q, low, high)  a = DequantizeLinear(c, g_s, g_z)
        r = com.microsoft.QuantizeLinear(a, h_s, h_z)  y = com.microsoft.DequantizeLinear(r, h_s, h_z) }"""
    model = graph(text, 12, g=grid(0.3, 0, np.int8), h=grid(0.07, 9, np.uint16), low=np.int8(-7), high=np.int8(7))
    assert [entry.domain for entry in legalized(model)[0].opset_import] == [""]


def test_subgraphs():
    text = """(float[9] x, bool c) => (float[9] y) {
        q = QuantizeLinear(x, g_s, g_z)
        y = If(c) <then_branch = a () => (float[9] t) { t = DequantizeLinear(q, g_s, g_z) },
                   else_branch = b () => (float[9] e) { e = Pair(x, h) }> }"""
    model = graph(text, g=grid(0.3, 0, ml_dtypes.int4), h=grid(0.1, 100))
    legalized(model, [{"x": floats(9), "c": np.array(taken)} for taken in (True, False)])


def test_overflow_of_float16_is_reported():
    text = "(int8[1] x) => (float16[1] y) { y = DequantizeLinear(x, g_s, g_z) }"
    inputs = [{"x": np.int8([127])}]
    result, report = legalized(graph(text, g=grid(np.float16(1000), 0, np.int8)), inputs)
    assert run(result, inputs)[0][0] == np.inf and "infinite-values" in finding_codes(report)


def test_a_measured_scale_becomes_arithmetic_too():
    model = graph("(float[9] x) => (float[9] y) { q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }")
    result, report = optimized(model, format="primitives")
    assert not any("uantize" in op for op in ops(result)) and not report.findings
    one_sided = [{"x": x} for x in (np.zeros(9, "f"), np.arange(1, 10, dtype="f"), -np.arange(1, 10, dtype="f"))]
    assert largest_error(model, result, feeds(model) + one_sided) == 0


def test_other_quantized_ops_are_reported():
    model = graph("(uint8[2,9] x) => (int32[2,4] y) { y = MatMulInteger(x, w) }", w=codes(9, 4))
    result, report = optimized(model, format="primitives")
    assert "MatMulInteger" in ops(result) and "quantized-op" in finding_codes(report)


def test_one_wrong_step_fails_verification(monkeypatch):

    add = Builder._add
    monkeypatch.setattr(Builder, "_add", lambda self, op, *a, **k: add(self, op.replace("Round", "Floor"), *a, **k))
    model = graph("(float[99] x) => (uint8[99] y) { y = QuantizeLinear(x, g_s, g_z) }", g=grid(0.1, 128))
    with pytest.raises(requant.VerificationError, match="not bit-identical"):
        requant.optimize(model, format="primitives")


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real networks")
@pytest.mark.parametrize(
    "name", ["tf2onnx_mlperf_resnet8_qdq", "brevitas_quickdraw_cnn_qcdq", "odd/orttest_dup_qdq_fp16"]
)
def test_real_networks(name):
    legalized(onnx.load(SHARED / "models" / f"{name}.onnx"))
