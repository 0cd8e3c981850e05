"""Results for Rockchip's NPUs. `.ci/rknn` also builds them with the vendor's compiler, and runs its simulator."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from detectors import detector, images
from graphs import SHARED, codes, floats, graph, grid, largest_error, ops, optimized, run

from requant.execution.metrics import sqnr_db

needs_toolkit = pytest.mark.skipif("RKNN_PYTHON" not in os.environ, reason="`.ci/rknn` runs this")


def simulated(model, columns, folder):
    """Each output for all feeds, and the type and the processor of each layer."""
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", *columns)
    command = [os.environ["RKNN_PYTHON"], "-I", Path(__file__).with_name("rknn_simulator.py")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr)[-2000:]
    layers = re.findall(r"\] \d+ +(?:Conv|exMatMul|Gemm)\w* +(\w+) +(NPU|CPU) ", done.stdout)
    return list(np.load(folder / "outputs.npz").values()), layers


def new_dialect():
    """4-bit weights, a reduction of opset 18, and two pairs in a row."""
    return graph(
        """(float[1,8,8,8] x) => (float[1,8,1,1] y) { a = Pair(x, g)  w = Weight(c, gw)  r = Conv(a, w)
            b = Pair(r, g)  d = Pair(b, coarse)  m = ReduceMean(d, axes)  y = Pair(m, fine) }""",
        g=grid(0.03, 120),
        coarse=grid(0.07, 100),
        fine=grid(0.004, 120),
        c=codes(8, 8, 3, 3, low=-7, high=7, dtype="int4"),
        gw=grid(0.03, 0, "int4"),
        axes=np.int64([2, 3]),
    )


def test_the_result_is_int8_at_an_old_opset_with_no_two_pairs_in_a_row():
    result, _ = optimized(model := new_dialect(), target="rknn")
    assert result.opset_import[0].version == 13 and ops(result)["Mul"] == 1
    types = {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in result.graph.initializer}
    assert types == {"INT8", "FLOAT"}
    assert largest_error(model, result) == 0


def symmetric(weights):
    """Every zero point is 0, and the first output is read by a layer too."""
    return graph(
        """(float[1,8,8,8] x) => (float[1,8,8,8] b, float[1,8,8,8] y) { a = Pair(x, g)  w = Weight(c, gw)
            r = Conv(a, w)  b = Pair(r, h)  s = Conv(b, w)  y = Pair(s, h) }""",
        g=grid(0.0123, 0, np.int8),
        h=grid(0.0771, 0, np.int8),
        c=weights,
        gw=grid(0.0047, 0, np.int8),
    )


def with_ends(*ends):
    weights = codes(8, 8, 1, 1, low=-100, high=100)
    weights[0, : len(ends), 0, 0] = ends
    return weights


WEIGHTS = {"top": with_ends(127), "bottom": with_ends(-128), "both": with_ends(-128, 127)}
UNSATURATED = {"x": codes(4, 1, 8, 8, 8).astype(np.float32) * np.float32(0.0123)}


@pytest.mark.parametrize("name", WEIGHTS)
def test_no_tensor_is_left_for_the_toolkit_to_rescale(name):
    result, _ = optimized(model := symmetric(WEIGHTS[name]), target="rknn")
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    zero_points = [constants[node.input[2]] for node in result.graph.node if node.op_type == "DequantizeLinear"]
    assert all(each.any() for each in zero_points)
    assert not any("b" in node.input for node in result.graph.node)
    assert largest_error(model, result, [{"x": x} for x in UNSATURATED["x"]]) == 0


def test_samples_give_scales_to_layers_and_leave_the_head_alone():
    model = graph(
        """(float[1,8] x) => (float[1,8] y) { a = Pair(x, g)  w = Weight(c, gw)  r = Gemm(a, w)
            scores = Sigmoid(r)  y = Mul(scores, r) }""",
        g=grid(0.03, 120),
        c=codes(8, 8),
        gw=grid(0.01, 0, np.int8),
    )
    result, _ = optimized(model, target="rknn", samples={"x": floats(16, 1, 8)})
    assert [node.op_type for node in result.graph.node][-5:] == [
        "Gemm",
        "QuantizeLinear",
        "DequantizeLinear",
        "Sigmoid",
        "Mul",
    ]


def check(model, samples, folder, floor):
    result, _ = optimized(model, target="rknn", samples=samples)
    gots, layers = simulated(result, samples.values(), folder)
    assert set(layers) == {("INT8", "NPU")}
    feeds = [dict(zip(samples, row, strict=True)) for row in zip(*samples.values(), strict=True)]
    for wants, got in zip(zip(*run(model, feeds), strict=True), gots, strict=True):
        assert sqnr_db(wants, list(got)) > floor


@needs_toolkit
@pytest.mark.parametrize("name", WEIGHTS)
def test_the_simulator_gives_the_models_own_values(tmp_path, name):
    check(symmetric(WEIGHTS[name]), UNSATURATED, tmp_path, 80)


@needs_toolkit
def test_a_newer_dialect_builds(tmp_path):
    check(new_dialect(), {"x": codes(4, 1, 8, 8, 8).astype(np.float32) / 40}, tmp_path, 25)


@needs_toolkit
def test_a_detector_builds_with_its_layers_in_int8(tmp_path):
    check(detector(head=False), images(), tmp_path, 20)


@needs_toolkit
@pytest.mark.skipif(not SHARED.exists(), reason="the real networks are not at hand")
def test_a_real_network_builds_with_its_layers_in_int8(tmp_path):
    model = onnx.load(SHARED / "models" / "tf2onnx_mlperf_resnet8_qdq.onnx")
    name, photos = model.graph.input[0].name, np.load(SHARED / "models" / "photos.npz")["photos"]
    pixels = photos[:, None, ::8, ::8].astype(np.float32)
    result, _ = optimized(model, target="rknn", samples={name: pixels}, input_shapes={name: (1, 32, 32, 3)})
    (scores,), layers = simulated(result, [pixels], tmp_path)
    assert set(layers) == {("INT8", "NPU")}
    wants = run(model, [{name: image} for image in pixels])
    assert [row.argmax() for row in scores] == [want.argmax() for (want,) in wants]
