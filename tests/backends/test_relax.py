import importlib.util
import sys

import ml_dtypes
import numpy as np
import pytest
from graphs import SHARED, codes, floats, graph, grid, run

import requant

needs_tvm = pytest.mark.skipif(importlib.util.find_spec("tvm") is None, reason="needs the relax extra")
PAIR = "(float[4] x) => (float[4] y) { y = Pair(x, g) }"


def run_saved(result, folder, *inputs):
    """As a user would: read the file, compile it, and call `main`."""
    import tvm

    result.save(folder / "model.json")
    module = tvm.ir.load_json((folder / "model.json").read_text())
    outputs = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"](*map(tvm.runtime.tensor, inputs))
    return [output.numpy() for output in ([outputs] if hasattr(outputs, "numpy") else outputs)]


@needs_tvm
def test_a_layer_with_symbolic_batch(tmp_path):
    text = """(float["batch-size", 3, 4, 4] "in.put") => (float["batch-size", 2, 4, 4] y) {
        x = Identity("in.put")  a = Pair(x, g)  w = Weight<axis=0>(c, k)  p = Conv(a, w, b)  y = Pair(p, g) }"""
    model = graph(text, g=grid(0.03, 3, np.int8), c=codes(2, 3, 1, 1), k=grid([0.01, 0.02], 0, np.int8), b=floats(2))
    result = requant.optimize(model, format="relax")
    assert (result.report.verification.status, result.report.verification.runtime) == ("passed", "tvm")
    script, main = result.model.script(), result.model["main"]
    assert script.count("R.quantize") == 2 and script.count("R.dequantize") >= 3
    assert [p.name for p in main.params] == ["in.put"] and list(main.attrs["output_names"]) == ["y"]
    x = floats(3, 3, 4, 4)
    assert np.abs(run_saved(result, tmp_path, x)[0] - run(model, [{"in.put": x}])[0][0]).max() <= 0.0301
    requant.optimize(model, format="relax", verify=False).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "model.json").read_bytes()


@needs_tvm
def test_grids_that_relax_lacks_become_primitives(tmp_path):
    text = """(float[2, 6] x, float16[3] h) => (float[2, 6] a, float[2, 6] b, float[2, 6] e, int16[3] c, uint16[3] d) {
        a = Pair(x, nibbles)  b = Pair<block_size=4>(x, blocks)  e = Pair(x, eights)
        c = QuantizeLinear(h, signed_s, signed_z)  d = QuantizeLinear(h, unsigned_s, unsigned_z) }"""
    halves = {"signed": grid(np.float16(1), 0, np.int16), "unsigned": grid(np.float16(0.5), 0, np.uint16)}
    others = {"nibbles": grid(0.5, 1, ml_dtypes.int4), "blocks": grid([[0.1, 0.2], [0.3, 0.4]], 9)}
    model = graph(text, eights=grid(0.01, 0, ml_dtypes.float8_e4m3fn), **halves, **others)
    result = requant.optimize(model, format="relax")
    assert "R.quantize" not in result.model.script()
    feed = {"x": np.float32([[0.25, 0.75, 1.25, -1.25, 99, -99], floats(6)]), "h": np.float16([40000, -40000, 2.5])}
    for got, want in zip(run_saved(result, tmp_path, *feed.values()), run(model, [feed])[0], strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@needs_tvm
@pytest.mark.parametrize(("real", "storage"), [("float16", np.int8), ("float", ml_dtypes.float8_e4m3fn)])
def test_float16_values_and_float8_weights_use_relax_s_own_op(tmp_path, real, storage):
    dtype = np.float16 if real == "float16" else np.float32
    model = graph(
        f"({real}[4,6] x) => ({real}[4,6] y) {{ w = Weight(c, g)   y = Mul(x, w) }}",
        c=codes(4, 6).astype(storage),
        g=grid(dtype(0.125), 0, storage),
    )
    result, x = requant.optimize(model, format="relax"), floats(4, 6).astype(dtype)
    assert "R.dequantize" in result.model.script()
    np.testing.assert_array_equal(run_saved(result, tmp_path, x)[0], run(model, [{"x": x}])[0][0])


@needs_tvm
def test_ties_go_to_even(tmp_path):
    result = requant.optimize(graph(PAIR, g=grid(1, 1, np.int16), opset=21), format="relax", verify=False)
    assert "R.quantize" in result.model.script()
    assert run_saved(result, tmp_path, np.float32([0.5, 1.5, 2.5, -2.5]))[0].tolist() == [0, 2, 2, -2]


@needs_tvm
def test_an_op_that_the_importer_lacks_is_named(capsys):
    model = graph("(float[2, 2] x) => (float y) { a = Pair(x, g)  y = Det(a) }", g=grid(0.1))
    with pytest.raises(requant.InputError, match=r"TVM cannot import.*Det"):
        requant.optimize(model, format="relax")
    assert not capsys.readouterr().out


@needs_tvm
def test_a_wrong_import_fails_verification(monkeypatch):
    from tvm import relax

    monkeypatch.setattr(relax.op, "tanh", relax.op.sigmoid)
    model = graph("(float[9] x) => (float[9] y) { a = Pair(x, g)  t = Tanh(a)  y = Pair(t, g) }", g=grid(0.02, 128))
    with pytest.raises(requant.VerificationError, match="`y` is noise"):
        requant.optimize(model, format="relax")


@needs_tvm
def test_an_ffi_package_that_would_crash_is_refused(monkeypatch):
    monkeypatch.setattr("tvm.__version__", "0.27.0")
    monkeypatch.setattr("tvm_ffi.__version__", "0.1.16")
    with pytest.raises(requant.InputError, match=r"apache-tvm-ffi<0\.1\.15"):
        requant.optimize(graph(PAIR, g=grid(1)), format="relax")


def test_a_missing_back_end_gives_the_install_command(monkeypatch):
    for name in ("tvm", "tvm.relax.frontend.onnx"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(requant.InputError, match=r"install .*apache-tvm"):
        requant.optimize(graph(PAIR, g=grid(1)), format="relax")


@needs_tvm
@pytest.mark.skipif(not SHARED.exists(), reason="needs the real networks")
def test_a_real_network():
    report = requant.optimize(SHARED / "models" / "tf2onnx_mlperf_resnet8_qdq.onnx", format="relax").report
    assert report.verification.status == "passed" and min(report.verification.outputs_db.values()) >= 22
