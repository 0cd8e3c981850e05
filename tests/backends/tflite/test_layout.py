"""Channels stay last inside a model, and its inputs and outputs keep the form that they had."""

import math

import numpy as np
import onnx
import pytest
from flat_cases import convert, float_kinds, ints, kinds, samples
from graphs import codes, feeds, floats, graph, grid, run
from hypothesis import given
from hypothesis import strategies as st

import requant
from requant.backends.tflite.dialect import TFLITE
from requant.backends.tflite.runtimes import litert
from requant.program.builder import Builder
from requant.program.layout import View
from requant.program.sizes import is_fixed

interpreter = pytest.importorskip("ai_edge_litert.interpreter")

G, GW = grid(0.04, 0, np.int8), grid(0.004, 0, np.int8)
CONV = "a = Pair(x, g) w = Weight(c, gw) p = Conv<pads=[1,1,1,1]>(a, w) b = Pair(p, g)"


def after_conv(nodes, shape="1,4,6,6", output="float y", **constants):
    return graph(f"(float[{shape}] x) => ({output}) {{ {CONV} {nodes} }}", g=G, gw=GW, c=codes(4, 4, 3, 3), **constants)


def shaped(model):
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(model)


@st.composite
def factorings(draw, factors=(2, 2, 3, 1, 5, 2, 1)):
    mixed = draw(st.permutations(factors))
    ends = sorted(draw(st.sets(st.integers(1, len(factors) - 1), max_size=3)))
    return tuple(math.prod(part) for part in np.split(np.array(mixed), ends))


@given(st.lists(factorings(), min_size=2, max_size=4), st.randoms())
def test_a_view_follows_any_reshapes_and_transposes(shapes, random):
    builder, shapes = Builder(TFLITE), [tuple(map(int, shape)) for shape in shapes]
    want = np.arange(120).reshape(shapes[0])
    view = View.of(builder.constant(want))
    for shape in shapes[1:]:
        perm = random.sample(range(want.ndim), want.ndim)
        want, view = want.transpose(perm).reshape(shape), view.transposed(perm)
        view = view.reshaped(shape) or View.of(builder.place(view, shape=shape))
        assert np.array_equal(builder.place(view).data, want)
        assert np.array_equal(view.arrange(want), view.tensor.data)


@pytest.mark.parametrize(
    "nodes",
    [
        "f = Flatten(b) m = Weight(k, gw) q = MatMul(f, m) y = Pair(q, g)",
        "t = Transpose<perm=[0,2,3,1]>(b) y = Reshape(t, rows)",
        "s = GlobalAveragePool(b) e = Pair(s, g) m = Mul(b, e) n = Pair(m, g) y = GlobalMaxPool(n)",
        "l, r = Split<axis=1, num_outputs=2>(b) j = Concat<axis=1>(r, l) y = GlobalMaxPool(j)",
        "f = Reshape(b, cells) j = Concat<axis=2>(f, f) s = Softmax<axis=1>(j) y = Transpose<perm=[0,2,1]>(s)",
    ],
    ids=["classifier", "box-head", "squeeze-excite", "split-concat", "cell-head"],
)
def test_only_the_input_is_transposed(nodes):
    constants = {"k": codes(144, 3, low=-9, high=9), "rows": ints(1, -1, 2), "cells": ints(1, 4, 36)}
    _, flat = convert(shaped(after_conv(nodes, **constants)))
    assert [op.kind for op in flat.operators[:2]] == ["QUANTIZE", "TRANSPOSE"]
    assert kinds(flat)["TRANSPOSE"] == 1
    assert not float_kinds(flat)


def test_a_channels_last_model_has_no_transpose():
    model = graph(
        f"""(float[1,6,6,4] i) => (float[1,6,6,4] y) {{
            x = Transpose<perm=[0,3,1,2]>(i) {CONV} y = Transpose<perm=[0,2,3,1]>(b) }}""",
        g=G,
        gw=GW,
        c=codes(4, 4, 3, 3),
    )
    for channels_last_io in (False, True):
        _, flat = convert(model, channels_last_io=channels_last_io)
        assert list(kinds(flat)) == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]


def test_sequences_are_not_reshaped_between_layers():
    model = graph(
        """(float[1,4,20] x) => (float[1,4,16] y) {
            a = Pair(x, g) w = Weight(c, gw) p = Conv(a, w) b = Pair(p, g) t = Tanh(b) e = Pair(t, gt)
            s = Add(b, e) f = Pair(s, g) q = Conv(f, w) y = Pair(q, g) }""",
        g=G,
        gw=GW,
        gt=grid(1 / 128, 0, np.int8),
        c=codes(4, 4, 3),
    )
    names = [op.kind for op in convert(model)[1].operators]
    assert names[names.index("CONV_2D") :][:4] == ["CONV_2D", "TANH", "ADD", "CONV_2D"]


def test_integer_and_channels_last_ports():
    model = after_conv("y = Relu(b)", "1,4,6,5", "float[1,4,6,5] y")
    result, flat = convert(model, integer_io=True, channels_last_io=True)
    assert list(kinds(flat)) == ["CONV_2D"]
    assert [(x.name, x.shape, x.dtype) for x in flat.inputs + flat.outputs] == [
        (n, (1, 6, 5, 4), np.int8) for n in "xy"
    ]
    feed = feeds(model)[0]
    ((got,),) = litert.run(result.model, [[flat.inputs[0].grid.quantize(feed["x"].transpose(0, 2, 3, 1))]])
    want = run(model, [feed])[0][0].transpose(0, 2, 3, 1)
    assert np.abs(flat.outputs[0].grid.dequantize(got) - want).max() < 0.041
    assert [finding.code for finding in result.report.findings] == ["integer-port"] * 2


@pytest.mark.parametrize(
    ("nodes", "port"), [("a = Pair(x, g) y = Sin(a)", "output `y`"), ("s = Sin(x) y = Pair(s, g)", "input `x`")]
)
def test_a_port_without_a_grid_cannot_hold_codes(nodes, port):
    with pytest.raises(requant.InputError, match=port):
        convert(graph(f"(float[4] x) => (float[4] y) {{ {nodes} }}", g=G), integer_io=True)


def test_names_order_types_and_metadata_survive():
    model = graph(
        """(float16[2,3] h, uint8[2,3] u, int64[2] i)
            => (uint8[2,3] q, float16[2,3] y, float[2,3] z, float[2,3] same, int64[2] i) {
            y = Pair(h, gh) d = DequantizeLinear(u, g_s, g_z) z = Gather(d, i) same = Identity(z)
            q = QuantizeLinear(z, k_s, k_z) }""",
        gh=grid(np.float16(0.05), 3, np.int8),
        g=grid(0.1, 100),
        k=grid(0.3, 7),
    )
    model.metadata_props.add(key="author", value="Zoë")
    given = {"h": floats(2, 3).astype(np.float16), "u": codes(2, 3, low=0, high=255, dtype=np.uint8), "i": ints(1, 0)}
    result, flat = convert(model, samples={name: array[None] for name, array in given.items()})
    assert [x.name for x in flat.inputs] == ["h", "u", "i"]
    assert flat.metadata == {"author": "Zoë"}
    outputs = interpreter.Interpreter(model_content=result.model).get_signature_runner()(**given)
    for value, want in zip(model.graph.output, run(model, [given])[0], strict=True):
        assert outputs[value.name].dtype == want.dtype
        np.testing.assert_allclose(outputs[value.name], want, atol=1 if value.name == "q" else 0.003)


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        ("N,4,6,6", "f = Flatten(b) m = Weight(k, gw) q = MatMul(f, m) y = Pair(q, g)"),
        ("N,4,6,6", "s = Shape<end=1>(b) t = Concat<axis=0>(s, rest) y = Reshape(b, t)"),
        ("N,4,6,6", "q = ConvTranspose<strides=[2,2]>(b, w) y = Pair(q, g)"),
        ("N,4,6,6", 'y = Resize(b, "", twice)'),
        ("N,4,H,W", "q = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w) e = Pair(q, g) m = GlobalMaxPool(e) y = Flatten(m)"),
        ("N,4,H,W", 'u = Resize<mode="linear">(b, "", twice) y = Pair(u, g)'),
        ("N,4,H,W", 'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(b, "", twice)'),
        ("N,4,H,W", "q = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(b, w) y = Pair(q, g)"),
        ("N,4,H,W", "s = Shape<end=2>(b) t = Concat<axis=0>(s, last) y = Reshape(b, t)"),
    ],
)
@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_symbolic_sizes_stay_free(shape, nodes, format):
    pytest.importorskip("circle_schema")
    constants = {"k": codes(144, 3, low=-9, high=9), "rest": ints(-1, 4), "last": ints(-1)}
    model = shaped(after_conv(nodes, shape, twice=np.array([1, 1, 2, 2], np.float32), **constants))
    result, flat = convert(model, format)
    assert [not is_fixed([size]) for size in flat.inputs[0].shape] == [size.isalpha() for size in shape.split(",")]
    assert not float_kinds(flat)
    sizes = [(3, 4, 6, 6), (1, 4, 6, 6)] if "H" not in shape else [(2, 4, 7, 10), (1, 4, 4, 5)]
    inputs = [{"x": floats(*size)} for size in sizes if format == "tflite"]
    gots = litert.run(result.model, [[feed["x"]] for feed in inputs]) if inputs else []
    for (want,), (got,) in zip(run(model, inputs), gots, strict=True):
        np.testing.assert_allclose(got, want, atol=0.081, strict=True)


def test_sizes_that_must_be_fixed_are_asked_for():
    model = shaped(after_conv("y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(b)", "1,4,H,W"))
    with pytest.raises(requant.InputError, match=r"(?s)MaxPool.*--input-shape"):
        convert(model)
    _, flat = convert(model, input_shapes={"x": (1, 4, 8, 8)}, samples=samples(after_conv("y = Relu(b)", "1,4,8,8")))
    assert flat.outputs[0].shape == (1, 4, 4, 4)
