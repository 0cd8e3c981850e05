"""Grids that are measured on samples."""

import tracemalloc

import numpy as np
import pytest
from graphs import codes, feeds, finding_codes, floats, graph, grid, optimized, rewrites, run, runs_on_integers
from structure import Structure

from requant.execution.metrics import sqnr_db
from requant.passes.quantize.histogram import Histogram

WEIGHTS = {"k": codes(4, 4, 1, 1), "k2": codes(4, 4, 1, 1, seed=1), "h": grid(0.01, 0, np.int8)}
IMAGES = {"x": floats(16, 4, 8, 8)}


def convs(body, **constants):
    """`body` makes r from c, the first Conv's output, and its input p. The second Conv reads r."""
    text = f"""(float[1,4,8,8] x) => (float[1,4,8,8] y) {{ p = Pair(x, g) w = Weight(k, h) c = Conv(p, w) {body}
        w2 = Weight(k2, h) y = Conv(r, w2) }}"""
    return graph(text, **{"g": grid(0.03125, 128)} | WEIGHTS | constants)


def calibrated(model, samples, target="generic", **options):
    result, report = optimized(model, target=target, samples=samples, **{"allow": ["calibrate"]} | options)
    return result, Structure(result), report


def decibels(model, result):
    inputs = feeds(model, seed=7)
    return sqnr_db(*([outputs[0] for outputs in run(one, inputs, one is result)] for one in (model, result)))


def copy_of(samples, **options):
    """The range that calibration gives to a tensor with these values."""
    model = graph(f"(float[1,{samples.shape[1]}] x) => (float[1,{samples.shape[1]}] y) {{ y = Dropout(x) }}")
    return calibrated(model, {"x": samples}, **options)[1].range_after("Dropout")


def test_min_max_covers_every_sample_with_little_to_spare():
    samples = floats(32, 100) + 1
    low, high = copy_of(samples)
    assert 1.12 * samples.min() <= low <= samples.min() and samples.max() <= high <= 1.12 * samples.max()


def test_percentile_drops_a_rare_outlier():
    samples = floats(50, 1000)
    samples[3, 3] = 80
    assert copy_of(samples)[1] >= 80
    assert 3 < copy_of(samples, calibration="percentile")[1] < 5


def test_mse_has_less_error_than_min_max_on_heavy_tails():
    samples = np.random.default_rng(0).laplace(size=(50, 4000)).astype(np.float32)

    def error(low, high):
        step = (high - low) / 255
        return np.square(np.rint(samples.clip(low, high) / step) * step - samples).mean()

    assert error(*copy_of(samples, calibration="mse")) < 0.9 * error(*copy_of(samples))


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_a_tensor_of_zeros_gets_a_usable_grid(method):
    model = graph("(float[1,10] x) => (float[1,10] y) { none = Sub(x, x) y = Sin(none) }")
    low, high = calibrated(model, {"x": floats(3, 10)}, calibration=method)[1].range_after("Sub")
    assert low <= 0 < high < np.inf


def test_the_order_of_samples_does_not_change_a_histogram():
    samples = [floats(500, spread=spread, seed=at) for at, spread in enumerate([1e-3, 0, 1, 3e4, 20])]
    rising, falling = Histogram(), Histogram()
    for one, other in zip(samples, samples[::-1], strict=True):
        rising.add(one)
        falling.add(other)
    assert all(map(np.array_equal, rising.points(), falling.points()))


def test_stated_grids_stay_and_are_in_effect():
    model = graph("(float[1,50] x) => (float[1,50] y) { p = Pair(x, g) y = Add(p, p) }", g=grid(0.01, 128))
    _, result, _ = calibrated(model, {"x": floats(8, 50, spread=100)})
    assert result.grid_before("Add") == grid(0.01, 128)
    assert result.range_after("Add") == pytest.approx((-2.56, 2.54), abs=0.02)


def test_a_relu_and_its_input_share_one_unsigned_grid():
    model = convs("r = Relu(c)")
    result, _, report = calibrated(model, IMAGES, "ort-cpu")
    assert rewrites(report)["calibrate"] == 2
    assert runs_on_integers(result) and decibels(model, result) > 32
    assert calibrated(model, IMAGES)[1].range_after("Conv")[0] == 0


def test_no_codes_are_spent_on_the_flat_side_of_a_silu():
    model = convs("s = Sigmoid(c) m = Mul(c, s) r = Pair(m, out)", out=grid(0.05, 10), h=grid(0.1, 0, np.int8))
    low, high = calibrated(model, IMAGES)[1].range_after("Conv")
    assert -8 < low < -4 and high == pytest.approx(12.25, abs=0.3)


def test_a_step_in_line_with_the_next_grid_loses_nothing():
    grids = {"g": grid(0.0625, 128), "out": grid(0.0625, 128), "h": grid(0.0037, 0, np.int8)}
    model = convs("a = Add(c, p) r = Pair(a, out)", **grids)
    parts = 0.0625 / calibrated(model, IMAGES)[1].grid_after("Conv")[0]
    assert parts == pytest.approx(round(parts)) and round(parts) % 2


def test_a_reader_s_own_grid_serves_the_others():
    model = convs("q = Pair(c, out) a = Add(c, q) r = Pair(a, wide)", out=grid(0.03, 128), wide=grid(0.06, 128))
    assert calibrated(model, IMAGES)[1].grid_after("Conv") == grid(0.03, 128)


def test_a_mask_does_not_take_the_range_of_the_scores():
    text = "(float[1,8,8] x) => (float[1,8,8] y) { s = Add(x, mask) y = Softmax(s) }"
    model = graph(text, mask=np.triu(np.full((8, 8), np.finfo(np.float32).min), 1))
    result, structure, _ = calibrated(model, {"x": floats(8, 8, 8)})
    assert structure.range_after("Add")[0] > -25
    assert decibels(model, result) > 25


def test_the_statistics_of_a_normalization_stay_in_float():
    text = """(float[4,16] x) => (float[4,16] y) { square = Mul(x, x) mean = ReduceMean(square, last)
        padded = Add(mean, epsilon) root = Sqrt(padded) y = Div(x, root) }"""
    samples = floats(8, 4, 16) * np.float32([[0.2], [1], [1], [5]])
    _, _, report = calibrated(graph(text, last=[-1], epsilon=1e-6), {"x": samples})
    assert {each.tensor for each in report.holes} == {"square", "mean", "padded", "root"}


def outliers():
    """Two products with integer weights. The second reads a column that is a thousand times the others."""
    text = """(float[4,16] x) => (float[4,16] y) { w = Weight(k, h) a = MatMul(x, w) s = Sin(a) big = Mul(s, gains)
        w2 = Weight(k2, h) y = MatMul(big, w2) }"""
    k2 = codes(16, 16, seed=1)
    k2[0] = 0
    return graph(text, k=codes(16, 16), k2=k2, h=grid(0.005, 0, np.int8), gains=[1000.0] + [1] * 15)


def test_a_grid_that_would_ruin_the_outputs_is_left_out():
    model = outliers()
    result, _, report = calibrated(model, {"x": floats(16, 4, 16)}, "ort-cpu")
    assert [layer.integer for layer in report.layers] == [True, False]
    assert "`big`" in next(finding for finding in report.findings if finding.code == "grid-too-coarse").notes[1]
    assert decibels(model, result) > 30


def test_a_target_that_wants_every_grid_does_without_one_that_ruins_the_outputs():
    result, _, report = calibrated(model := outliers(), {"x": floats(16, 4, 16)})
    assert "`big`" in next(finding for finding in report.findings if finding.code == "backed-off").notes[1]
    assert decibels(model, result) > 30


def test_a_classifier_is_judged_by_its_scores():
    text = "(float[4,16] x) => (int64[4,1] y) { w = Weight(k, h) a = MatMul(x, w) y = ArgMax<axis=1>(a) }"
    model = graph(text, k=codes(16, 100), h=grid(0.005, 0, np.int8))
    assert calibrated(model, {"x": floats(64, 4, 16)}, "ort-cpu")[2].layers[0].integer


def test_a_tensor_with_nan_stays_a_hole():
    model = graph("(float[1,9] x) => (float[1,9] y) { y = Log(x) }")
    assert [each.tensor for each in calibrated(model, {"x": floats(4, 9)}, verify=False)[2].holes] == ["y"]


def test_calibration_needs_permission_and_samples():
    model = convs("r = Sin(c)")
    assert "calibrate" in {rewrite.allow for rewrite in optimized(model, samples=IMAGES)[1].withheld}
    _, report = optimized(model, allow=["calibrate"])
    assert "no-samples" in finding_codes(report) and "calibrate" not in rewrites(report)


@pytest.mark.parametrize("target", ["generic", "ort-cpu"])
def test_a_float_model_is_the_case_where_everything_is_a_hole(target):
    text = """(float[1,4,8,8] x) => (float[1,5] y) { c = Conv<pads=[1,1,1,1]>(x, w, b)
        n = BatchNormalization(c, gamma, b, b, variance) r = Relu(n) c2 = Conv(r, w2) a = Add(c2, r)
        m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) f = Flatten(m) y = Gemm(f, w3) }"""
    weights = {"w": floats(6, 4, 3, 3), "w2": floats(6, 6, 1, 1), "w3": floats(96, 5), "b": floats(6)}
    model = graph(text, gamma=floats(6, seed=1), variance=np.full(6, 30.0), **weights)
    result, _, report = calibrated(model, IMAGES, target, allow=["all"])
    assert all(layer.integer for layer in report.layers)
    assert runs_on_integers(result) if target == "ort-cpu" else not report.holes
    assert decibels(model, result) > 25


def test_memory_does_not_grow_with_the_number_of_samples(tmp_path):
    model = graph("(float[1,20000] x) => (float[1,20000] y) { y = Sin(x) }")

    def peak(count):
        np.savez(tmp_path / "samples.npz", x=floats(count, 20000))
        tracemalloc.start()
        calibrated(model, tmp_path / "samples.npz", calibration="mse", verify=False)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(160) < peak(16) + 1_000_000


def test_a_branch_is_measured_whether_or_not_samples_take_it():
    text = """(float[1,9] x, bool c) => (float[1,9] y) {
        y = If(c) <then_branch = t () => (float[1,9] a) { s = Sin(x) a = Tanh(s) },
                   else_branch = e () => (float[1,9] b) { never = Cos(x) b = Erf(never) }> }"""
    _, result, report = calibrated(graph(text), {"x": floats(20, 9, spread=3), "c": np.ones(20, bool)})
    assert result.range_after("Sin") == pytest.approx((-1, 1), abs=0.02)
    assert result.range_after("Cos") == pytest.approx((-1, 1), abs=0.02) and not report.holes


def test_a_loop_is_measured_over_all_its_trips():
    text = """(float[1,3] x) => (float[1,3] y, float[5,1,3] waves) {
        last, all = Loop(five, , x) <body = b (int64 i, bool go, float[1,3] s)
            => (bool on, float[1,3] n, float[1,3] w) {
            on = Identity(go) n = Add(s, s) w = Tanh(s) }>
        y = Erf(last) waves = Sin(all) }"""
    _, result, _ = calibrated(graph(text, five=5), {"x": np.float32([[0, 0.5, 1]] * 2)})
    assert result.range_after("Add") == pytest.approx((0, 32), abs=0.2)
    assert result.range_after("Tanh") == pytest.approx((0, 1), abs=0.01)


def test_a_scan_is_measured_over_all_its_rows():
    text = """(float[4,3] x) => (float[3,4] y) { y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [1],
        body = b (float[3] row) => (float[3] out) { e = Add(row, row) out = Tanh(e) }> }"""
    _, result, _ = calibrated(graph(text), {"x": np.arange(12, dtype=np.float32).reshape(1, 4, 3) / 11})
    assert result.range_after("Add") == pytest.approx((0, 2), abs=0.02)
