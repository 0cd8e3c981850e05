"""`--target ort-native`, as an application uses it: from the saved files, in its own session."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attention
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from graphs import codes, floats, graph, grid, ops, run
from native_cases import block_model as conv_model
from transformer_cases import block_model, dynamic_constants, dynamic_layer, encoder, sentences

import requant
from requant.backends.native.sources import kernel_files
from requant.cli import main
from requant.execution.metrics import sqnr_db

pytest.importorskip("ziglang")


def saved(model, path, **options):
    result = requant.optimize(model, target="ort-native", **options)
    result.save(path)
    return result


def session(path, *libraries, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for library in libraries or [path.with_suffix(".kernels.so")]:
        options.register_custom_ops_library(str(library))
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def kinds(path):
    return {re.sub(r"\d+_needs.*", "", op): count for op, count in ops(onnx.load(path)).items()}


def regions(path):
    return sum(node.domain.startswith("requant.") for node in onnx.load(path).graph.node)


def closeness(model, path, feeds):
    loaded = session(path)
    pairs = [
        pair
        for feed, wants in zip(feeds, run(model, feeds), strict=True)
        for pair in zip(wants, loaded.run(None, feed), strict=True)
    ]
    assert all((want.shape, want.dtype) == (got.shape, got.dtype) for want, got in pairs)
    return min(sqnr_db([want], [got]) for want, got in pairs)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    path = tmp_path_factory.mktemp("embedder") / "m.onnx"
    report = saved(encoder(), path).report
    assert report.verification.passed and sum(layer.integer for layer in report.layers) == 5
    return path


def test_an_encoder_is_one_op_that_takes_any_size(embedder):
    assert kinds(embedder) == {"Region": 1}
    assert closeness(encoder(), embedder, [sentences(*sizes) for sizes in ((1, 1), (3, 7), (2, 160))]) > 40
    loaded = session(embedder)
    assert [port.shape for port in (loaded.get_inputs()[0], *loaded.get_outputs())] == [
        ["batch_size", "sequence_length"],
        ["batch_size", "sequence_length", 32],
    ]
    assert [loaded.run(None, sentences(*sizes))[0].shape for sizes in ((0, 3), (2, 0))] == [(0, 3, 32), (2, 0, 32)]


def test_threads_and_concurrent_runs_give_the_same_bits(embedder):
    feeds, alone, shared = (
        [sentences(9, 20 * n) for n in range(1, 9)] * 4,
        session(embedder),
        session(embedder, threads=3),
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: shared.run(None, feed)[0], feeds))
    assert all(np.array_equal(got, alone.run(None, feed)[0]) for feed, got in zip(feeds, results, strict=True))


def test_bad_inputs_are_errors_of_the_run(embedder):
    loaded, feed = session(embedder), sentences(2, 5)
    for change, cause in (
        ({"input_ids": feed["input_ids"] + 8}, "index that is out of range"),
        ({"attention_mask": feed["attention_mask"][:, :4]}, "sizes of the inputs do not fit"),
        (sentences(1, 161), "sizes of the inputs do not fit"),
    ):
        with pytest.raises(Exception, match=cause):
            loaded.run(None, feed | change)
    assert loaded.run(None, feed)[0].shape == (2, 5, 32)


def test_a_library_serves_only_its_own_model_and_two_can_be_registered(embedder, tmp_path):
    saved(block_model(), other := tmp_path / "other.onnx", verify=False)
    own, foreign = (path.with_suffix(".kernels.so") for path in (embedder, other))
    with pytest.raises(Exception, match="needs_the_kernels_library_that_was_written_with_this_model"):
        session(embedder, foreign)
    assert session(embedder, foreign, own).run(None, sentences(1, 2))[0].shape == (1, 2, 32)
    assert session(other, foreign, own).run(None, {"x": floats(3, 192)})[0].shape == (3, 75)


@pytest.mark.parametrize("kind", ["dynamic", "blocks"])
def test_weights_that_are_made_on_demand_are_verified(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("requant.program.builder._LAZY_FROM", 1)
    model, feed = (encoder(), sentences(2, 5)) if kind == "dynamic" else (block_model(), {"x": floats(3, 192)})
    assert saved(model, path := tmp_path / "m.onnx").report.verification.passed
    assert regions(path) == 1 and closeness(model, path, [feed]) > 40


BETWEEN = {
    "an op that has no kernel": ("m = Hardmax(p)", {"Hardmax": 1}),
    "a size that depends on the data": ("t = Greater(x0, zero)   m = Compress<axis=0>(p, t)", {"Compress": 1}),
    "a slower kernel": (
        "u = Unsqueeze(p, middle)   e = Mul(u, ramp)   s = Sin(e)   m = ReduceMean<keepdims=0>(s, middle)",
        {"Sin": 1},
    ),
    "control flow": (
        """s = ReduceSum<keepdims=0>(p)   t = Greater(s, zero)
        m = If<then_branch = one () => (float[n,64] r) { r = Relu(p) },
               else_branch = two () => (float[n,64] g) { g = Neg(p) }>(t)""",
        {"If": 1},
    ),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_is_not_native_stays_between_two_regions(name, tmp_path):
    nodes, left = BETWEEN[name]
    model = graph(
        f"""(float[n,64] x) => (float[?,8] y) {{ x0 = Gather<axis=1>(x, first)
            {dynamic_layer("a", "x", "p")}   {nodes}   {dynamic_layer("b", "m", "y")} }}""",
        zero=0.0, first=0, middle=[1], ramp=floats(64, 1, spread=0.1),
        **dynamic_constants("a", 64, 64), **dynamic_constants("b", 64, 8),
    )  # fmt: skip
    report = saved(model, path := tmp_path / "m.onnx").report
    assert report.verification.passed and all(layer.integer for layer in report.layers)
    assert regions(path) == 2 and left.items() <= kinds(path).items()
    assert closeness(model, path, [{"x": floats(n, 64, seed=n)} for n in (3, 4, 40)]) > 60


def test_a_layer_in_a_body_keeps_the_runtimes_integer_kernel(tmp_path):
    branches = f"""then_branch = one () => (float[n,8] r) {{ {dynamic_layer("a", "x", "r")} }},
        else_branch = two () => (float[n,8] g) {{ g = Neg(x) }}"""
    model = graph(
        f"(float[n,8] x, bool t) => (float[n,8] y) {{ y = If<{branches}>(t) }}", **dynamic_constants("a", 8, 8)
    )
    saved(model, path := tmp_path / "m.onnx")
    assert not regions(path) and b"MatMulInteger" in path.read_bytes()
    assert closeness(model, path, [{"x": floats(3, 8), "t": np.array(True)}]) > 100


def test_codes_cross_the_border_of_a_region(tmp_path):
    model, feed = conv_model()
    report = saved(model, path := tmp_path / "m.onnx").report
    ports = {value.name: value.type.tensor_type.elem_type for value in onnx.load(path).graph.value_info}
    (region,) = (node for node in onnx.load(path).graph.node if node.domain.startswith("requant."))
    assert (
        report.verification.passed and "Conv" not in kinds(path) and ports[region.output[0]] == onnx.TensorProto.UINT8
    )
    assert closeness(model, path, [feed]) > 30


def test_a_decoder_without_integer_products_is_left_to_the_runtime(tmp_path):
    saved(model := attention.attention(), path := tmp_path / "m.onnx")
    assert not regions(path) and closeness(model, path, [attention.step(5, 2)]) > 60


def test_exact_writes_no_region_but_still_a_library(tmp_path):
    saved(encoder(), path := tmp_path / "m.onnx", exact=True)
    assert not regions(path) and closeness(encoder(), path, [sentences(2, 5)]) > 60


def test_a_layer_that_is_kept_in_float_is_not_called_integer(tmp_path):
    model = graph(
        """(float[n,16] x) => (float[n,16] y) { a = Pair(x, g)   w = Weight(c, gw)   [first] p = MatMul(a, w)
            b = Pair(p, g)   [second] y = MatMul(b, w) }""",
        g=grid(0.03, 120), c=codes(16, 16), gw=grid(0.004, 0, np.int8),
    )  # fmt: skip
    report = saved(model, path := tmp_path / "m.onnx", keep_float=["second"]).report
    assert {layer.node: layer.integer for layer in report.layers} == {"first": True, "second": False}
    assert regions(path) == 1 and closeness(model, path, [{"x": floats(5, 16)}]) > 40


@pytest.mark.falls_back
def test_a_wrong_kernel_is_caught_and_its_layer_stays_with_the_runtime(tmp_path, monkeypatch):
    from requant.backends.native.plan import layers

    right = layers._channel_fields
    monkeypatch.setattr(layers, "_channel_fields", lambda *given: (f := right(*given)) | {"scales": f["scales"] * 1.1})
    model = graph(
        f"(float[n,8] x) => (float[n,8] y) {{ {dynamic_layer('a', 'x', 'y')} }}", **dynamic_constants("a", 8, 8)
    )
    report = saved(model, path := tmp_path / "m.onnx").report
    assert "fell-back" in {finding.code for finding in report.findings}
    assert not regions(path) and closeness(model, path, [{"x": floats(5, 8)}]) > 100


def test_the_same_input_gives_the_same_bytes(embedder, tmp_path):
    saved(encoder(), again := tmp_path / "m.onnx", verify=False)
    assert all(
        again.with_suffix(end).read_bytes() == embedder.with_suffix(end).read_bytes()
        for end in (".onnx", ".kernels.so")
    )


def test_a_foreign_file_under_the_librarys_name_is_kept(tmp_path):
    (foreign := tmp_path / "m.kernels.so").write_text("mine")
    with pytest.raises(requant.InputError, match="requant did not write"):
        saved(block_model(), tmp_path / "m.onnx", verify=False)
    assert foreign.read_text() == "mine" and [path.name for path in tmp_path.iterdir()] == [foreign.name]


def test_a_target_file_builds_for_another_system(tmp_path):
    (target := tmp_path / "arm.toml").write_text('extends = "ort-native"\nplatform = "linux-arm64"\n')
    result = requant.optimize(block_model(), target=str(target))
    result.save(tmp_path / "m.onnx")
    assert (tmp_path / "m.kernels.so").read_bytes()[18] == 183  # the ELF number of Arm64
    assert any("built but not run" in note for note in result.report.verification.notes)


def test_commands_take_the_library_for_the_pair_and_never_load_one_unasked(embedder, tmp_path, capsys):
    onnx.save(encoder(), original := tmp_path / "original.onnx")
    library = embedder.with_suffix(".kernels.so")
    assert requant.verify(original, library)
    assert main(["bench", str(original), str(library), "--seconds", "0.05"]) == 0
    capsys.readouterr()
    for command in (
        ["bench", embedder],
        ["verify", original, embedder],
        ["optimize", embedder, "-o", tmp_path / "x.onnx"],
    ):
        assert main(list(map(str, command))) == 2
        assert "m.kernels.so" in capsys.readouterr().err


def test_a_folder_gets_a_library_beside_each_model(tmp_path):
    (source := tmp_path / "repository" / "onnx").mkdir(parents=True)
    onnx.save(block_model(), source / "model.onnx")
    assert main(["optimize", str(source.parent), "-o", str(tmp_path / "fast"), "--target", "ort-native"]) == 0
    assert closeness(block_model(), tmp_path / "fast/onnx/model.onnx", [{"x": floats(3, 192)}]) > 100


def test_the_declarations_are_those_of_onnx_runtimes_own_header(tmp_path):
    """The wheel has no header. `.ci/run` takes conda-forge's, where it can."""
    if not (folder := os.environ.get("ONNXRUNTIME_INCLUDE")):
        pytest.skip("needs ONNXRUNTIME_INCLUDE, the folder of onnxruntime_c_api.h")
    own = kernel_files()["library/ort_api.h"]
    fields = re.findall(r"(?:\(\*|ort_function )([A-Z]\w+)", own[own.index("struct ort_op {") :])
    checks = [
        f"offsetof(OrtApi, {name}) == {place} * sizeof(void *)" for place, name in re.findall(r"X\((\d+), (\w+)", own)
    ]
    checks += [f"offsetof(OrtCustomOp, {name}) == offsetof(ort_op, {name})" for name in fields]
    assert len(checks) > 30
    (tmp_path / "own.h").write_text(own.replace("ORT_FAIL", "OWN_FAIL").replace("ORT_INVALID", "OWN_INVALID"))
    lines = ['#include "onnxruntime_c_api.h"', '#include "own.h"', *(f'_Static_assert({each}, "");' for each in checks)]
    lines += ['_Static_assert(+ORT_FAIL == +OWN_FAIL && +ORT_INVALID_ARGUMENT == +OWN_INVALID_ARGUMENT, "");']
    (tmp_path / "check.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", "-I", Path(folder), "check.c"], cwd=tmp_path, check=True)
