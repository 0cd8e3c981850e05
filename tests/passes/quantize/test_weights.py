"""Float weights become integers."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import codes, feeds, floats, graph, grid, largest_error, optimized, rewrites, run, runs_on_integers
from structure import Structure, exactly

import requant.pipeline
from requant.backends.registry import load_backend
from requant.execution.metrics import sqnr_db

LAYERS = {
    "conv": ("1,4,5,5", "Conv(p, w)", (6, 4, 3, 3), 0),
    "depthwise": ("1,4,5,5", "Conv<group=4>(p, w)", (4, 1, 3, 3), 0),
    "transposed": ("1,4,5,5", "ConvTranspose(p, w)", (4, 6, 2, 2), 1),
    "transposed in groups": ("1,4,5,5", "ConvTranspose<group=2>(p, w)", (4, 3, 2, 2), 1),
    "gemm": ("2,8", "Gemm(p, w)", (8, 5), 1),
    "gemm transposed": ("2,8", "Gemm<transB=1>(p, w)", (5, 8), 0),
    "matmul": ("2,8", "MatMul(p, w)", (8, 5), 1),
}


def layer(kind, w):
    shape, op = LAYERS[kind][:2]
    unknown = ",".join("?" * len(shape.split(",")))
    return graph(f"(float[{shape}] x) => (float[{unknown}] y) {{ p = Pair(x, g) y = {op} }}", g=grid(0.03, 128), w=w)


def along(axis, values, rank):
    return np.reshape(values, [-1] + [1] * (rank - axis - 1)).astype(np.float32)


def decibels(model, result):
    inputs = feeds(model)
    return sqnr_db(*([outputs[0] for outputs in run(one, inputs)] for one in (model, result)))


@pytest.fixture
def target(monkeypatch):
    """Makes `generic` a target with these limits."""
    generic = load_backend("generic")

    def limit(**limits):
        backend = replace(generic, target=replace(generic.target, **limits))
        monkeypatch.setattr(requant.pipeline, "load_backend", lambda _: backend)

    return limit


@pytest.mark.parametrize("kind", LAYERS)
def test_each_output_channel_gets_its_own_scale(kind):
    shape, axis = LAYERS[kind][2:]
    w = floats(*shape) * along(axis, [0, *10.0 ** np.arange(1 - shape[axis], 0)], len(shape))
    model = layer(kind, w)
    result, _ = optimized(model, target="generic", allow=["weights"])
    scale, zero = Structure(result).grid_before(model.graph.node[-1].op_type, 1)
    peaks = np.abs(np.moveaxis(w, axis, 0)).reshape(shape[axis], -1).max(1)
    assert scale[1:] == pytest.approx(peaks[1:] / 127, rel=1e-6)
    assert 0 < scale[0] < np.inf and zero.dtype == np.int8 and not zero.any()
    assert decibels(model, result) > 38


def test_rounding_is_withheld_until_it_is_allowed():
    model = layer("conv", floats(6, 4, 3, 3))
    result, report = optimized(model, target="generic")
    assert ("round-weights", "weights") in {(rewrite.name, rewrite.allow) for rewrite in report.withheld}
    assert largest_error(model, result) == 0


def test_weights_that_are_not_finite_stay():
    w = floats(8, 5)
    w[0, 0] = np.inf
    _, report = optimized(layer("matmul", w), target="generic", allow=["weights"], verify=False)
    assert "round-weights" not in rewrites(report)


def test_a_channel_of_zeros_keeps_its_bias():
    text = "(float[1,4,3,3] x) => (float[1,2,3,3] y) { p = Pair(x, g) c = Conv(p, w, b) y = Pair(c, out) }"
    w = floats(2, 4, 1, 1, spread=1e-9) * along(0, [0, 1], 4)
    model = graph(text, g=grid(0.03, 128), out=grid(0.05, 128), w=w, b=[5.0, 0.0])
    result, _ = optimized(model, target="ort-cpu", allow=["weights"])
    assert runs_on_integers(result)
    assert largest_error(model, result, optimized=True) == 0


def test_a_target_with_one_unsigned_scale_gets_the_batch_norm_folded_first(target):
    target(per_channel_weights=False, weight_types=("uint8",))
    text = """(float[1,4,5,5] x) => (float[1,3,5,5] y) {
        p = Pair(x, g) c = Conv(p, w) y = BatchNormalization(c, gamma, beta, mean, variance) }"""
    norm = {"gamma": [100.0, -1, 1], "beta": floats(3), "mean": [0.0, 1, 2], "variance": [1.0, 1, 2]}
    model = graph(text, g=grid(0.03, 128), w=floats(3, 4, 1, 1) * along(0, [0.01, 1, 1], 4), **norm)
    result, _ = optimized(model, allow=["weights"])
    scale, zero = Structure(result).grid_before("Conv", 1)
    assert scale.ndim == 0 and zero.dtype == np.uint8
    assert not Structure(result).of("BatchNormalization")
    assert decibels(model, result) > 38


def recurrent(op, gates, directions):
    attributes = f'hidden_size=3, direction="{"bidirectional" if directions == 2 else "forward"}"'
    text = f"(float[5,1,4] x) => (float[5,{directions},1,3] y) {{ y = {op}<{attributes}>(x, w, r) }}"
    w, r = floats(directions, 3 * gates, 4, spread=0.5), floats(directions, 3 * gates, 3, spread=0.5, seed=1)
    return graph(text, w=w, r=r), np.abs(w).max(2).ravel(), np.abs(r).max(2).ravel()


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("joint", [False, True])
def test_each_gate_row_of_each_direction_gets_its_own_scale(op, gates, directions, joint, target):
    target(joint_recurrent_scales=joint)
    model, *peaks = recurrent(op, gates, directions)
    result, _ = optimized(model, allow=["weights"])
    structure = Structure(result)
    for node, own in zip(structure.of("DequantizeLinear"), peaks, strict=True):
        assert structure.parameters(node)[0] == pytest.approx((np.maximum(*peaks) if joint else own) / 127)
    assert decibels(model, result) > 35


@pytest.mark.parametrize("kind", ["conv", "transposed", "matmul"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("low", "high"), [(-127, 127), (-128, 127), (-30, 225), (-7, 7), (-1, 1)])
def test_weights_that_lie_on_a_grid_are_stored_exactly(kind, per_channel, low, high):
    shape, axis = LAYERS[kind][2:]
    steps = np.random.default_rng(0).uniform(0.001, 0.02, shape[axis] if per_channel else 1)
    model = layer(kind, codes(*shape, low=low, high=high, dtype=np.float32) * along(axis, steps, len(shape)))
    assert exactly(model).grid_before(model.graph.node[-1].op_type, 1)[1].itemsize == 1


def test_weights_a_rounding_error_away_from_a_grid_need_more_than_exact():
    w = codes(6, 4, 3, 3, dtype=np.float32) * np.float32(0.013) * along(0, floats(6), 4)
    model = layer("conv", w)
    assert not exactly(model).is_dequantized("w")
    result, report = optimized(model, target="generic")
    assert rewrites(report)["recover-weights"] == 1
    assert decibels(model, result) > 120


def test_one_weight_off_the_grid_is_noticed():
    w = codes(6, 4, 3, 3, dtype=np.float32) * np.float32(0.013)
    w[3, 1, 2, 2] += 1e-4
    assert "recover-weights" not in rewrites(optimized(layer("conv", w), target="generic")[1])


def test_layers_that_shared_a_weight_still_do():
    text = "(float[2,8] x) => (float[2,8] y) { h = MatMul(x, w) s = Sin(h) y = MatMul(s, w) }"
    result, _ = optimized(graph(text, w=floats(8, 8)), target="generic", allow=["weights"])
    assert [array.dtype for array in Structure(result).constants.values() if array.size == 64] == [np.int8]
