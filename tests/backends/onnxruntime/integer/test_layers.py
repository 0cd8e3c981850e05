import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import SHARED, codes, finding_codes, floats, graph, grid, largest_error, ops, optimized, run

import requant

LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
BOTH = pytest.mark.parametrize("standard", [False, True])
STEP = 0.05


def layer(op, x, w, y, axis=0, bias=None, pair=True, weights=None, zero=0, dtype=np.int8, tail="", input_type=np.int8):
    text = f"""(float{x} x) => (float{y} y) {{
        a = Pair(x, g)  w = Weight<axis={axis}>(c, k)
        [layer] p = {op}(a, w{", b" if bias and not tail else ""})  {tail or "s = Identity(p)"}
        y = {"Pair(s, h)" if pair else "Identity(s)"} }}"""
    k = grid(np.linspace(0.002, 0.004, w[axis]), zero, dtype)
    c = codes(*w, low=-127, high=127) if weights is None else weights
    return graph(text, g=grid(0.03, 3, input_type), h=grid(STEP, -5, np.int8), c=c, k=k, b=floats(*bias or ()))


def on_integers(model, standard=False, limit=STEP, **options):
    result, report = optimized(model, format="integer", standard_ops=standard, **options)
    assert LAYERS.isdisjoint(ops(result)) and all(status.integer for status in report.layers)
    assert not [finding for finding in report.findings if finding.severity == "warning" and finding.node]
    assert not standard or {node.domain for node in result.graph.node} == {""}
    for on in (False, True):
        assert largest_error(model, result, optimized=on) <= limit * 1.001
    return result, report


CASES = {
    "conv": ("Conv<pads=[1, 1, 1, 1]>", "[n, 3, 5, 5]", (4, 3, 3, 3), "[n, 4, 5, 5]", 0, (4,)),
    "grouped 1-D conv": ("Conv<group=2>", "[1, 4, 7]", (6, 2, 3), "[1, 6, 5]"),
    "gemm": ("Gemm<transB=1>", "[n, 8]", (5, 8), "[n, 5]", 0, (5,)),
    "one row": ("Gemm", "[1, 8]", (8, 5), "[1, 5]", 1, (1, 5)),
    "every flag": ("Gemm<transA=1, alpha=0.5, beta=2.0>", "[8, 3]", (8, 5), "[3, 5]", 1, (5,)),
    "gemm without bias": ("Gemm<transB=1, alpha=0.5>", "[3, 8]", (5, 8), "[3, 5]"),
    "matmul": ("MatMul", "[n, 3, 8]", (8, 5), "[n, 3, 5]", 1),
}


@BOTH
@pytest.mark.parametrize("case", CASES)
def test_layers_between_grids_touch_no_floats(case, standard):
    result, report = on_integers(layer(*CASES[case]), standard)
    assert ops(result)["QuantizeLinear"] == ops(result)["DequantizeLinear"] == 1
    assert "stays-float" not in finding_codes(report)


@BOTH
@pytest.mark.parametrize("case", CASES)
def test_layers_with_no_output_grid_still_sum_integers(case, standard):
    _, report = on_integers(layer(*CASES[case], pair=False), standard, limit=2e-4)
    assert [f.node for f in report.findings if f.code == "stays-float"] == ["layer"]


@BOTH
@pytest.mark.parametrize("rows", ["", "n, ", "2, 3, ", "n, m, "])
def test_the_add_after_a_matmul_joins_the_accumulator(rows, standard):
    model = layer("MatMul", f"[{rows}8]", (8, 5), f"[{rows}5]", 1, (5,), tail="s = Add(p, b)")
    assert "stays-float" not in finding_codes(on_integers(model, standard)[1])


@BOTH
def test_awkward_matrix_products(standard):
    on_integers(layer("Gemm<alpha=-2.0>", "[3, 8]", (8, 5), "[3, 5]", 1, (5,)), standard)
    on_integers(layer("Gemm", "[3, 8]", (8, 5), "[3, 5]", 1, (3, 5)), standard)
    unsigned = codes(8, 5, low=0, high=255, dtype=np.uint8)
    zeros = [0, 255, 3, 200, 128]
    on_integers(
        layer("Gemm", "[3, 8]", (8, 5), "[3, 5]", 1, (5,), weights=unsigned, zero=zeros, dtype=np.uint8), standard
    )
    text = """(float[2, 4, 4] x) => (float[2, 4, 4] y) {
        a = Pair(x, g)  t = Transpose<perm=[0, 2, 1]>(a)  p = MatMul(a, t)  y = Pair(p, h) }"""
    assert ops(on_integers(graph(text, g=grid(0.03, 0, np.int8), h=grid(STEP, 99)), standard)[0])["QLinearMatMul"] == 1


@pytest.mark.parametrize("case", ["conv", "gemm"])
def test_a_zero_point_for_each_channel(case):
    shape = CASES[case][2]
    weights, zeros = codes(*shape, low=0, high=255, dtype=np.uint8), [0, 255, 3, 200, 128][: shape[0]]
    _, report = on_integers(layer(*CASES[case], weights=weights, zero=zeros, dtype=np.uint8), True)
    assert "stays-float" not in finding_codes(report)


@pytest.mark.parametrize("target", ["onnx-integer", "generic", "ort-cpu"])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4])
def test_weight_types_on_other_targets(target, dtype):
    weights = codes(4, 3, 3, 3, low=0, high=7).astype(dtype)
    on_integers(layer(*CASES["conv"], weights=weights, zero=2, dtype=dtype), target=target)


@pytest.mark.parametrize(
    ("attributes", "channels", "size"),
    [
        ("strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]", 3, "10, 10"),
        ("strides=[2, 3], group=2, pads=[0, 3, 1, 0]", 6, "10, 12"),
        ("dilations=[2, 1]", 3, "9, 7"),
        ('strides=[2, 2], auto_pad="SAME_UPPER"', 3, "10, 10"),
        ('strides=[2, 2], auto_pad="SAME_LOWER"', 3, "10, 10"),
        ("strides=[2, 2], output_shape=[10, 10]", 3, "10, 10"),
    ],
)
def test_conv_transpose(attributes, channels, size):
    model = layer(
        f"ConvTranspose<{attributes}>", "[n, 4, 5, 5]", (4, 3, 3, 3), f"[n, {channels}, {size}]", 1, (channels,)
    )
    assert ops(on_integers(model, True)[0])["QLinearConv"] == 1


def test_samples_fill_the_gaps_between_layers():
    text = """(float[n, 8] x) => (float[n, 8] y) {
        a = Pair(x, g)  p = Gemm(a, w, b)  t = Tanh(p)  s = Sigmoid(t)  m = Mul(t, s)  y = Gemm(m, w, b) }"""
    model = graph(text, g=grid(0.03, 128), w=floats(8, 8, spread=0.3), b=floats(8))
    result, report = on_integers(model, limit=0.08, samples={"x": floats(64, 8, spread=1.5)})
    assert ops(result)["QGemm"] == 2 and ops(result)["Gather"] == 1 and "stays-float" not in finding_codes(report)


def test_a_layer_with_no_integer_form_is_listed():
    result, report = optimized(layer(*CASES["conv"], input_type=np.int16), format="integer", target="generic")
    assert ops(result)["Conv"] == 1 and not report.layers[0].integer
    assert "layer" in {finding.node for finding in report.findings if finding.severity == "warning"}


def test_exact_keeps_layers_as_they_are():
    model = layer(*CASES["conv"])
    result, report = optimized(model, format="integer", exact=True)
    assert largest_error(model, result) == 0 and not report.layers[0].integer and report.withheld


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs QEMU, to emulate a CPU without VNNI")
def test_nothing_saturates_without_vnni(tmp_path):
    feed, wants = {"x": np.full((1, 16, 4, 4), 3.7, np.float32)}, []
    full = np.full((16, 16, 1, 1), 127, np.int8)
    for op, pair in [("Conv", True), ("Conv", False), ('ConvTranspose<auto_pad="SAME_UPPER">', False)]:
        model = layer(op, "[1, 16, 4, 4]", full.shape, "[1, 16, 4, 4]", int(op != "Conv"), pair=pair, weights=full)
        next(t for t in model.graph.initializer if t.name == "h_s").CopyFrom(
            onnx.numpy_helper.from_array(np.float32(0.3), "h_s")
        )
        requant.optimize(model, format="integer").save(tmp_path / f"{len(wants)}.onnx")
        wants.append(run(model, [feed])[0][0])
    script = """import numpy as np, onnxruntime as ort
x = np.full((1, 16, 4, 4), 3.7, np.float32)
np.save("got.npy", [ort.InferenceSession(f"{n}.onnx").run(None, {"x": x})[0] for n in range(3)])"""
    subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300
    )
    assert np.abs(np.load(tmp_path / "got.npy") - wants).max() <= 0.301


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real networks")
@BOTH
@pytest.mark.parametrize(
    ("name", "crop"),
    [
        ("tf2onnx_mlperf_resnet8_qdq", lambda photos: photos[:, ::8, ::8]),
        ("brevitas_quickdraw_cnn_qcdq", lambda photos: photos[:, None, :224:8, :224:8, 1] / 255),
    ],
)
def test_real_networks(name, crop, standard):
    model = onnx.load(SHARED / "models" / f"{name}.onnx")
    photos = np.load(SHARED / "models" / "photos.npz")["photos"].astype(np.float32)
    samples = {model.graph.input[0].name: crop(photos)}
    result, report = optimized(model, format="integer", standard_ops=standard, samples=samples)
    assert LAYERS.isdisjoint(ops(result)) and min(report.verification.outputs_db.values()) >= 30
