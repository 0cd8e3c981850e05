"""What a Llama block needs of the NPU: RMSNorm as one op, and 16-bit layers with 8 or 4-bit weights."""

import numpy as np
import onnx
import pytest
from attention import attention, shapes_of, step
from graphs import codes, feeds, finding_codes, floats, graph, grid, largest_error, ops, optimized, rewrites
from ml_dtypes import int4, uint4

import requant

pytest.importorskip("onnxruntime_qnn")

WHOLE = "QNN takes the whole model with CPU fallback off, and computes no op in float"
STEP, WIDTH = 3e-4, 64
CONSTANTS = {
    "g": grid(STEP, 0, np.int16),
    "squares": grid(4e-4, 0, np.uint16),
    "fine": grid(4e-5, 0, np.uint16),
    "last": np.int64([-1]),
    "middle": np.int64([1]),
    "two": 2.0,
    "one": 1.0,
    "eps": 1e-2,
    "gain": 1 + floats(WIDTH, spread=0.3),
    "row": 1 + floats(1, 1, WIDTH, spread=0.3),
    "column": 1 + floats(4, 1, spread=0.3),
}
ROOT = "s = Pow(a, two)  m = ReduceMean(s, last)  e = Add(m, eps)  r = Sqrt(e) "
NORMS = {
    "divided": (ROOT + "u = Div(a, r)  n = Mul(u, gain)", 0),
    "reciprocal": (ROOT + "i = Div(one, r)  u = Mul(a, i)  n = Mul(row, u)", 0),
    "no-gain": (ROOT + "n = Div(a, r)", 0),
    "pair-before-gain": (ROOT + "u = Div(a, r)  p = Pair(u, g)  n = Mul(p, gain)", 1),
    "gain-on-another-axis": (ROOT + "u = Div(a, r)  n = Mul(u, column)", 1),
    "sum": ("s = Mul(a, a)  m = ReduceSum(s, last)  e = Add(m, eps)  r = Sqrt(e)  u = Div(a, r)  n = Mul(u, gain)", 0),
    "pairs-inside": (
        "s = Pow(a, two)  p = Pair(s, squares)  m = ReduceMean(p, last)  e = Add(m, eps)  q = Pair(e, fine) "
        "r = Sqrt(q)  u = Div(a, r)  v = Pair(u, g)  n = Mul(v, gain)",
        1,
    ),
}


def model_of(nodes, shape=f"1,4,{WIDTH}", opset=21, **more):
    text = f"(float[{shape}] x) => (y) {{ a = Pair(x, g)  {nodes}  y = Pair(n, g) }}"
    return onnx.shape_inference.infer_shapes(graph(text, opset=opset, **CONSTANTS | more))


def for_npu(model, **options):
    return optimized(model, target="qnn", samples=feeds(model), **options)


@pytest.mark.parametrize("name", NORMS)
def test_a_spelled_norm_is_one_op(name):
    nodes, products = NORMS[name]
    result, report = for_npu(model := model_of(nodes))
    assert report.verification.passed and report.verification.notes[-1] == WHOLE
    assert ops(result)["RMSNormalization"] == 1 and ops(result)["Mul"] == products and "Sqrt" not in ops(result)
    assert largest_error(model, result) <= 2.01 * STEP


def test_an_8_bit_norm_in_an_old_opset_is_one_op():
    nodes = NORMS["divided"][0].replace("ReduceMean(s, last)", "ReduceMean<axes = [-1]>(s)")
    result, report = for_npu(model := model_of(nodes, opset=13, g=grid(0.04, 128)))
    assert report.verification.passed and report.verification.notes[-1] == WHOLE
    assert ops(result)["RMSNormalization"] == 1 and largest_error(model, result) <= 1.01 * 0.04


@pytest.mark.parametrize(
    "nodes",
    [
        ROOT.replace("last", "middle") + "n = Div(a, r)",
        ROOT + "f = Add(r, one)  n = Div(a, f)",
        ROOT + "f = Max(r, one)  n = Div(a, f)",
    ],
    ids=["other-axis", "added-to-root", "floor"],
)
def test_other_formulas_stay_spelled(nodes):
    result, _ = for_npu(model := model_of(nodes), verify=False)
    assert "RMSNormalization" not in ops(result) and largest_error(model, result) < 0.05


def layer(weights, scales, zero=0, attributes="axis = 1", **more):
    nodes = f"w = Weight<{attributes}>(c, gw)  n = MatMul(a, w)"
    return model_of(nodes, c=weights, gw=grid(scales, zero, weights.dtype), **more)


def weight_types(model):
    return {onnx.TensorProto.DataType.Name(t.data_type) for t in model.graph.initializer if len(t.dims) == 2}


@pytest.mark.parametrize("scales", [np.linspace(4e-4, 6e-4, WIDTH), 5e-4], ids=["per-channel", "per-tensor"])
def test_small_outputs_on_a_16_bit_grid_are_not_shifted(scales):
    result, report = for_npu(model := layer(codes(WIDTH, WIDTH, low=-127, high=127), scales))
    assert report.verification.passed and rewrites(report)["fit-multiplier"] == 1
    assert report.verification.outputs_db["y"] > 60 and largest_error(model, result) <= 3.01 * STEP


@pytest.mark.parametrize(("dtype", "zero"), [(int4, 0), (uint4, 8)])
def test_symmetric_4_bit_weights_stay_4_bit(dtype, zero):
    weights = (codes(WIDTH, WIDTH, low=-8, high=7) + zero).astype(dtype)
    result, report = for_npu(model := layer(weights, np.linspace(6e-3, 9e-3, WIDTH), zero))
    assert report.verification.passed and report.verification.notes[-1] == WHOLE
    assert weight_types(result) == {"INT4"} and largest_error(model, result) <= 3.01 * STEP


@pytest.mark.parametrize("case", ["zero-points", "blocks", "8-bit-input"])
def test_other_4_bit_weights_become_int8(case):
    weights, scales = codes(WIDTH, WIDTH, low=-8, high=7).astype(int4), np.linspace(6e-3, 9e-3, WIDTH)
    model, error = {
        "zero-points": (layer(weights, scales, np.arange(WIDTH) % 3), 3.01 * STEP),
        "blocks": (layer(weights, np.stack([scales, scales / 2]), 0, "axis = 0, block_size = 32"), 0.01),
        "8-bit-input": (layer(weights, scales, g=grid(0.03, 128)), 0.031),
    }[case]
    result, report = for_npu(model)
    assert report.verification.passed and report.verification.notes[-1] == WHOLE
    assert weight_types(result) == {"INT8"} and largest_error(model, result) <= error


def coarse_layer(turned=1):
    """One count of its accumulator is a twelfth of a step."""
    weights = codes(WIDTH, WIDTH, low=-7, high=7)
    weights[0] *= turned
    return layer(weights.astype(int4), np.linspace(0.07, 0.09, WIDTH))


def test_dropped_low_bits_pass_and_a_wrong_row_of_weights_does_not():
    faint = feeds(coarse_layer(), spread=0.05)
    result, report = optimized(coarse_layer(), target="qnn", samples=faint, allow=["loss"])
    assert report.verification.passed and not finding_codes(report) & {"fell-back", "runtime-differs"}
    assert max(check.steps or 0 for check in report.verification.regions) > 16
    assert not requant.verify(coarse_layer(-1), result, faint, runtime="qnn")


@pytest.mark.parametrize(("past", "new"), [(0, 6), (7, 1)], ids=["prefill", "decode"])
def test_attention_with_a_cache_runs_wholly_on_the_npu(past, new):
    samples = [step(past, new, seed=seed) for seed in range(6)]
    options = {"samples": samples, "input_shapes": shapes_of(samples[0]), "max_positions": 4096}
    _, report = optimized(attention(), target="qnn", **options)
    record = report.verification
    assert record.passed and record.notes[-1] == WHOLE and min(record.outputs_db.values()) > 35
    assert len(record.decoding) == 3 + bool(past) and not any(check.loss for check in record.decoding)


def test_without_a_limit_the_angles_stay_in_float_and_hold_at_any_position():
    samples = [step(7, seed=seed) for seed in range(6)]
    result, report = optimized(model := attention(), target="qnn", samples=samples, input_shapes=shapes_of(samples[0]))
    assert report.verification.passed and "float-angles" in finding_codes(report) and ops(result)["Cos"] == 1
    assert largest_error(model, result, [step(7, start=100000)]) < 0.02


@pytest.mark.parametrize("second", [grid(1.2e-4, 45000, np.uint16), grid(0.03, 175)])
def test_a_computed_factor_beside_16_bits_is_centred_or_the_npu_would_clip_it(second):
    model = graph(
        """(float[1,4,15,16] a, float[1,4,16,15] b) => (float[1,4,15,15] y) {
        p = Pair(a, g) q = Pair(b, h) c = MatMul(p, q) y = Pair(c, wide) }""",
        g=grid(1.3e-4, 33000, np.uint16),
        h=second,
        wide=grid(1.6e-3, 32768, np.uint16),
    )
    samples = feeds(model, spread=2.0)
    _, report = optimized(model, target="qnn", samples=samples)
    assert rewrites(report)["regrid"] == 1 and WHOLE in report.verification.notes
    assert report.verification.outputs_db["y"] > 38
