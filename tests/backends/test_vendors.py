"""The built-in targets, on their own runtimes where those are installed."""

import os
import platform
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import codes, feeds, finding_codes, floats, graph, grid, largest_error, ops, optimized, rewrites, run

from requant.backends.registry import find_runtime
from requant.execution.metrics import sqnr_db


def block(activations, skip="x", between="", add="z2"):
    """A residual block. Its skip is the unrounded input, unless told otherwise."""
    text = f"""(float[1,8,6,6] x) => (float[1,8,6,6] y) {{
        a = Pair(x, g) w1 = Weight<axis=0>(c1, gw) b1 = Weight(bias, gb) z1 = Conv<pads=[1,1,1,1]>(a, w1, b1)
        r1 = Relu(z1) p1 = Pair(r1, g) w2 = Weight<axis=0>(c2, gw) z2 = Conv<pads=[1,1,1,1]>(p1, w2)
        {between} s = Add({add}, {skip}) r2 = Relu(s) y = Pair(r2, g) }}"""
    weights = {"c1": codes(8, 8, 3, 3), "c2": codes(8, 8, 3, 3, seed=1), "bias": codes(8, dtype=np.int32)}
    return graph(
        text, g=activations, gw=grid(np.linspace(3e-3, 4e-3, 8), 0, np.int8), gb=grid(0.01, 0, np.int32), **weights
    )


def stacked(inputs):
    return {name: np.stack([feed[name] for feed in inputs]) for name in inputs[0]}


def decibels(before, after, inputs, runtime):
    session = find_runtime(runtime).load(ir.from_proto(after))
    return sqnr_db([outputs[0] for outputs in run(before, inputs)], [session(feed)[0] for feed in inputs])


def zero_points(model):
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return [constants[node.input[2]] for node in model.graph.node if "uantizeLinear" in node.op_type]


def suits_tensorrt(model):
    return all(zero.dtype == np.int8 and not zero.any() for zero in zero_points(model))


def makers(model, op):
    made = {name: node.op_type for node in model.graph.node for name in node.output}
    return [[made.get(name) for name in node.input] for node in model.graph.node if node.op_type == op]


def test_tensorrt_takes_a_middle_zero_point_exactly_and_says_that_it_was_not_run():
    model = block(grid(0.04, 128), skip="a")
    result, report = optimized(model, target="tensorrt", exact=True)
    assert suits_tensorrt(result) and largest_error(model, result) == 0
    assert makers(result, "Conv")[0] == ["DequantizeLinear", "DequantizeLinear", None]
    assert makers(result, "Relu") == [["Conv"], ["Add"]]
    assert finding_codes(report) == {"not-run-on-target"}


def test_tensorrt_gets_no_other_zero_points():
    model = block(grid(0.04, 100), skip="a", between="p2 = Pair(z2, g)", add="p2")
    result, report = optimized(model, target="tensorrt", exact=True)
    assert suits_tensorrt(result) and "Round" in ops(result) and largest_error(model, result) == 0
    result, report = optimized(model, target="tensorrt")
    assert suits_tensorrt(result) and "target-limit" not in finding_codes(report)
    assert makers(result, "Add") == [["Conv", "DequantizeLinear"]]
    assert decibels(model, result, feeds(model), "onnxruntime-reference") > 25


def test_tensorrt_keeps_the_relu_that_an_unsigned_grid_stood_for():
    model = graph("(float[64] x) => (float[64] y) { y = Pair(x, g) }", g=grid(0.01, 0))
    result, _ = optimized(model, target="tensorrt", allow=["regrid"])
    assert suits_tensorrt(result) and ops(result)["Relu"] == 1
    assert largest_error(model, result) < 0.016


def test_tensorrt_gets_a_grid_on_the_skip():
    model = block(grid(0.04, 0, np.int8))
    assert makers(optimized(model, target="tensorrt")[0], "Add") == [["Conv", None]]
    result, _ = optimized(model, target="tensorrt", allow=["merge-grids"])
    assert makers(result, "Add") == [["Conv", "DequantizeLinear"]] and largest_error(model, result) <= 0.0401


def test_tensorrt_converts_unsigned_inputs_and_outputs_with_arithmetic():
    text = """(uint8[64] x) => (uint8[64] y) {
        a = DequantizeLinear(x, g_s, g_z) s = Sin(a) y = QuantizeLinear(s, g_s, g_z) }"""
    model = graph(text, g=grid(0.02, 128))
    result, _ = optimized(model, target="tensorrt", exact=True)
    assert suits_tensorrt(result) and largest_error(model, result, [{"x": np.arange(0, 256, 4, dtype=np.uint8)}]) == 0


def test_arm_takes_signed_codes_and_vnni_unsigned_ones():
    model = block(grid(0.04, 100), skip="a", between="p2 = Pair(z2, g)", add="p2")
    for target, kind in (("ort-arm64", np.int8), ("ort-x86-vnni", np.uint8)):
        result, report = optimized(model, target=target)
        assert zero_points(result)[0].dtype == kind and all(layer.integer for layer in report.layers)
        assert ("not-run-on-target" in finding_codes(report)) == (target == "ort-arm64")
        assert decibels(model, result, feeds(model), "onnxruntime-reference") > 30


def saturating(op, channels, attributes="", heavy=(0, 1)):
    """A layer with large weights for some input channels, and inputs that are large there."""
    shape = [1, channels, 9, 9] if op == "Conv" else [5, channels]
    weights = codes(16, channels, 3, 3, low=-9, high=9) if op == "Conv" else codes(16, channels, low=-9, high=9)
    weights[:, heavy] = 127
    text = f"""(float{shape} x) => (float[{",".join("?" * len(shape))}] y) {{
        a = Pair(x, g) w = Weight(c, gw) z = {op}{attributes}(a, w) y = Pair(z, h) }}"""
    weights = weights.T.copy() if op == "MatMul" else weights
    model = graph(text, g=grid(0.01, 7), gw=grid(0.001, 0, np.int8), h=grid(0.03, 30), c=weights)
    return model, [{"x": np.abs(floats(*shape, spread=2, seed=seed))} for seed in range(2)]


LAYERS = {
    "image": ("Conv", 3, "<pads=[1,1,1,1]>"),
    "strided image": ("Conv", 3, "<pads=[1,1,1,1], strides=[2,2]>"),
    "unevenly padded image": ("Conv", 3, "<pads=[0,2,1,0], strides=[1,2]>"),
    "conv": ("Conv", 32, ""),
    "gemm": ("Gemm", 32, "<transB=1>"),
    "matmul": ("MatMul", 4, ""),
    "odd depth": ("Gemm", 33, "<transB=1>", (0, 1, 32)),
    "depth with odd halves": ("Gemm", 262, "<transB=1>", (201, 202)),
    "depth that repeats would halve oddly": ("MatMul", 270, "", (0, 1, 201, 202)),
}

WITHOUT_VNNI = """
import sys, numpy, onnx_ir
from requant.backends.openvino.runtime import load
for path in sys.argv[1:]:
    numpy.save(path + ".npy", load(onnx_ir.load(path))(dict(numpy.load(path + ".npz")))[0])
"""


def test_openvino_layers_do_not_saturate_without_vnni(tmp_path):
    pytest.importorskip("openvino")
    wants = {}
    for name, layer in LAYERS.items():
        model, inputs = saturating(*layer)
        result, report = optimized(model, target="openvino", samples=stacked(inputs))
        assert rewrites(report)["avoid-saturation"] == 1 and all(layer.integer for layer in report.layers)
        for label, each in ((name, result), (f"old {name}", model)):
            onnx.save(each, tmp_path / label)
            np.savez(tmp_path / f"{label}.npz", **inputs[0])
            wants[label] = run(model, inputs)[0][0]
    command = [sys.executable, "-c", WITHOUT_VNNI, *(str(tmp_path / label) for label in wants)]
    subprocess.run(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True, timeout=300)
    errors = {label: np.abs(np.load(tmp_path / f"{label}.npy") - want).max() for label, want in wants.items()}
    assert max(errors[name] for name in LAYERS) <= 0.0301
    assert errors["old conv"] > 0.2 or "86" not in platform.machine()


def test_samples_spare_no_openvino_layer_its_guard():
    model, inputs = saturating("Conv", 32)
    result, report = optimized(model, target="openvino", verify=False)
    assert "saturation-guard" in finding_codes(report)
    assert optimized(model, target="openvino", verify=False, samples={"x": stacked(inputs)["x"] / 20})[0] == result


def test_openvino_keeps_the_clamp_of_a_16_bit_pair():
    pytest.importorskip("openvino")
    text = "(float[4,32] x) => (float[4,32] y) { a = Pair(x, g) w = Weight(c, gw) z = MatMul(a, w) y = Pair(z, g) }"
    model = graph(text, g=grid(1e-4, 0, np.uint16), gw=grid(0.01, 0, np.int8), c=codes(32, 32))
    result, _ = optimized(model, target="openvino", allow=["all"])
    assert decibels(model, result, feeds(model), "openvino") > 70


def test_openvino_is_imported_with_its_telemetry_off(tmp_path):
    (tmp_path / "openvino.py").write_text(
        "import os\nSEEN = os.environ.get('OPENVINO_TELEMETRY_OPTOUT'), os.environ.get('CI')\n"
        "class Core:\n    def set_property(self, settings): pass\n"
    )
    script = "import os, requant.backends.openvino.runtime as runtime; runtime._core()\n"
    script += "import openvino; print(*openvino.SEEN, os.environ['CI'])"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"CI": "no"}, capture_output=True, text=True
    )
    assert done.stdout.split() == ["1", "true", "no"]


QNN_BODIES = {
    "requantized move": "m = Transpose<perm=[0,1,3,2]>(a) y = Pair(m, h)",
    "widths meet": "b = Pair(x, wide) s = Add(a, b) y = Pair(s, h)",
    "fixed grid": "b = Pair(x, wide) s = Tanh(b) y = Pair(s, wide)",
    "constant and holes": "m = Mul(a, k) y = Sigmoid(m)",
    "clip near the end": "c = Clip(a, low, high) y = Pair(c, g)",
    "batch norm": "n = BatchNormalization(a, v, v, v, positive) y = Pair(n, h)",
    "leaky image conv": "w = Weight(c, gw) z = Conv(a, w, v) l = LeakyRelu<alpha=0.25>(z) y = Pair(l, h)",
}


@pytest.mark.parametrize("body", QNN_BODIES.values(), ids=QNN_BODIES)
def test_qnn_runs_every_op_on_integers(body):
    pytest.importorskip("onnxruntime_qnn")
    from requant.backends.qnn.runtime import float_ops

    grids = {"g": grid(0.025, 0, np.int8), "h": grid(0.04, 100), "wide": grid(1e-4, 0, np.int16)}
    constants = {"k": floats(3, 1, 1), "v": floats(3, seed=3), "positive": floats(3) ** 2 + 1, "low": -3.0, "high": 3.0}
    weights = {"gw": grid(0.01, 0, np.int8), "c": codes(3, 3, 1, 1)} if "Weight" in body else {}
    text = f"(float[1,3,8,8] x) => (float[1,3,8,8] y) {{ a = Pair(x, g) {body} }}"
    model = graph(text, **grids, **constants, **weights)
    inputs = feeds(model, spread=1.5)
    result, report = optimized(model, target="qnn", samples=stacked(inputs))
    assert not float_ops(ir.from_proto(result)) and "no op in float" in " ".join(report.verification.notes)
    assert decibels(model, result, inputs, "qnn") > 30


def test_qnn_gets_every_grid_of_a_sparsely_quantized_block_and_tells_when_it_cannot():
    pytest.importorskip("onnxruntime_qnn")
    model = block(grid(0.04, 0, np.int8))
    result, report = optimized(model, target="qnn", samples=stacked(feeds(model)))
    assert "no op in float" in " ".join(report.verification.notes) and not report.findings
    assert decibels(model, result, feeds(model), "qnn") > 25
    _, report = optimized(model, target="qnn", verify=False)
    assert "no-samples" in finding_codes(report)
