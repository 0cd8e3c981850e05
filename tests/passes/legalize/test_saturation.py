"""This machine may have VNNI, so the 16-bit sums are also worked out here by plain loops."""

import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid, largest_error, optimized, rewrites, runs_on_integers

from requant.analysis.saturation import PairSums
from requant.frontend.lift import lift
from requant.frontend.load import load
from requant.graph.editor import Editor
from requant.graph.shapes import infer_shapes
from requant.kernels.layer import layers_of
from requant.options import Options
from requant.record import Report

pytestmark = pytest.mark.cpu_kernels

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
    assert rewrites(report)["avoid-saturation"] == (expected == onnx.TensorProto.UINT8)
    assert runs_on_integers(result)
    assert largest_error(model, result, optimized=True, spread=3) <= 0.5


@pytest.mark.parametrize("level", [-1.0, 3.0])
def test_samples_do_not_vouch_for_a_layer(level):
    samples = {"x": np.full((2, 8, 16), level, np.float32)}
    result, report = optimized(product(LARGE), target="ort-x86", samples=samples)
    assert weight_type(result) == onnx.TensorProto.UINT8 and report.layers[0].integer
    assert largest_error(product(LARGE), result, optimized=True, spread=3) <= 0.5


def test_vnni_needs_no_guard():
    result, report = optimized(product(LARGE), target="ort-x86-vnni")
    assert weight_type(result) == onnx.TensorProto.INT8 and report.layers[0].integer


@pytest.mark.parametrize("seed", range(8))
def test_the_proof_for_a_conv_agrees_with_plain_loops(seed):
    weights = codes(4, 3, 2, 3, low=-75, high=75, seed=seed)
    model = load(graph(
        "(float[1,6,5,7] x) => (float[1,4,?,?] y) { a = Pair(x, g)   w = Weight(c, gw)   y = Conv<group=2>(a, w) }",
        g=grid(1, 200), c=weights, gw=grid(1, 0, np.int8),
    ))  # fmt: skip
    infer_shapes(model)
    lift(Editor(model, Options(), Report()))
    pairs = weights.transpose(0, 2, 3, 1).reshape(-1, 2).astype(int)
    sums = [first * a + second * b for first, second in pairs for a in (0, 255) for b in (0, 255)]
    assert PairSums(next(layers_of(model)), 255).at_risk == any(not -32768 <= each <= 32767 for each in sums)
