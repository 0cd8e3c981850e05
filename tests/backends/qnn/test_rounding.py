"""Kernels that round otherwise than ONNX: ties that go up, and accumulators that lose their low bits."""

import numpy as np
import onnx_ir as ir
import pytest
from graphs import codes, finding_codes, graph, grid, largest_error, ops, optimized, rewrites, run

from requant.backends.registry import find_runtime

IMAGES = codes(4, 1, 8, 12, 12, low=-128, high=127).astype(np.float32) / 16
SAMPLES = {"x": IMAGES}


def layer(op="Conv", after="Identity", zero_point=0, scale=2**-5, shape=(8, 8, 3, 3), finer_bias=1, step=2**-4):
    """With the defaults, one sum in 32 is a tie, and many lie beyond each end of the grid."""
    rows = "64,8" if op.startswith("Gemm") else "1,8,12,12"
    sizes = "?,?" if op.startswith("Gemm") else "?,?,?,?"
    text = f"""(float[{rows}] x) => (float[{sizes}] y) {{
        a = Pair(x, g) w = Weight<axis=0>(c, gw) b = Weight(bias, gb)
        z = {op}(a, w, b) r = {after}(z) y = Pair(r, h) }}"""
    grids = {"g": grid(2**-4, 0, np.int8), "gw": grid(scale, 0, np.int8), "h": grid(step, zero_point, np.int8)}
    constants = {"c": codes(*shape, low=-12, high=12), "bias": codes(8, dtype=np.int32)}
    return graph(text, gb=grid(np.min(scale) / 16 / finer_bias, 0, np.int32), **grids, **constants)


def touchy(slope=13 / 128):
    """Each layer takes differences of what the one before it wrote, so a flipped code grows."""
    text = f"""(float[1,8,12,12] x) => (float[1,8,12,12] y) {{
        a = Pair(x, g) w1 = Weight(c1, gw) z1 = Conv(a, w1) r1 = LeakyRelu<alpha={slope}>(z1) p1 = Pair(r1, g)
        w2 = Weight(c2, gw) z2 = Conv(p1, w2) p2 = Pair(z2, g)
        w3 = Weight(c3, gw) z3 = Conv(p2, w3) y = Pair(z3, g) }}"""
    twice = np.repeat(codes(4, 8, 1, 1, low=-30, high=30), 2, axis=0)
    twice[::2, 0] += 1
    differences = (np.eye(8) - np.eye(8)[np.arange(8) ^ 1]).reshape(8, 8, 1, 1)
    weights = {"c1": twice, "c2": (differences * 48).astype(np.int8), "c3": (differences * 32).astype(np.int8)}
    return graph(text, g=grid(2**-4, 0, np.int8), gw=grid(2**-5, 0, np.int8), **weights)


def npu_errors(model, result):
    """In steps of 1/16."""
    pytest.importorskip("onnxruntime_qnn")
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    inputs = [{"x": np.resize(image, shape)} for image in IMAGES]
    session = find_runtime("qnn").load(ir.from_proto(result))
    return 16 * (np.array([session(feed) for feed in inputs]) - np.array(run(model, inputs)))


def target_file(folder, *lines):
    (path := folder / "chip.toml").write_text("\n".join(['extends = "qnn"', *lines]))
    return str(path)


TYING = {
    "plain": layer(),
    "relu": layer(after="Relu"),
    "clamp as relu": layer(zero_point=-128),
    "no positive codes": layer(zero_point=127),
    "per channel": layer(scale=2.0 ** -np.arange(1, 9)),
    "depthwise": layer("Conv<group=8>", shape=(8, 1, 3, 3)),
    "strided depthwise": layer("Conv<group=8, strides=[2,2]>", shape=(8, 1, 3, 3)),
    "some biases between counts": layer(finer_bias=2),
    "slope of a tenth": layer(after="LeakyRelu<alpha=0.1>"),
    "transposed": layer("ConvTranspose"),
    "gemm": layer("Gemm<transB=1>", shape=(8, 8)),
}


@pytest.mark.parametrize("model", TYING.values(), ids=TYING)
def test_the_npu_gives_the_very_codes_of_the_reference(model, tmp_path):
    pytest.importorskip("onnxruntime_qnn")
    result, report = optimized(model, target="qnn")
    assert ops(result)["Add"] - ops(result)["Sub"] == rewrites(report)["ties-to-even"] > 0
    assert "no op in float" in " ".join(report.verification.notes)
    assert not npu_errors(model, result).any()
    fast, report = optimized(model, target=target_file(tmp_path, 'ties = "even"'), verify=False)
    assert "ties-to-even" not in rewrites(report) and not report.findings and npu_errors(model, fast).any()


def test_the_report_tells_the_cost_and_the_way_out(tmp_path):
    _, report = optimized(layer(), target=target_file(tmp_path, 'runtime = "onnxruntime-reference"'))
    (finding,) = report.findings
    assert finding.code == "tie-rounding" and "2.0 times" in finding.message and 'ties = "even"' in finding.help


def test_samples_that_show_harm_get_a_slope_followed_exactly():
    pytest.importorskip("onnxruntime_qnn")
    result, report = optimized(model := touchy(), target="qnn", samples=SAMPLES)
    assert ops(result)["Concat"] == 1 and "no op in float" in " ".join(report.verification.notes)
    assert not npu_errors(model, result).any()
    # The last layer multiplies by whole numbers, and so has nothing to round.
    assert "Conv_z3" not in {rewrite.node for rewrite in report.rewrites if rewrite.name == "ties-to-even"}


SPARED = {
    "samples show no harm": (layer(), {"samples": SAMPLES}),
    "other scales": (layer(scale=0.0013), {}),
    "decimal scales with a whole ratio": (layer(scale=0.025, step=0.05), {}),
    "rare ties": (layer(scale=2**-12), {}),
    "exact": (layer(), {"exact": True}),
}


@pytest.mark.parametrize(("model", "options"), SPARED.values(), ids=SPARED)
def test_a_model_that_gains_nothing_pays_nothing(model, options):
    result, report = optimized(model, target="qnn", verify=False, **options)
    assert (ops(result)["Conv"], ops(result)["Add"]) == (1, 0) and "tie-rounding" not in finding_codes(report)


@pytest.mark.parametrize("scale", [0.00731, 0.00417, 0.00555])
def test_biases_cancel_the_bits_that_the_npu_drops(scale, tmp_path):
    model, plain = layer(scale=scale), target_file(tmp_path, 'ties = "even"', 'rescaling = "exact"')
    results = [optimized(model, target=target, verify=False)[0] for target in (plain, "qnn")]
    before, after = (npu_errors(model, result) for result in results)
    assert ops(results[0]) == ops(results[1])
    assert before.mean() < -0.02 and abs(after.mean()) < 0.01 and np.abs(after).mean() < np.abs(before).mean()


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_extrema_keep_clear_of_a_kernel_that_corrupts_its_neighbours(op):
    def block(source, name):
        return f"""
            {name}1 = Conv({source}, w1) {name}2 = Pair({name}1, g) {name}3 = Conv({source}, w2)
            {name}4 = Pair({name}3, g) {name}5 = {op}({name}2, {name}4) {name} = Pair({name}5, g)"""

    text = f"""(float[1,8,12,12] x) => (float[1,8,12,12] y, float[1,8,12,12] z) {{
        a = Pair(x, g) w1 = Weight(c1, gw) w2 = Weight(c2, gw)
        {block("a", "p")} {block("p", "y")} {block("y", "z")} }}"""
    weights = {"c1": codes(8, 8, 1, 1, low=-1, high=1), "c2": codes(8, 8, 1, 1, low=-1, high=1, seed=1)}
    model = graph(text, g=grid(2**-4, 0, np.int8), gw=grid(1.0, 0, np.int8), **weights)
    result, _ = optimized(model, target="qnn", verify=False)
    assert not ops(result)[op] and largest_error(model, result, spread=4) == 0
    assert not npu_errors(model, result).any()
