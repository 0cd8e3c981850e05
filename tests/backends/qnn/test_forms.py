"""Ops that QNN refuses or misreads are written in other forms, and run on its emulator."""

import numpy as np
import onnx
import pytest
from detectors import detector, images
from flat_cases import samples
from graphs import codes, finding_codes, floats, graph, grid, largest_error, ops, optimized, rewrites

WHOLE = "QNN takes the whole model with CPU fallback off, and computes no op in float"
IMAGE, STEP = "1,4,9,8", 0.04
CONSTANTS = {
    "g": grid(0.03, 128),
    "h": grid(STEP, 120),
    "twice": np.float32([1, 1, 2, 2]),
    "uneven": np.float32([1, 1, 1.5, 0.7]),
    "taps": codes(4, 3, 3, 3),
    "single": codes(4, 1, 4, 4),
    "three": grid(np.linspace(0.002, 0.004, 3), 0, np.int8),
    "four": grid(np.linspace(0.002, 0.004, 4), 0, np.int8),
    "matrix": codes(8, 4),
    "bias": floats(4, spread=0.3),
    "biases": floats(6, spread=0.3),
    "table": floats(6, 4, spread=0.3),
    "widths": np.int64([1, 2, 2, 0]),
    "sides": np.int64([-1, 2]),
    "across": np.int64(1),
    "gain": np.full((9, 8), 0.75),
}
POOL, MODE = "kernel_shape=[3,3], pads=[1,1,1,1]", "coordinate_transformation_mode"
CASES = {
    "dilated-max": (IMAGE, f"r = MaxPool<{POOL}, dilations=[2,2]>(a)", "Max"),
    "ceil-max": (IMAGE, f"r = MaxPool<{POOL}, strides=[2,3], ceil_mode=1>(a)", "MaxPool"),
    "volume-max": ("1,2,4,4,4", "r = MaxPool<kernel_shape=[2,2,2], strides=[2,2,2]>(a)", "Max"),
    "dilated-average": (IMAGE, "r = AveragePool<kernel_shape=[3,3], dilations=[2,2]>(a)", "Conv"),
    "ceil-average": (IMAGE, f"r = AveragePool<{POOL}, strides=[2,2], ceil_mode=1, count_include_pad=1>(a)", "Conv"),
    "counted-padding": (IMAGE, f"r = AveragePool<{POOL}, strides=[3,3], count_include_pad=1>(a)", "Conv"),
    "nearest-ceil": (IMAGE, 'r = Resize<nearest_mode="ceil">(a, "", twice)', "Gather"),
    "nearest-restated": (IMAGE, f'r = Resize<{MODE}="asymmetric">(a, "", twice)', "Resize"),
    "linear-restated": (IMAGE, f'r = Resize<mode="linear", {MODE}="half_pixel_symmetric">(a, "", twice)', "Resize"),
    "linear-uneven": (IMAGE, 'r = Resize<mode="linear">(a, "", uneven)', "Add"),
    "dilated-deconv": (IMAGE, "w = Weight<axis=1>(taps, three) r = ConvTranspose<dilations=[2,1]>(a, w)", "Conv"),
    "grouped-deconv": (
        IMAGE,
        "w = Weight<axis=1>(taps, three) "
        "r = ConvTranspose<group=2, strides=[2,3], pads=[1,3,0,4], output_padding=[1,0]>(a, w, biases)",
        "Conv",
    ),
    "depthwise-deconv": (
        IMAGE,
        'w = Weight<axis=0>(single, four) r = ConvTranspose<group=4, strides=[2,2], auto_pad="SAME_LOWER">(a, w)',
        "Conv",
    ),
    "scaled-gemm": ("6,8", "w = Weight<axis=1>(matrix, four) r = Gemm<alpha=-0.5, beta=2.0>(a, w, bias)", "Gemm"),
    "gemm-table": ("6,8", "w = Weight<axis=1>(matrix, four) r = Gemm<beta=2.0>(a, w, table)", "Add"),
    "pad-axes": (IMAGE, 'r = Pad(a, widths, "", sides)', "Pad"),
    "pad-wrap": (IMAGE, 'r = Pad<mode="wrap">(a, widths, "", sides)', "Gather"),
    "reverse-sums": (IMAGE, "r = CumSum<reverse=1, exclusive=1>(a, across)", "MatMul"),
    "volume-norm": ("1,4,3,4,5", "r = InstanceNormalization(a, bias, bias)", "Reshape"),
    "layer-norm": (IMAGE, "r = LayerNormalization<axis=2>(a, gain)", "Reshape"),
}


def model_of(shape, nodes):
    text = f"(float[{shape}] x) => (y) {{ a = Pair(x, g) {nodes} y = Pair(r, h) }}"
    return onnx.shape_inference.infer_shapes(graph(text, opset=22, **CONSTANTS))


@pytest.mark.parametrize("name", CASES)
def test_the_npu_takes_them_whole(name):
    pytest.importorskip("onnxruntime_qnn")
    shape, nodes, op = CASES[name]
    model = model_of(shape, nodes)
    result, report = optimized(model, target="qnn", samples=samples(model))
    assert report.verification.passed and report.verification.notes[-1] == WHOLE
    assert op in ops(result) and "ConvTranspose" not in ops(result)
    assert all(layer.integer for layer in report.layers) and "target-limit" not in finding_codes(report)
    assert largest_error(model, result) <= 2.01 * STEP


def test_a_layer_that_stays_refused_is_not_counted_as_integer():
    _, report = optimized(model_of(*CASES["dilated-deconv"][:2]), target="qnn", exact=True, verify=False)
    assert [layer.integer for layer in report.layers] == [False]
    assert any(f.code == "target-limit" and "dilation" in f.notes[0] for f in report.findings)


@pytest.mark.parametrize("g", [grid(0.046, 18), grid(0.0002, 4600, np.uint16)], ids=["8-bit", "16-bit"])
def test_faint_channels_do_not_saturate(g):
    pytest.importorskip("onnxruntime_qnn")
    usual = 1.2 * 2**-9  # its multiplier needs no fitting
    scales = np.float32([usual, 3e-12, usual, 1e-9, 2e-8, usual, 9e-13, usual])
    model = graph(
        """(float[1,64,4,4] x) => (float[1,8,4,4] y) {
            a = Pair(x, g) w = Weight<axis=0>(c, gw) r = Conv(a, w, b) y = Pair(r, h) }""",
        g=g,
        h=grid(g[0] * 1.2, int(g[1]) * 8, g[1].dtype),
        c=codes(8, 64, 1, 1, low=-127, high=127),
        gw=grid(scales, 0, np.int8),
        b=np.where(scales > 1e-3, 0.2, -3e-7),
    )
    result, report = optimized(model, target="qnn")
    assert report.verification.passed and rewrites(report)["widen-weight-scale"] == 1
    assert largest_error(model, result) <= 2.01 * 1.2 * g[0]


def test_a_detector_converts_with_its_head():
    pytest.importorskip("onnxruntime_qnn")
    _, report = optimized(detector(), target="qnn", samples=images())
    assert report.verification.passed and "takes the whole model" in report.verification.notes[-1]
    assert all(layer.integer for layer in report.layers)


@pytest.mark.parametrize("gate", ["Sub(one, s)", "Min(s, half)", "Max(s, half)"])
def test_float_ops_that_stop_the_compiler_are_spelled_in_others(gate):
    pytest.importorskip("onnxruntime_qnn")
    text = f"(float[1,1,64] x) => (float[1,1,64] y) {{ s = Sigmoid(x)  m = {gate}  t = Tanh(x)  y = Mul(m, t) }}"
    result, report = optimized(model := graph(text, one=1.0, half=0.5), target="qnn")
    assert report.verification.runtime == "qnn" and ops(result).keys().isdisjoint({"Sub", "Min", "Max"})
    assert largest_error(model, result) == 0


def test_a_recurrent_layer_is_unrolled():
    pytest.importorskip("onnxruntime_qnn")
    text = "(float[2,1,8] x) => (float[2,1,1,4] y) { y = GRU<hidden_size = 4>(x, w, r) }"
    model = graph(text, w=floats(1, 12, 8, spread=0.3), r=floats(1, 12, 4, spread=0.3))
    result, report = optimized(model, target="qnn")
    assert report.verification.runtime == "qnn" and "GRU" not in ops(result) and largest_error(model, result) < 0.02


def test_a_node_with_six_axes_is_named():
    _, report = optimized(model_of("1,2,2,2,2,2", "[wide] r = Sigmoid(a)"), target="qnn", verify=False)
    assert [f.node for f in report.findings if f.code == "target-limit" and "6 axes" in f.notes[0]] == ["wide"]
