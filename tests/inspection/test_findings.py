"""For each finding of `inspect`, a graph that has it and a near one that does not."""

import numpy as np
import onnx
import pytest
from graphs import FLOAT_KERNELS, SHARED, codes, feeds, finding_codes, floats, graph, grid, kernels

import requant

IMAGE = "(float[1,4,6,6] x) => (float[1,4,6,6] y)"
ROWS = "(float[2,8] x) => (float[2,8] y)"
U8, S8 = grid(0.1, 128), grid(0.1, 0, np.int8)
SYMMETRIC = grid(0.01, 0, np.int8)


def conv(body="c = Conv(a, w)\ny = Pair(c, out)", first="a = Pair(x, inp)\nw = Weight(k, wg)", opset=21, **changes):
    constants = {"inp": U8, "out": U8, "wg": SYMMETRIC, "k": codes(4, 4, 1, 1), **changes}
    return graph(f"{IMAGE} {{ {first}\n{body} }}", opset, **constants)


def biased(bias, **changes):
    return conv("c = Conv(a, w, b)\ny = Pair(c, out)", b=np.full(4, bias, np.float32), **changes)


def coded_bias(op, code, bias_grid, **changes):
    body = f"b = Weight(bc, bg)\nc = {op}(a, w, b)\ny = Pair(c, out)"
    if op == "Conv":
        return conv(body, bc=np.full(4, code, np.int32), bg=bias_grid, **changes)
    text = f"{ROWS} {{ a = Pair(x, g)\nw = Weight(k, wg)\n{body} }}"
    return graph(text, g=U8, out=U8, wg=SYMMETRIC, k=codes(8, 8), bc=np.full(8, code, np.int32), bg=bias_grid)


def on_axis(axis):
    return conv(
        first=f"a = Pair(x, inp)\nw = Weight<axis={axis}>(k, wg)", wg=grid([0.01, 0.03, 0.02, 0.05], 0, np.int8)
    )


def residual(g):
    return conv("c = Conv(a, w)\nd = Pair(c, out)\ns = Add(d, a)\ny = Pair(s, out)", inp=g, out=g)


def between(op, second, first=U8):
    step = f"m = {op}(a)\ny = Pair(m, h)" if op else "y = Pair(a, h)"
    return graph(f"(float[4,4] x) => (float[4,4] y) {{ a = Pair(x, g)\n{step} }}", g=first, h=second)


def detector(shared):
    text = """(float[1,4] x) => (float[1,8] y) {
        boxes = Pair(x, g)
        scores = Sigmoid(x)
        both = Concat<axis=1>(boxes, scores)
        y = Pair(both, g) }"""
    return graph(text, g=shared)


def dynamic(op):
    shape, k = ("1,4,6,6", codes(4, 4, 1, 1)) if op == "ConvInteger" else ("2,8", codes(8, 8))
    body = f"q, s, z = DynamicQuantizeLinear(x)\nn = {op}(q, k, z)\nf = Cast<to=1>(n)\ny = Mul(f, s)"
    return graph(f"(float[{shape}] x) => (float[{shape}] y) {{ {body} }}", k=(k + 64).astype(np.uint8))


def embedding(body):
    return graph(f"(int64[3] x) => (float[3,64] y) {{ {body} }}", k=codes(2048, 64), g=SYMMETRIC)


def product(first):
    text = f"(float[2,64] x) => (float[2,8] y) {{ {first}\nw = Weight<axis=1>(k, wg)\ny = MatMul(a, w) }}"
    return graph(text, k=codes(64, 8), wg=grid(np.linspace(0.01, 0.02, 8), 0, np.int8), g=U8)


def float_output_gemm():
    text = f"{ROWS} {{ a = Pair(x, g)\nw = Weight(k, h)\ny = Gemm(a, w, b) }}"
    return graph(text, g=U8, h=S8, k=codes(8, 8), b=floats(8))


def listed_weights():
    model = conv()
    model.graph.input.append(onnx.helper.make_tensor_value_info("k", onnx.TensorProto.INT8, [4, 4, 1, 1]))
    return model


RELU = "c = Conv(a, w)\nr = Relu(c)\ny = Pair(r, out)"
FLOAT_WEIGHT = {"first": "a = Pair(x, inp)", "w": floats(4, 4, 1, 1)}
TINY = {"inp": grid(1e-4, 128), "wg": grid(1e-5, 0, np.int8)}
UNIT = grid(0.001, 0, np.int32)
COMPUTED_SCALE = "s = ReduceMax<keepdims=0>(x)\nq = QuantizeLinear(x, s)\na = DequantizeLinear(q, s)\nw = Weight(k, wg)"
PER_CHANNEL = "a = Pair(x, inp)\nw = Weight<axis=0>(k, wg)"

CASES = {
    "accumulator-overflow": (coded_bias("Conv", 2147483600, UNIT), coded_bias("Conv", 1000, UNIT)),
    "bad-scale zero": (conv(first=PER_CHANNEL, wg=grid([0.01, 0, 0.01, 0.01], 0, np.int8)), conv()),
    "bad-scale negative": (conv(inp=grid(-0.1, 128)), conv()),
    "bad-scale infinite": (conv(out=grid(np.inf, 128)), conv()),
    "bias-overflow": (biased(5.0, **TINY), biased(0.5, **TINY)),
    "dynamic-conv": (dynamic("ConvInteger"), dynamic("MatMulInteger")),
    "flattened-branch": (detector(grid(2.5)), detector(grid(0.01))),
    "float-bias": (float_output_gemm(), coded_bias("Gemm", 1, UNIT)),
    "float-op": (between("Tanh", U8), between("Sigmoid", U8)),
    "float-weights": (conv("y = Conv(a, w)", **FLOAT_WEIGHT), conv("y = Conv(a, w)")),
    "float16-overflow": tuple(between("Relu", g, g) for g in (grid(4.0, 0, np.uint16), grid(0.1, 0, np.uint16))),
    "ignored-bias-grid scale": (coded_bias("Gemm", 10, grid(0.5, 0, np.int32)), coded_bias("Gemm", 10, UNIT)),
    "ignored-bias-grid zero point": (coded_bias("Gemm", 900, grid(0.001, 800, np.int32)), coded_bias("Gemm", 9, UNIT)),
    "int8-activations": (residual(S8), residual(U8)),
    "merged-pairs": (between("", grid(0.1), grid(1.0)), between("", U8)),
    "missed-fusion": (coded_bias("Conv", 10, grid(0.5, 0, np.int32)), coded_bias("Conv", 10, UNIT)),
    "needless-requantization": (between("Transpose", grid(0.11, 128)), between("Transpose", U8)),
    "no-input-grid": (conv(first="a = Tanh(x)\nw = Weight(k, wg)"), conv()),
    "no-kernel": (conv(inp=grid(0.001, 0, np.int16), out=grid(0.001, 0, np.int16)), conv()),
    "no-output-grid": (conv("y = Conv(a, w)"), conv()),
    "op-before-grid": (conv(RELU), conv(RELU, out=grid(0.1))),
    "opaque-grid": (conv(first=COMPUTED_SCALE), conv()),
    "repeated-dequantization": (
        embedding("t = Weight(k, g)\ny = Gather(t, x)"),
        embedding("r = Gather(k, x)\ny = Weight(r, g)"),
    ),
    "saturation": (conv(k=np.full((4, 4, 1, 1), 127, np.int8)), conv(k=np.full((4, 4, 1, 1), 64, np.int8))),
    "scales-on-reduced-axis": (on_axis(1), on_axis(0)),
    "silent-input-rounding": (product("a = Tanh(x)"), product("a = Pair(x, g)")),
    "silent-weight-rounding": (conv(**FLOAT_WEIGHT), conv("y = Conv(a, w)", **FLOAT_WEIGHT)),
    "unrounded-weights": (conv(first="a = Pair(x, inp)\nw = Pair(f, wg)", f=floats(4, 4, 1, 1)), conv()),
    "weight-zero-points": (
        conv("y = Conv(a, w)", PER_CHANNEL, wg=grid([0.01] * 4, [1, 2, 3, 4], np.int8)),
        conv("y = Conv(a, w)", PER_CHANNEL, wg=grid([0.01, 0.02] * 2, 0, np.int8)),
    ),
    "weights-as-inputs": (listed_weights(), conv()),
}
WRONG_IN_THE_RUNTIME = [name for name in CASES if name.startswith(("bias-over", "ignored", "scales-on", "merged"))]


def inspected(model, target="ort-x86"):
    return requant.inspect(model, target, profile=False)


@pytest.mark.parametrize("name", CASES)
def test_finding_is_raised(name):
    assert name.split()[0] in finding_codes(inspected(CASES[name][0]))


@pytest.mark.parametrize("name", CASES)
def test_finding_is_not_raised_by_a_near_graph(name):
    assert name.split()[0] not in finding_codes(inspected(CASES[name][1]))


def test_a_sound_layer_has_no_findings():
    assert inspected(conv()).findings == []


@pytest.mark.parametrize("name", WRONG_IN_THE_RUNTIME)
def test_what_inspect_calls_wrong_is_wrong_when_run(name):
    bad, good = CASES[name]
    samples = {"x": np.stack([feed["x"] for feed in feeds(bad)])}
    assert not requant.verify(bad, bad, samples, "onnxruntime")
    assert requant.verify(good, good, samples, "onnxruntime")


def test_saturation_depends_on_the_target():
    def severities(target):
        return [f.severity for f in inspected(CASES["saturation"][0], target).findings if f.code == "saturation"]

    assert [severities(t) for t in ("ort-x86", "ort-x86-vnni", "ort-arm64")] == [["warning"], ["note"], []]


def test_the_remedy_is_what_optimize_would_do():
    fixable, stuck = (inspected(CASES[name][0]) for name in ("int8-activations", "no-output-grid"))
    assert (fixable.attainable_layers, stuck.attainable_layers) == (1, 0)
    assert fixable.findings[0].help == "`requant optimize MODEL -o OUT --target ort-x86` puts it on integers"
    assert "--allow calibrate" in stuck.findings[0].help


def test_other_targets_are_predicted():
    report = inspected(residual(S8), "generic")
    assert report.before.evidence == "prediction"
    assert [(node.op, node.arithmetic) for node in report.before.nodes] == [("Conv", "integer"), ("Add", "integer")]


def test_findings_are_ranked_by_time():
    text = """(float[1,32,32,32] x) => (float[1,1,32,32] small, float[1,64,32,32] large) {
        a = Pair(x, g)
        v = Weight(j, h)
        [small] small = Conv(a, v)
        w = Weight(k, h)
        [large] large = Conv<pads=[2,2,2,2]>(a, w) }"""
    report = requant.inspect(graph(text, g=U8, h=SYMMETRIC, j=codes(1, 32, 1, 1), k=codes(64, 32, 5, 5)))
    assert [finding.node for finding in report.findings] == ["large", "small"]
    assert 0 < sum(finding.share for finding in report.findings) <= 1
    assert report.before.seconds == pytest.approx(sum(kernel.seconds for kernel in report.before.kernels))


def test_ranges_are_measured_against_grids():
    samples = {"x": np.linspace(-20, 5, 16, dtype=np.float32).reshape(1, 4, 4)}
    first = requant.inspect(between("Tanh", U8), samples=samples, ranges=True).ranges[0]
    assert (first.tensor, first.low, first.high, first.clipped) == ("x", -20, 5, 5 / 16)
    assert (first.grid_low, first.grid_high) == pytest.approx((-12.8, 12.7))


def test_layers_inside_bodies_are_seen():
    text = """(float[1,4,6,6] x, bool c) => (float[1,4,6,6] y) {
        y = If(c) <then_branch = t () => (float[1,4,6,6] p) { [inner] p = Conv(x, w) },
                   else_branch = e () => (float[1,4,6,6] n) { n = Neg(x) }> }"""
    report = requant.inspect(graph(text, w=floats(4, 4, 1, 1)))
    assert [(layer.node, layer.cause) for layer in report.layers] == [("inner", "float-weights")]


def test_a_model_that_the_runtime_cannot_load_is_still_described():
    model = conv("c = Conv(a, w)\ny = com.microsoft.NoSuchOp(c)")
    report = requant.inspect(model)
    assert report.before.evidence == "prediction" and len(report.layers) == 1
    assert "NoSuchOp" in report.notes[0] and "@" not in report.notes[0]


def test_inspect_changes_nothing():
    model = CASES["unrounded-weights"][0]
    before = model.SerializeToString()
    requant.inspect(model, ranges=True)
    assert model.SerializeToString() == before


@pytest.mark.parametrize("path", sorted(SHARED.glob("models/*.onnx")), ids=lambda path: path.stem)
def test_agrees_with_the_optimized_graph(path):
    truth, report = kernels(onnx.load(path)), inspected(path, "ort-cpu")
    for kernel in (*FLOAT_KERNELS, "QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"):
        assert sum(layer.kernel == kernel for layer in report.layers) == truth[kernel]
    assert all(layer.integer == (layer.kernel not in FLOAT_KERNELS) == (not layer.cause) for layer in report.layers)


def test_a_prediction_lets_grids_cross_a_relu():
    assert [layer.integer for layer in inspected(conv(RELU), "generic").layers] == [True]
    assert [layer.cause for layer in inspected(conv("y = Conv(a, w)"), "generic").layers] == ["no-output-grid"]


def test_float16_overflow_is_a_warning_for_16_bit_models_and_else_a_note():
    def severities(model):
        return {finding.severity for finding in inspected(model).findings if finding.code == "float16-overflow"}

    assert severities(CASES["float16-overflow"][0]) == {"warning"}
    assert severities(between("Relu", grid(400.0), grid(400.0))) == {"note"}


def test_inspect_and_optimize_agree_on_a_layer_after_a_packed_table():
    model = graph(
        """(int64[1,4] ids) => (float[1,4,6] y) {
            e = com.microsoft.GatherBlockQuantized<bits=4, block_size=32, quantize_axis=1>(table, ids, s)
            y = com.microsoft.MatMulNBits<K=32, N=6, bits=4, block_size=32>(e, w, s) }""",
        table=codes(6, 16, low=0, high=255, dtype=np.uint8),
        w=codes(6, 1, 16, low=0, high=255, dtype=np.uint8),
        s=np.full((6, 1), 0.02),
    )
    for allow, integer in (([], False), (["calibrate"], True)):
        result = requant.optimize(model, allow=allow, samples={"ids": np.arange(4)[None]}, verify=False)
        reports = result.report, requant.inspect(result.model, profile=False)
        assert [[layer.integer for layer in report.layers] for report in reports] == [[integer]] * 2
