"""This machine may have VNNI, so the 16-bit sums are also worked out here by plain loops."""

import numpy as np
import onnx
import pytest
from graphs import codes, finding_codes, graph, grid, largest_error, optimized, rewrites, runs_on_integers

from requant.analysis.saturation import PairSums
from requant.frontend.lift import lift
from requant.frontend.load import load
from requant.graph.editor import Editor
from requant.graph.shapes import infer_shapes
from requant.ops.layers import layers_of
from requant.options import Options
from requant.record import Report

LARGE = codes(16, 4, low=100, high=127)


def product(weights, first="a = Pair(x, gx)", input_grid=None):
    return graph(
        f"(float[8,16] x) => (float[8,4] y) {{ {first}   w = Weight(c, gw)   p = MatMul(a, w)   y = Pair(p, gy) }}",
        gx=input_grid or grid(0.03, 128), c=weights, gw=grid(0.01, 0, np.int8), gy=grid(0.5, 128),
    )  # fmt: skip


def weight_type(model):
    return next(tensor.data_type for tensor in model.graph.initializer if list(tensor.dims) == [16, 4])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (product(LARGE), onnx.TensorProto.UINT8),
        (product(codes(16, 4, low=-64, high=64)), onnx.TensorProto.INT8),
        (product(LARGE * np.int8([[1], [-1]] * 8)), onnx.TensorProto.INT8),
        (product(LARGE, "r = Relu(x)   a = Pair(r, gx)", grid(0.03, 0, np.int8)), onnx.TensorProto.INT8),
    ],
    ids=["at risk", "small weights", "neighbours of opposite sign", "codes up to 127"],
)
def test_int8_weights_are_kept_only_where_proved_safe(model, expected):
    result, report = optimized(model, target="ort-x86")
    assert weight_type(result) == expected
    assert ("saturation-guard" in finding_codes(report)) == (expected == onnx.TensorProto.UINT8)
    assert runs_on_integers(result)
    assert largest_error(model, result, optimized=True, spread=3) <= 0.5


def test_samples_do_not_vouch_for_a_small_layer():
    result, _ = optimized(product(LARGE), target="ort-x86", samples={"x": np.full((2, 8, 16), -1, np.float32)})
    assert weight_type(result) == onnx.TensorProto.UINT8
    assert largest_error(product(LARGE), result, optimized=True, spread=3) <= 0.5


@pytest.mark.parametrize(("level", "saturates"), [(-1.0, False), (3.0, True)])
def test_samples_decide_where_nothing_is_proved(level, saturates, monkeypatch):
    monkeypatch.setattr("requant.passes.legalize.saturation._FEW_WEIGHTS", 0)
    samples = {"x": np.full((2, 8, 16), level, np.float32)}
    result, report = optimized(product(LARGE), target="ort-x86", samples=samples)
    assert rewrites(report)["avoid-saturation"] == saturates
    assert largest_error(product(LARGE), result, [{"x": samples["x"][0]}], optimized=True) <= 0.5


def test_vnni_needs_no_guard():
    result, _ = optimized(product(LARGE), target="ort-x86-vnni", verify=False)
    assert weight_type(result) == onnx.TensorProto.INT8


def test_the_model_of_a_conv_agrees_with_plain_loops():
    weights, x = codes(4, 3, 2, 3, low=-128, high=127), codes(1, 6, 5, 7, low=100, high=255, dtype=np.uint8)
    model = load(graph(
        """(float[1,6,5,7] x) => (float[1,4,?,?] y) { a = Pair(x, g)   w = Weight(c, gw)
            y = Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,0,0,2]>(a, w) }""",
        g=grid(1, 200), c=weights, gw=grid(1, 0, np.int8),
    ))  # fmt: skip
    infer_shapes(model)
    lift(Editor(model, Options(), Report()))
    padded = np.pad(x[0], [(0, 0), (1, 0), (0, 2)], constant_values=200).astype(int)
    expected = np.zeros(4, int)
    for channel, row, column in np.ndindex(4, 3, 5):
        window = padded[channel // 2 * 3 :][:3, 2 * row : 2 * row + 2, column : column + 5 : 2]
        sums = (window * weights[channel]).transpose(1, 2, 0).reshape(-1, 2).sum(1)
        expected[channel] = max(expected[channel], abs((sums - sums.clip(-32768, 32767)).sum()))
    assert expected.any()
    assert PairSums(next(layers_of(model)), 255).worst_loss(x, 200).tolist() == expected.tolist()
