"""Ops that have no kernel are spelled in others, and the file gives what the model does."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from flat_cases import convert, float_kinds, kinds, samples
from graphs import codes, floats, graph, grid, run

import requant

litert = pytest.importorskip("ai_edge_litert.interpreter")


def model_of(text, opset=21, **constants):
    return onnx.shape_inference.infer_shapes(graph(text, opset, **constants))


def check(model, *feeds, error=1e-5, **options):
    result, flat = convert(model, samples=list(feeds), **options)
    runner = litert.Interpreter(model_content=result.model).get_signature_runner()
    for feed, (want,) in zip(feeds, run(model, feeds), strict=True):
        got = runner(**feed)["y"]
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=0, atol=error)
    return flat


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample(mode, padding, corners):
    attributes = f'mode="{mode}", padding_mode="{padding}", align_corners={corners}'
    model = model_of(f"(float[2,3,5,4] x, float[2,6,3,2] at) => (y) {{ y = GridSample<{attributes}>(x, at) }}")
    assert "GATHER" in kinds(check(model, {"x": floats(2, 3, 5, 4), "at": floats(2, 6, 3, 2, seed=1)}, exact=True))


def test_grid_sample_gathers_codes_in_a_batch_of_any_size():
    text = "(float[N,3,5,4] x, float[N,6,3,2] at) => (y) { a = Pair(x, g)  y = GridSample(a, at) }"
    feeds = [{"x": floats(n, 3, 5, 4), "at": floats(n, 6, 3, 2, seed=1)} for n in (1, 3)]
    flat = check(model_of(text, g=grid(0.03, 128)), *feeds, exact=True)
    assert {op.inputs[0].dtype.name for op in flat.operators if op.kind == "GATHER"} == {"int8"}


def test_deformable_conv():
    model = model_of(
        """(float[2,4,6,5] x, float[2,24,3,5] at, float[2,12,3,5] mask) => (y) {
            y = DeformConv<group=2, offset_group=2, strides=[2,1], dilations=[1,2], pads=[1,1,1,1]>(
                x, w, at, b, mask) }""",
        22,
        w=floats(6, 2, 3, 2),
        b=floats(6),
    )
    feed = {"x": floats(2, 4, 6, 5), "at": floats(2, 24, 3, 5, spread=2, seed=1), "mask": floats(2, 12, 3, 5, seed=2)}
    assert kinds(check(model, feed, error=1e-4, exact=True))["CONV_2D"] == 1


VOLUMES = [
    "w = Weight<axis=0>(c, gw)  r = Conv<group=2, strides=[2,1,2], dilations=[1,2,1], pads=[1,0,1,2,1,0]>(a, w, b)",
    'w = Weight<axis=0>(c, gw)  r = Conv<group=2, auto_pad="SAME_LOWER">(a, w)',
    "w = Weight(c, one)  r = ConvTranspose<strides=[2,2,1]>(a, w)",
    "r = MaxPool<kernel_shape=[2,2,2], strides=[2,2,2]>(a)",
    "r = AveragePool<kernel_shape=[2,3,2], strides=[2,1,2]>(a)",
]


@pytest.mark.parametrize("nodes", VOLUMES, ids=range(len(VOLUMES)))
def test_three_spatial_axes_stay_on_integers(nodes):
    model = model_of(
        f"(float[2,4,5,6,4] x) => (y) {{ a = Pair(x, g)  {nodes}  y = Pair(r, h) }}",
        g=grid(0.03, 120),
        h=grid(0.05, 128),
        c=codes(4, 2, 2, 3, 2),
        gw=grid(np.linspace(0.004, 0.008, 4), 0, np.int8),
        one=grid(0.005, 0, np.int8),
        b=floats(4),
    )
    assert not float_kinds(check(model, {"x": floats(2, 4, 5, 6, 4)}, error=0.0501))


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        ((2, 64, 1), "y = STFT(x, step, window)"),
        ((1, 64, 1), 'y = STFT<onesided=0>(x, step, "", length)'),
        ((2, 10, 3, 2), "y = DFT<inverse=1>(x, length, first)"),
        ((2, 3, 20, 1), "y = DFT<onesided=1>(x)"),
    ],
)
def test_fourier_transforms(shape, nodes):
    constants = {"step": np.int64(6), "length": np.int64(16), "first": np.int64(1), "window": np.hanning(16)}
    model = model_of(f"(float{list(shape)} x) => (y) {{ {nodes} }}", **constants)
    assert kinds(check(model, {"x": floats(*shape)}, error=1e-4, exact=True)).keys() & {"CONV_2D", "FULLY_CONNECTED"}


@pytest.mark.parametrize(
    ("attributes", "kind"),
    [
        ('mode="linear"', "RESIZE_BILINEAR"),
        ('mode="linear", coordinate_transformation_mode="align_corners"', "RESIZE_BILINEAR"),
        ('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', "GATHER"),
        ('coordinate_transformation_mode="asymmetric", nearest_mode="floor"', "GATHER"),
        ('mode="nearest"', "GATHER"),
    ],
)
def test_a_resize_to_a_given_size(attributes, kind):
    nodes = f'sizes = Concat<axis=0>(lead, size)  y = Resize<{attributes}>(x, "", "", sizes)'
    model = graph(f"(float[1,2,8,6] x, int64[2] size) => (float[1,2,H,W] y) {{ {nodes} }}", lead=[1, 2])
    feeds = [{"x": floats(1, 2, 8, 6), "size": np.int64(size)} for size in ([20, 9], [1, 5], [8, 6])]
    assert kind in kinds(check(model, *feeds, exact=True))


def test_a_resize_by_given_factors():
    model = graph('(float[1,2,8,6] x, float[4] by) => (float[?,?,?,?] y) { y = Resize<mode="linear">(x, "", by) }')
    assert "RANGE" in kinds(check(model, {"x": floats(1, 2, 8, 6), "by": np.float32([1, 1, 1.7, 0.6])}, exact=True))


def test_a_network_that_stays_in_integers_is_exact():
    model = model_of(
        """(uint8[1,3,8,8] x) => (y) { s = ConvInteger<pads=[1,1,1,1]>(x, w, zero)  m = Mul(s, factor)
            d = Div(m, shift)  c = Clip(d, low, high)  b = Cast<to=2>(c)
            f = Flatten(b)  y = MatMulInteger(f, v, zero) }""",
        w=codes(4, 3, 3, 3),
        v=codes(256, 5),
        zero=np.uint8(100),
        **{name: np.int32(n) for name, n in {"factor": 75, "shift": 8192, "low": 0, "high": 255}.items()},
    )
    check(model, {"x": codes(1, 3, 8, 8, low=0, high=255, dtype=np.uint8)}, error=0)


def test_sums_beyond_float32_are_exact():
    text = "(uint8[2,3001] x) => (y) { y = MatMulInteger(x, v) }"
    model = model_of(text, v=codes(3001, 4, low=200, high=255, dtype=np.uint8))
    flat = check(model, {"x": codes(2, 3001, low=200, high=255, dtype=np.uint8)}, error=0)
    assert kinds(flat)["FULLY_CONNECTED"] == 2


@pytest.mark.parametrize("nodes", ["w = Weight<axis=1>(c, gw)", "w = Pair<axis=1>(real, gw)"])
def test_float8_weights_become_int8(nodes):
    model = model_of(
        f"(float[4,16] x) => (y) {{ {nodes}  y = MatMul(x, w) }}",
        c=floats(16, 3, spread=80).astype(ml_dtypes.float8_e4m3fn),
        real=floats(16, 3, spread=0.2),
        gw=grid([0.002, 0.003, 0.001], 0, ml_dtypes.float8_e4m3fn),
    )
    given = {"x": samples(model)["x"][0]}
    assert not float_kinds(check(model, given, error=0.05))
    check(model, given, exact=True)


def branches(other="Neg(x)", shape="2,4"):
    return graph(
        f"""(float[2,4] x, int64 rate) => (float[?,?] y) {{ wide = Equal(rate, usual)
            y = If(wide) <then_branch = a () => (float[2,4] p) {{ p = Abs(x) }},
                          else_branch = b () => (float[{shape}] q) {{ q = {other} }}> }}""",
        usual=np.int64(16000),
    )


def test_both_branches_of_an_if_are_written():
    feeds = [{"x": floats(2, 4), "rate": np.array(rate)} for rate in (16000, 8000)]
    assert "SELECT_V2" in kinds(check(branches(), *feeds, exact=True))


def test_branches_of_two_shapes_need_the_value_of_their_setting():
    model = branches("Transpose(x)", "4,2")
    with pytest.raises(requant.InputError, match="cannot both run") as raised:
        convert(model)
    assert "--input-value" in raised.value.remedy
    _, flat = convert(model, input_values={"rate": 8000})
    assert [x.name for x in flat.inputs] == ["x"] and kinds(flat) == {"TRANSPOSE": 1}


def test_a_transposed_conv_with_as_many_taps_as_its_stride_takes_output_padding():
    nodes = "y = ConvTranspose<strides=[2,2], output_padding=[1,0]>(x, w, b)"
    model = model_of(f"(float[1,3,6,5] x) => (y) {{ {nodes} }}", w=floats(3, 2, 2, 2), b=floats(2))
    assert kinds(check(model, {"x": floats(1, 3, 6, 5)}, exact=True))["TRANSPOSE_CONV"] == 1
