"""A result is verified, loads and loses nothing that was not accepted. Otherwise it is mended, or refused."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import codes, finding_codes, floats, graph, grid, largest_error, ops, optimized, run

import requant
from requant.cli import main
from requant.options import parse_allowances

S8 = np.int8
MICRO = {"format": "tflite", "target": "tflite-micro"}
SAMPLES = {"x": floats(64, 32, seed=2)}


def loud_channel(gain=100):
    """One hidden channel is so loud that 8 bits leave the others a few steps. The next layer ignores it."""
    first, second = codes(32, 64, low=-127, high=127), codes(64, 10, seed=1)
    second[0] = 0
    text = """(float[1,32] x) => (float[1,10] y) { d = Pair(x, g)  w = Weight<axis = 1>(first, h)  a = MatMul(d, w)
        b = Relu(a)  v = Weight(second, k)  y = MatMul(b, v) }"""
    scales = np.append(0.004 * gain, np.full(63, 0.004))
    return graph(text, first=first, second=second, g=grid(0.03, 0, S8), h=grid(scales, 0, S8), k=grid(0.006, 0, S8))


@pytest.fixture
def eight_bit_chip(tmp_path):
    """With no floats and no 16 bits, nothing can mend a loss."""
    pytest.importorskip("ai_edge_litert")
    (path := tmp_path / "chip.toml").write_text('extends = "tflite-micro"\nactivation_types = ["int8"]')
    return {"format": "tflite", "target": str(path)}


def in_litert(content, inputs):
    """The output for each row of `inputs`, as real values, and the types of the file's activations."""
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(model_content=content)
    signature = interpreter.get_signature_runner()
    port = signature.get_input_details()["x"]
    out_scale, out_zero = signature.get_output_details()["y"]["quantization"]
    (scale, zero), limits = port["quantization"], np.iinfo(port["dtype"])
    stored = np.rint(inputs / scale + zero).clip(limits.min, limits.max).astype(port["dtype"])
    outputs = np.array([(signature(x=row)["y"].astype(np.float32) - out_zero) * out_scale for row in stored])
    return outputs, {each["dtype"] for each in interpreter.get_tensor_details()}


def test_only_the_tensor_that_needs_16_bits_gets_them():
    pytest.importorskip("ai_edge_litert")
    result = requant.optimize(model := loud_channel(), samples=SAMPLES, **MICRO)
    assert "16 for `b`" in result.report.findings[0].message and not result.report.verification.has_loss
    ports = [each.message for each in result.report.findings if each.code == "integer-port"]
    assert len(ports) == 2 and all("int8" in message for message in ports)
    got, types = in_litert(result.model, inputs := floats(200, 1, 32, seed=3))
    want = np.array([outputs[0] for outputs in run(model, [{"x": row} for row in inputs])])
    assert np.int16 in types and np.mean(got.argmax(-1) == want.argmax(-1)) > 0.95


def test_every_activation_gets_16_bits_where_stated_scales_must_be_merged():
    pytest.importorskip("ai_edge_litert")
    text = """(float[1,4,64] x) => (float[1,8,64] y) { d = Pair(x, g)  s = Sigmoid(d)  scores = Pair(s, fine)
        m = Mul(scores, pixels)  boxes = Pair(m, wide)  y = Concat<axis = 1>(boxes, scores) }"""
    model = graph(text, g=grid(0.03, 0, S8), fine=grid(1 / 256), wide=grid(0.25), pixels=63.0)
    result, x = requant.optimize(model, **MICRO), floats(1, 4, 64)
    assert "16 for every activation" in result.report.findings[0].message
    got, want = in_litert(result.model, x[:1, None])[0][0], run(model, [{"x": x[:1]}])[0][0]
    assert np.abs(got - want)[:, 4:].max() < 0.02


def test_a_loss_that_nothing_mends_is_refused_until_it_is_accepted(eight_bit_chip):
    options = {"samples": SAMPLES, **eight_bit_chip}
    for allow in ((), ["all"]):
        with pytest.raises(requant.VerificationError, match=r"(?s)loses accuracy.*--allow loss.*--max-drop") as caught:
            requant.optimize(loud_channel(), allow=allow, **options)
        assert ("output-loss", "error") in {(each.code, each.severity) for each in caught.value.report.findings}
    for accepting in ({"allow": ["loss"], "strict": True}, {"metric": "cosine", "max_drop": 0.5}):
        report = requant.optimize(loud_channel(), **options, **accepting).report
        assert ("output-loss", "warning") in {(each.code, each.severity) for each in report.findings}


def test_noise_is_no_loss_that_can_be_accepted(eight_bit_chip):
    with pytest.raises(requant.VerificationError, match=r"(?s)is noise.*--no-verify"):
        requant.optimize(loud_channel(5000), samples=SAMPLES, allow=["loss"], **eight_bit_chip)


def test_the_command_writes_nothing_for_a_loss(eight_bit_chip, tmp_path, capsys):
    onnx.save(loud_channel(), model := tmp_path / "model.onnx")
    np.savez(samples := tmp_path / "samples.npz", **SAMPLES)
    command = ["optimize", str(model), "-o", str(output := tmp_path / "out.tflite"), "--samples", str(samples)]
    command += ["--format", "tflite", "--target", eight_bit_chip["target"]]
    assert main(command) == 1 and not output.exists() and "--allow" in capsys.readouterr().err
    assert main([*command, "--allow", "loss"]) == 0 and output.exists()


def test_loss_is_no_part_of_all_and_goes_with_exact():
    assert "loss" not in parse_allowances(["all"]) and parse_allowances(["all", "loss"]) > parse_allowances(["all"])
    model = loud_channel()
    assert optimized(model, exact=True, allow=["loss"], target="generic")[1].verification.passed
    with pytest.raises(requant.InputError, match="--exact"):
        requant.optimize(model, exact=True, allow=["loss", "weights"])


def test_a_loss_to_which_every_rewrite_adds_is_mended_in_float(tmp_path):
    """Each of these ranges costs the output too much on its own, so leaving out half of them is not enough."""
    layers = "  ".join(f"m{at} = MatMul(t{at}, w)  t{at + 1} = Tanh(m{at})" for at in range(10))
    text = f"(float[16,8] x) => (float[16,8] t10) {{ t0 = Pair(x, g)  w = Weight(k, h)  {layers} }}"
    model = graph(text, g=grid(0.02, 128), k=np.eye(8, dtype=S8) * 100, h=grid(0.01, 0, S8))
    (table := tmp_path / "t.csv").write_text("tensor,min,max\n" + "".join(f"t{at},-0.2,0.2\n" for at in range(1, 10)))
    assert optimized(model, scales=table, allow=["loss"])[1].verification.has_loss
    result, report = optimized(model, scales=table)
    assert "backed-off" in finding_codes(report) and largest_error(model, result, optimized=True) < 0.1


def test_a_result_that_was_never_run_is_refused():
    text = "(float[4] x) => (float[4] y) { d = Pair(x, g)  y = Reshape(d, sizes) }"
    model = graph(text.replace("x)", "x, int64[1] sizes)", 1), g=grid(0.1))
    samples = [{"x": floats(4), "sizes": np.int64([5])}]
    with pytest.raises(requant.VerificationError, match=r"(?s)not verified.*--no-verify"):
        requant.optimize(model, samples=samples)
    assert ops(requant.optimize(model, samples=samples, verify=False).model)["Reshape"] == 1


def test_a_limit_of_the_target_is_met_with_the_rewrite_that_it_needs(tmp_path):
    (chip := tmp_path / "chip.toml").write_text('extends = "generic"\nsymmetric_activations = true')
    model = graph("(float[64] x) => (float[64] y) { d = Pair(x, g)  y = Sin(d) }", g=grid(0.03, 100))
    result, report = optimized(model, target=str(chip))
    assert [each.allow for each in report.rewrites if each.name == "regrid"] == ["regrid"] and not report.findings
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in result.graph.initializer}
    assert [constants[node.input[2]] for node in result.graph.node if node.op_type == "QuantizeLinear"] == [128]
    assert largest_error(model, result) < 0.04
    with pytest.raises(requant.VerificationError, match=r"(?s)does not suit chip.*--no-verify"):
        requant.optimize(model, str(chip), exact=True)


@pytest.mark.falls_back
def test_a_runtime_that_drops_an_op_is_not_excused():
    """ONNX Runtime's optimizer drops a Relu before a float8 pair."""
    text = "(float[1,8,64] x) => (float[1,8,64] y) { c = Conv(x, w)  r = Relu(c)  d = Pair(r, g)  y = Conv(d, w) }"
    model = graph(text, opset=19, w=floats(8, 8, 1, spread=0.3), g=grid(0.01, 0, ml_dtypes.float8_e4m3fn))
    result, report = optimized(model)
    assert "runtime-differs" not in finding_codes(report) and largest_error(model, result, optimized=True) < 1e-3


@pytest.mark.parametrize("limits", ['extends = "tensorrt"', 'extends = "generic"\nper_axis_activations = false'])
def test_a_grid_that_no_other_can_replace_is_computed_in_float(tmp_path, limits):
    (chip := tmp_path / "chip.toml").write_text(limits)
    text = "(float[64,2] x) => (float[64,2] y) { a = Mul(x, up)  b = Pair<axis = 1>(a, g)  y = Div(b, up) }"
    model = graph(text, up=np.float32([1, 1000]), g=grid([0.03, 30], [0, 9], S8))
    result, report = optimized(model, target=str(chip))
    assert "backed-off" in finding_codes(report) and "target-limit" not in finding_codes(report)
    assert ops(result)["Round"] == 1 and not ops(result)["QuantizeLinear"] and largest_error(model, result) == 0
