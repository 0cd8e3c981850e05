import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from graphs import SHARED, codes, floats, graph, grid, runs_on_integers

import requant
from requant.cli import main
from requant.execution import segments, stepper
from requant.frontend.load import load
from requant.passes.legalize import bias

LAYERS = "".join(f"w{n} = Weight(c, gw)   p{n} = Conv(a{n}, w{n}, b)   a{n + 1} = Pair(p{n}, g)   " for n in range(3))


@pytest.fixture
def model_path(tmp_path):
    model = graph(
        f"(float[1,4,6,6] x) => (float[1,4,6,6] a3) {{ a0 = Pair(x, g)   {LAYERS} }}",
        g=grid(0.03, 0, np.int8), gw=grid(0.01, 0, np.int8), c=codes(4, 4, 1, 1), b=floats(4),
    )  # fmt: skip
    for number, node in enumerate(node for node in model.graph.node if node.op_type == "Conv"):
        node.name = f"conv{number}"
    onnx.save(model, path := tmp_path / "model.onnx")
    return path


def test_optimize_writes_a_verified_model(model_path, tmp_path):
    assert main(["optimize", str(model_path), "-o", str(tmp_path / "out.onnx")]) == 0
    assert runs_on_integers(onnx.load(tmp_path / "out.onnx"))


def test_a_faulty_rewrite_exits_1_names_the_node_and_writes_nothing(model_path, tmp_path, monkeypatch, capsys):
    right = bias.set_bias
    monkeypatch.setattr(
        bias, "set_bias", lambda edit, layer, new: right(edit, layer, new.values() + 0.1 * (layer.name == "conv1"))
    )
    (output := tmp_path / "out.onnx").write_bytes(b"earlier")
    assert main(["optimize", str(model_path), "-o", str(output)]) == 1
    assert "`conv1` is wrong" in " ".join(capsys.readouterr().err.split())
    assert output.read_bytes() == b"earlier"


@pytest.mark.parametrize("exact", [False, True])
def test_a_large_reference_runs_in_segments_with_the_same_outcome(model_path, monkeypatch, exact):
    whole = requant.optimize(model_path, exact=exact).report.verification
    monkeypatch.setattr(stepper, "_WHOLE_MODEL_LIMIT", 0)
    monkeypatch.setattr(segments, "_MOST_NODES", 2)
    parts = requant.optimize(model_path, exact=exact).report.verification
    assert parts.passed and parts.outputs_db == whole.outputs_db


def test_no_layer_runs_in_two_segments(model_path, monkeypatch):
    monkeypatch.setattr(segments, "_MOST_NODES", 2)
    model = load(model_path)
    parts = segments.plan(model, model.graph.outputs)
    layers = [[node.name for node in part.nodes if node.op_type == "Conv"] for part in parts]
    assert [names for names in layers if names] == [["conv0"], ["conv1"], ["conv2"]]


def test_exact_lists_what_it_refused(model_path):
    report = requant.optimize(model_path, exact=True).report
    assert {(rewrite.name, rewrite.fidelity) for rewrite in report.withheld} == {("bias-to-int32", "bounded")}


def test_the_demo_reaches_integer_kernels(capsys):
    assert main(["demo"]) == 0
    rows = {line.split("  ")[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "0 of 8" in rows["before, in ONNX Runtime"] and "8 of 8" in rows["after, in ONNX Runtime"]
    assert not find_spec("ziglang") or "8 of 8" in rows["after, as a native library"]


def test_help_does_not_import_onnx():
    script = "import sys; from requant.cli import main; main(['--help']); sys.exit('onnx' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "optimize" in done.stdout


@pytest.mark.parametrize("path", sorted(SHARED.glob("models/*.onnx")), ids=lambda path: path.stem)
def test_real_networks_verify_and_run_as_the_report_says(path):
    result = requant.optimize(onnx.load(path))
    assert result.report.verification.status == "passed"
    assert runs_on_integers(result.model) == all(layer.integer for layer in result.report.layers)
