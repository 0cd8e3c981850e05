"""What a target file's keys select, and which of them change nothing."""

import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid, largest_error, ops, optimized, rewrites

import requant
from requant.backends.registry import load_backend
from requant.cli import main


def model():
    text = """(float[2,3,4] x) => (float[2,3] y) {
        a = Pair(x, g)   w = Weight<axis = 2>(k, h)   m = MatMul(a, w)   p = Pair(m, g)
        r = ReduceMax<keepdims = 0>(p, last)   y = Pair(r, g) }"""
    scales = grid(np.linspace(0.002, 0.01, 5), 0, np.int8)
    return graph(text, g=grid(0.03, 128), h=scales, k=codes(2, 4, 5), last=[2])


def target(folder, text):
    (folder / "chip.toml").write_text(text)
    return str(folder / "chip.toml")


@pytest.mark.parametrize("base", ["generic", "qnn", "ort-x86", "openvino"])
@pytest.mark.parametrize(
    "line", ['caveat = "Untried"', 'description = "Ours"', 'runtime = "onnxruntime"', 'runtime = "qnn"']
)
def test_descriptive_keys_never_change_the_output(tmp_path, base, line):
    plain, described = (
        requant.optimize(model(), target=name, allow=["all"], verify=False).model
        for name in (base, target(tmp_path, f'extends = "{base}"\n{line}'))
    )
    assert described == plain


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        ('kernels = "onnxruntime"', "OnnxRuntime"),
        ('extends = "ort-x86"\nkernels = "qdq"', "Backend"),
        ('extends = "qnn"\nkernels = "qdq"', "Qnn"),
        ('extends = "onnx-integer"\nkernels = "onnxruntime"', "QOperator"),
        ('runtime = "qnn"\nactivation_types = ["uint8"]', "Qnn"),
        ('extends = "qnn"\nbackend = "qdq"', "Backend"),
    ],
)
def test_files_without_a_backend_key_derive_one(tmp_path, text, backend):
    assert type(load_backend(target(tmp_path, text))).__name__ == backend


def test_a_vendors_pass_runs_for_any_file_with_its_key(tmp_path):
    text = (
        "(float[1,4,6,6] x) => (float[1,4,6,6] y) { a = Pair(x, g)  w = Weight(k, h)  c = Conv(a, w)  y = Pair(c, g) }"
    )
    ties = graph(text, g=grid(1 / 16, 128), h=grid(1 / 8, 0, np.int8), k=codes(4, 4, 1, 1, low=-5, high=5))
    _, report = optimized(ties, target=target(tmp_path, 'extends = "generic"\nties = "up"'))
    assert rewrites(report)["ties-to-even"] == 1


def test_a_layers_status_is_the_writers_in_every_command(tmp_path, capsys):
    pytest.importorskip("ai_edge_litert")
    text = """(float[1,4,6,6] x) => (float[1,4,6,6] y) {
        a = Pair(x, g)   [norm] n = InstanceNormalization(a, one, one)   p = Pair(n, h)
        w = Weight(k, h)   [conv] c = Conv(p, w)   y = Pair(c, g) }"""
    one, grids = np.ones(4), {"g": grid(1, 0, np.int8), "h": grid(1 / 32, 0, np.int8)}
    source = graph(text, one=one, k=codes(4, 4, 1, 1), **grids)
    written = requant.optimize(source, format="tflite").report
    seen = requant.inspect(source, target="tflite")
    assert [(layer.node, layer.integer) for layer in seen.layers] == [("conv", True)]
    assert [(layer.node, layer.integer) for layer in written.layers] == [("conv", True)]
    assert "norm" in {finding.node for finding in written.findings if finding.code == "stays-float"}
    onnx.save(source, tmp_path / "m.onnx")
    main(["explain", str(tmp_path / "m.onnx"), "norm", "--target", "tflite"])
    assert "runs on integers" not in " ".join(capsys.readouterr().out.split())


def test_one_row_puts_mish_on_integers():
    source = graph(
        "(float[2,8] x) => (float[2,8] y) { a = Pair(x, g)  m = Mish(a)  y = Pair(m, g) }", g=grid(0.03, 128)
    )
    result, report = optimized(source, format="integer")
    assert "Mish" not in ops(result) and rewrites(report)["lookup-table"] == 1
    assert largest_error(source, result) == 0
