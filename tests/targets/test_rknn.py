"""Results for Rockchip's NPUs. `.ci/rknn` also builds them with the vendor's compiler, and runs its simulator."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from detectors import detector, images
from graphs import SHARED, codes, graph, grid, largest_error, ops, optimized, run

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
        g=grid(0.03, 128),
        coarse=grid(0.07, 100),
        fine=grid(0.004, 128),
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


def check(model, samples, folder, floor):
    result, _ = optimized(model, target="rknn", samples=samples)
    gots, layers = simulated(result, samples.values(), folder)
    assert set(layers) == {("INT8", "NPU")}
    feeds = [dict(zip(samples, row, strict=True)) for row in zip(*samples.values(), strict=True)]
    for wants, got in zip(zip(*run(model, feeds), strict=True), gots, strict=True):
        assert sqnr_db(wants, list(got)) > floor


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
