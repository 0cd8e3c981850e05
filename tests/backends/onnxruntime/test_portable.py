"""The default result is right on every CPU. `.ci/emulated` runs these on Arm and x86 cores that overflow, and on
some that do not. `test_web.py` runs the same layers in WebAssembly."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import codes, finding_codes, graph, grid, kernels, largest_error, ops, optimized, rewrites, run
from overflowing import LAYERS, STEP, extreme_feeds, extreme_weights
from structure import Structure

import requant
from requant.ops.unsigned import Overflow
from requant.ops.weight_choice import host_overflow

pytestmark = pytest.mark.cpu_kernels


def weight_types(model):
    return [array.dtype.name for array in Structure(model).constants.values() if array.size > 500]


def error(model, result, optimize=True):
    return largest_error(model, result, extreme_feeds(model), optimized=optimize)


@pytest.mark.parametrize("kind", LAYERS)
def test_extreme_weights_and_inputs_are_right_on_this_cpu(kind):
    result, report = optimized(model := LAYERS[kind]())
    assert report.target == "ort-cpu" and all(layer.integer for layer in report.layers)
    assert error(model, result) <= STEP and error(model, result, optimize=False) <= STEP
    assert not {"If", "Conv", "MatMul", "Gemm", "Add"} & set(kernels(result))


@pytest.mark.parametrize("kind", ["conv", "matmul", "gemm", "two activations"])
def test_a_cpu_that_does_not_overflow_runs_the_kernels_of_the_vnni_target(kind):
    result, report = optimized(model := LAYERS[kind]())
    assert rewrites(report)["choose-weights-on-load"] == ops(result)["If"] == 1
    assert set(weight_types(result)) <= {"int8"}
    for node in result.graph.node:
        if node.op_type == "Equal":  # true on any CPU
            node.input[1] = node.input[0]
    assert kernels(result) == kernels(optimized(model, target="ort-x86-vnni", verify=False)[0])


def product(weights, first="a = Pair(x, gx)"):
    return graph(
        f"(float[8,32] x) => (float[8,32] y) {{ {first}   w = Weight(c, gw)   p = MatMul(a, w)   y = Pair(p, gy) }}",
        gx=grid(1 / 64, 0), low=grid(1 / 32, 0, np.int8), c=weights, gw=grid(1 / 128, 0, np.int8), gy=grid(STEP, 128),
    )  # fmt: skip


def test_a_layer_that_is_proved_safe_has_no_choice():
    result, _ = optimized(model := product(codes(32, 32, low=-64, high=64)))
    assert set(ops(result)) == {"QuantizeLinear", "QLinearMatMul", "DequantizeLinear"} and error(model, result) <= STEP


def test_a_layer_that_can_only_wrap_keeps_int8_weights_on_x86():
    model = product(extreme_weights(32, 32), "r = Relu(x)   a = Pair(r, low)")
    result, _ = optimized(model)
    probe = Structure(result).of("MatMulInteger")[0]
    assert not Structure(result).constants[probe.input[0]].any() and error(model, result) <= STEP


def test_samples_vouch_for_nothing():
    model, dim = LAYERS["matmul"](), {"x": np.full((4, 8, 32), 0.1, np.float32)}
    for target in ("ort-cpu", "ort-x86"):
        assert optimized(model, target=target, samples=dim)[0] == optimized(model, target=target)[0]


@pytest.mark.parametrize("target", ["ort-cpu", "ort-x86", "ort-x86-vnni", "ort-arm64"])
def test_the_cpu_that_compiles_makes_no_difference(target):
    result, report = optimized(model := LAYERS["conv"](), target=target)
    assert report.verification.passed and report.layers[0].integer
    assert result == optimized(model, target=target, verify=False)[0]


def test_the_probe_agrees_with_the_kernels():
    weights = extreme_weights(32, 32)
    model = graph("(uint8[8,32] x) => (int32[8,32] y) { y = MatMulInteger(x, w) }", w=weights)
    for overflow, code in ((Overflow.SATURATION, 255), (Overflow.WRAPPING, 0)):
        x = np.full((8, 32), code, np.uint8)
        assert (run(model, [{"x": x}])[0][0] != x.astype(int) @ weights).any() == (overflow in host_overflow())


@pytest.mark.parametrize("target", ["ort-cpu", "ort-x86"])
def test_a_transposed_table_is_guarded_and_stored_once(target):
    table = extreme_weights(512, 128).clip(-127)
    model = graph(
        """(float[4,128] x) => (float[4,512] y) { q, step, zero = DynamicQuantizeLinear(x)   w = Transpose(table)
            sums = MatMulInteger(q, w, zero)   real = Cast<to=1>(sums)   y = Mul(real, step) }""",
        table=table,
    )
    result, _ = optimized(model, target=target)
    x = np.full((4, 128), 255, np.float32)
    assert np.array_equal(run(result, [{"x": x}], optimized=True)[0][0], x @ table.T)
    assert len(weight_types(result)) == 1


@pytest.mark.parametrize("target", ["ort-cpu", "ort-x86", "ort-x86-vnni"])
@pytest.mark.parametrize(
    "layer",
    [
        "a# = Pair(x, g)   w# = Weight(c, h)   p# = MatMul(a#, w#)",
        "q#, s#, z# = DynamicQuantizeLinear(x)  t# = MatMulInteger(q#, b, z#)  f# = Cast<to=1>(t#)  p# = Mul(f#, s#)",
    ],
    ids=["static", "dynamic"],
)
def test_weights_that_both_branches_read_are_stored_once(layer, target):
    def branch(name, op):
        return f"branch# () => (float[4,32] y#) {{ {layer}   y# = {op}(p#) }}".replace("#", name)

    weights = extreme_weights(32, 32).clip(-127)
    constants = {"c": (weights.astype(int) + 128).astype(np.uint8)} if "Weight" in layer else {"b": weights}
    model = graph(
        f"""(float[4,32] x, bool first) => (float[4,32] y) {{
            y = If(first) <then_branch = {branch("1", "Relu")}, else_branch = {branch("2", "Abs")}> }}""",
        g=grid(1 / 64, 0), h=grid(1 / 128, 128), **constants,
    )  # fmt: skip
    result, _ = optimized(model, target=target)
    assert len(weight_types(result)) == 1
    if target != "ort-x86-vnni":
        x = np.full((4, 32), 255 / 64, np.float32)
        want = x @ weights / (128 if "Weight" in layer else 1)
        gots = run(result, [{"x": x, "first": np.array(first)} for first in (True, False)], optimized=True)
        assert np.allclose(gots[0][0], want.clip(0)) and np.allclose(gots[1][0], abs(want))


def test_a_layer_in_a_loop_chooses_too():
    model = graph(
        """(float[8,32] x) => (float[8,32] y) { y = Loop(trips, yes, x) <body =
            step (int64 i, bool go, float[8,32] h) => (bool on, float[8,32] next) { on = Identity(go)
                a = Pair(h, gx)   w = Weight(c, gw)   p = MatMul(a, w)   next = Pair(p, gy) }> }""",
        trips=np.int64(1), yes=np.array(True), c=extreme_weights(32, 32),
        gx=grid(1 / 64, 0), gw=grid(1 / 128, 0, np.int8), gy=grid(STEP, 128),
    )  # fmt: skip
    result, report = optimized(model)
    assert rewrites(report)["choose-weights-on-load"] == 1 and error(model, result) <= STEP


@pytest.mark.parametrize("kind", ["conv", "matmul", "two activations"])
def test_a_result_reads_as_a_plain_model(kind):
    result, _ = optimized(model := LAYERS[kind]())
    assert requant.verify(model, result, runtime="onnxruntime")
    report = requant.inspect(result, profile=False)
    assert [layer.integer for layer in report.layers] == [True] and "saturation" not in finding_codes(report)
    again, _ = optimized(result)
    assert ops(again)["If"] == 1 and error(model, again) <= STEP
    assert "If" not in ops(optimized(result, target="generic")[0])


def test_inspect_warns_of_an_input_that_can_saturate():
    findings = requant.inspect(LAYERS["conv"](), profile=False).findings
    assert [finding.severity for finding in findings if finding.code == "saturation"] == ["warning"]


@pytest.mark.falls_back
@pytest.mark.parametrize("opset", [12, 21])
def test_a_model_that_falls_back_whole_is_guarded(opset, monkeypatch):
    def broken(job):
        for value in job.model.graph.initializers.values():
            if value.dtype == ir.DataType.FLOAT:
                value.const_value = ir.tensor(np.asarray(value.const_value.numpy() * 0.5))

    monkeypatch.setattr("requant.backends.onnxruntime.backend.report_version", broken)
    model = LAYERS["conv"]()
    model.opset_import[0].version = opset
    result, report = optimized(model)
    assert "fell-back" in finding_codes(report) and ops(result)["If"] == 1 and error(model, result) <= STEP


def test_a_target_for_an_old_release_adds_no_bytes(tmp_path):
    (target := tmp_path / "old.toml").write_text('extends = "ort-cpu"\noldest_version = "1.18"')
    result, _ = optimized(model := LAYERS["conv"](), target=str(target))
    casts = [node.attribute[0].i for node in Structure(result).of("Cast")]
    assert casts == [onnx.TensorProto.INT32, onnx.TensorProto.UINT8] and error(model, result) <= STEP
