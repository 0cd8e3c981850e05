"""With scales that are powers of two, TFLite Micro gives the very codes that ONNX does."""

import numpy as np
import pytest
from flat_cases import convert, kinds
from graphs import codes, finding_codes, floats, graph, grid, rewrites, run

from requant.backends.tflite.encoding import decode
from requant.backends.tflite.micro import runners

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tflite_micro")

CONSTANTS = {
    "g": grid(1 / 16, 5, np.int8),
    "h": grid(1 / 8, -20, np.int8),
    "positive": grid(1 / 32, -128, np.int8),
    "quarter": grid(1 / 4, 0, np.int8),
    "mixed": grid([2, 1, 1 / 2, 1 / 64], 0, np.int8),
    "odd": grid(0.3, 0, np.int8),
    "taps": codes(4, 4, 3, 3, low=-3, high=3),
    "single": codes(4, 1, 3, 3, low=-3, high=3),
    "matrix": codes(8, 8, low=-4, high=4),
    "bias": np.float32([0, 1, -2, 3]) / 8,
    "last": np.int64([3]),
}
CONV = "w = Weight(taps, quarter)   c = Conv<pads=[1,1,1,1]>(a, w, bias)"
MIRRORED = "t = Transpose<perm=[0,1,3,2]>(a)   b = Pair(t, g)"
BODIES = {
    "conv": f"{CONV}   y = Pair(c, h)",
    "relu": f"{CONV}   r = Relu(c)   y = Pair(r, h)",
    "clipped by its grid": f"{CONV}   y = Pair(c, positive)",
    "scale for each channel": "w = Weight<axis=0>(taps, mixed)   c = Conv(a, w, bias)   y = Pair(c, h)",
    "leaky": f"{CONV}   r = LeakyRelu<alpha=0.1015625>(c)   y = Pair(r, quarter)",
    "depthwise": "w = Weight(single, quarter)   c = Conv<group=4>(a, w)   y = Pair(c, h)",
    "transposed": "w = Weight(taps, quarter)   c = ConvTranspose(a, w)   y = Pair(c, h)",
    "matmul": "w = Weight(matrix, quarter)   c = MatMul(a, w)   y = Pair(c, h)",
    "attention": f"{MIRRORED}   c = MatMul(a, b)   y = Pair(c, quarter)",
    "add": f"{MIRRORED}   c = Add(a, b)   y = Pair(c, h)",
    "sub": f"{MIRRORED}   c = Sub(a, b)   y = Pair(c, quarter)",
    "mul": f"{MIRRORED}   c = Mul(a, b)   y = Pair(c, h)",
    "coarser": "y = Pair(a, h)",
    "leaky alone": "c = LeakyRelu<alpha=0.25>(a)   y = Pair(c, g)",
    "pool": "c = AveragePool<kernel_shape=[2,2]>(a)   y = Pair(c, g)",
    "mean": "c = ReduceMean(a, last)   y = Pair(c, g)",
}


def model_of(body):
    return graph(f"(float[1,4,8,8] x) => (float[?,?,?,?] y) {{ a = Pair(x, g)   {body} }}", **CONSTANTS)


def wrong_codes(model, flat):
    inputs = [floats(1, 4, 8, 8, spread=spread, seed=seed) for seed, spread in enumerate((0.5, 1, 1, 2))]
    gots = runners(program := decode(flat), [])[0].run(program, [[flat.inputs[0].grid.quantize(x)] for x in inputs])
    wants = run(model, [{"x": x} for x in inputs])
    return np.count_nonzero(flat.outputs[0].grid.quantize(np.array(wants)) != np.array(gots))


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_ties_go_to_the_even_code(body):
    result, flat = convert(model := model_of(body), target="tflite-micro")
    assert rewrites(result.report)["ties-to-even"] and "tie-rounding" in finding_codes(result.report)
    assert wrong_codes(model, flat) == 0


@pytest.mark.parametrize("name", ["leaky", "add", "pool", "mean"])
def test_the_npu_takes_the_added_operators(name):
    pytest.importorskip("ethosu")
    result, _ = convert(model_of(BODIES[name]), target="ethos-u", channels_last_io=True)
    assert rewrites(result.report)["ties-to-even"] and result.report.verification.npu.cpu_operators == 0


def test_other_scales_have_no_ties_to_match():
    _, flat = convert(model_of("w = Weight(taps, odd)   c = Conv(a, w)   y = Pair(c, h)"), target="tflite-micro")
    assert (kinds(flat)["CONV_2D"], kinds(flat)["ADD"]) == (1, 0)


def test_a_target_file_can_keep_the_speed(tmp_path):
    (target := tmp_path / "fast.toml").write_text('extends = "tflite-micro"\nties = "even"')
    _, flat = convert(model := model_of(BODIES["conv"]), target=target)
    assert kinds(flat)["CONV_2D"] == 1 and wrong_codes(model, flat) > 0
