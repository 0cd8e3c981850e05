import numpy as np
import onnx
import pytest
from dialects import standard
from graphs import SHARED, floats, graph, grid, largest_error, ops, optimized, rewrites, runs_on_integers
from networks import network

import requant
from requant.frontend.codes import expose_constants, grids_of
from requant.frontend.opening import open_model
from requant.graph.nodes import fixed_values

CONSTANTS = {"s": 0.03, "inverse": 1 / 0.03, "z": 119.0, "lo": 0.0, "hi": 255.0, "low": -119.0, "high": 136.0}
SPELLINGS = {
    "dynamo": ("exact", "a = Div(x, s) b = Round(a) c = Add(b, z) d = Clip(c, lo, hi) e = Sub(d, z) y = Mul(e, s)"),
    "no zero point": ("exact", "a = Div(x, s) b = Round(a) d = Clip(b, low, high) y = Mul(s, d)"),
    "min and max": ("exact", "a = Div(x, s) b = Round(a) c = Min(high, b) d = Max(c, low) y = Mul(d, s)"),
    "clamped first": ("exact", "a = Div(x, s) b = Clip(a, low, high) d = Round(b) y = Mul(d, s)"),
    "through codes": (
        "exact",
        "a = Div(x, s) b = Round(a) c = Add(z, b) d = Clip(c, lo, hi) q = Cast<to=2>(d) "
        "f = Cast<to=1>(q) e = Sub(f, z) y = Mul(e, s)",
    ),
    "shifted first": (
        "bounded",
        "a = Div(x, s) b = Add(a, z) c = Round(b) d = Clip(c, lo, hi) e = Sub(d, z) y = Mul(e, s)",
    ),
    "by a reciprocal": ("bounded", "a = Mul(x, inverse) b = Round(a) d = Clip(b, low, high) y = Div(d, inverse)"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelled_rounding_becomes_one_pair(spelling):
    fidelity, nodes = SPELLINGS[spelling]
    model = graph(f"(float[4,99] x) => (float[4,99] y) {{ {nodes} }}", **CONSTANTS)
    result, report = standard(model)
    assert ops(result) == {"QuantizeLinear": 1, "DequantizeLinear": 1}
    assert {each.fidelity for each in report.rewrites if each.name == "read-rounding"} == {fidelity}
    assert largest_error(model, result, spread=3) <= (0 if fidelity == "exact" else 0.0301)
    assert ("Round" in ops(optimized(model, exact=True)[0])) == (fidelity == "bounded")
    assert requant.verify(model, result)


@pytest.mark.parametrize(("low", "high"), [(-8, 7), (0, 15), (-127, 127), (-512, 511), (0, 65535)])
@pytest.mark.parametrize("scale", [0.05, np.reshape([0.01, 0.02, 0.4], (3, 1))])
def test_any_range_of_codes_and_a_scale_for_each_channel(low, high, scale):
    model = graph(
        "(float[2,3,50] x) => (float[2,3,50] y) { a = Div(x, s) b = Round(a) c = Clip(b, lo, hi) y = Mul(c, s) }",
        s=scale, lo=float(low), hi=float(high),
    )  # fmt: skip
    result, _ = optimized(model, target="generic")
    assert largest_error(model, result, spread=20) == 0
    assert "Round" not in ops(result)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Div(x, s) b = Round(a) y = Mul(b, s)",
        "a = Div(x, s) b = Round(a) c = Add(b, s) d = Clip(c, lo, hi) y = Mul(d, s)",
        "a = Div(x, s) b = Round(a) d = Clip(b, low, high) y = Mul(d, x)",
        "a = Div(x, s) b = Round(a) c = Sub(z, b) d = Clip(c, lo, hi) y = Mul(d, s)",
        "a = Div(x, table) b = Round(a) d = Clip(b, lo, z) y = Mul(d, table)",
    ],
)
def test_other_arithmetic_keeps_its_values(nodes):
    model = graph(f"(float[4,99] x) => (float[4,99] y) {{ {nodes} }}", table=np.abs(floats(4, 99)), **CONSTANTS)
    assert largest_error(model, optimized(model, target="generic")[0], spread=3) == 0


def test_a_layer_that_computes_on_the_counts_themselves_ends_on_integers():
    model = graph(
        """(float[1,4,8,8] x) => (float[1,4,6,6] y) {
            a = Div(x, s) b = Round(a) c = Clip(b, lo, hi)   k1 = Div(w, ws) k2 = Round(k1) k = Clip(k2, lo, hi)
            sums = Conv(c, k)   real = Mul(sums, units)   y = Pair(real, g) }""",
        s=0.03, ws=0.002, units=0.03 * 0.002, lo=-128.0, hi=127.0, w=floats(4, 4, 3, 3, spread=0.04), g=grid(0.01, 128),
    )  # fmt: skip
    result, _ = optimized(model)
    assert runs_on_integers(result) and largest_error(model, result, optimized=True) <= 0.0101


def activation_grids(model):
    opened = open_model(model)
    expose_constants(opened)
    fixed = fixed_values(opened)
    values = [value for node in opened.graph for value in node.outputs if value not in fixed]
    return {(g.step, int(g.zero_point) - g.storage.lowest) for v in values if v.dtype.is_integer() for g in grids_of(v)}


NETWORKS = [
    None,
    *(SHARED / "models" / name for name in ("tf2onnx_mlperf_resnet8_qdq.onnx", "ortq_micro_kws_qdq.onnx")),
]


@pytest.mark.parametrize("path", [path for path in NETWORKS if path is None or path.exists()])
@pytest.mark.parametrize("format", ["primitives", "integer"])
def test_what_requant_writes_reads_back_to_the_same_grids(format, path):
    model = network() if path is None else onnx.load(path)
    written, _ = optimized(model, format=format)
    back, report = standard(written)
    stated = activation_grids(model if format == "primitives" else written)
    assert stated and stated <= activation_grids(back)
    assert report.layers and all(layer.integer for layer in report.layers)
    assert rewrites(report).keys().isdisjoint({"recover-weights", "calibrate"})
