"""Portable C: it builds cleanly, gives the library's bits, tests itself, and fits a Cortex-M4."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from flat_cases import CASES, build, samples
from graphs import SHARED
from native_cases import LAYERS, block_model, call_c, compiled, exact_sums, layer_model, weights_of, worst_inputs

import requant
from requant.backends.native import firmware, toolchain
from requant.backends.native.library import Library
from requant.backends.native.platforms import host
from requant.backends.native.sources import kernel_files, plain_kernels
from requant.cli import main

pytest.importorskip("ziglang")
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

STRICT = ["-std=c99", "-pedantic", "-O2", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
MODEL, FEED = block_model()
TINY = ["tf2onnx_mlperf_resnet8_qdq", "tf2onnx_mlperf_kws_dscnn_qdq", "ortq_micro_kws_qdq"]


def run_c(result, folder, feed):
    result.save(folder / "m.c")
    subprocess.run(["cc", *STRICT, "-shared", "-fPIC", "m.c", "-lm", "-o", "m.so"], cwd=folder, check=True)
    footprint = result.report.footprint
    outputs = [np.empty(port.shape, port.dtype) for port in footprint.ports if port.role == "output"]
    assert call_c(ctypes.CDLL(str(folder / "m.so")), "m_run", footprint.workspace_bytes, *feed.values(), *outputs) == 0
    return outputs


def self_test(folder):
    subprocess.run(["cc", *STRICT, "m.c", "m_test.c", "-lm", "-o", "test"], cwd=folder, check=True)
    return subprocess.run([folder / "test"]).returncode


def test_it_gives_the_codes_of_the_library(tmp_path):
    result = compiled(MODEL, "c", verify=True)
    assert result.report.verification.runtime == "c"
    (*rounded, shares), (*wants, want) = run_c(result, tmp_path, FEED), Library(compiled(MODEL).model).run(None, FEED)
    assert rounded and all(map(np.array_equal, rounded, wants))
    np.testing.assert_array_max_ulp(shares, want, 16)  # only the library's exponential fuses its multiply-adds


@pytest.mark.parametrize("name", ["first", "grouped", "zero points", "depthwise 5x5", "16 bits", "beyond int32"])
def test_sums_are_exact(tmp_path, name):
    layer, weights = LAYERS[name], weights_of(LAYERS[name], extreme=True)
    x = worst_inputs(layer, weights)[2]
    (got,) = run_c(compiled(layer_model(layer, weights), "c"), tmp_path, {"x": x})
    assert np.array_equal(got, exact_sums(layer, weights, x).astype(np.float32))


@pytest.mark.parametrize("name", list(CASES)[::12])
def test_ops_pass_their_self_test(tmp_path, name):
    model = build(name, "int8")
    compiled(model, "c", samples=samples(model)).save(tmp_path / "m.c")
    assert self_test(tmp_path) == 0


def test_each_kernel_is_found_and_all_of_them_build_without_warnings(tmp_path):
    names = re.findall(r"X\((\w+)\)", kernel_files()["library/names.h"])
    for name in names:
        defined = subprocess.run(["cc", "-E", "-P", "-"], input=plain_kernels({name}), text=True, capture_output=True)
        assert f" rq_{name}(" in defined.stdout
    uses = ", ".join(f"(void (*)(void))rq_{name}" for name in names)
    (tmp_path / "all.c").write_text(f"{plain_kernels(set(names))}\nvoid (*const all[])(void) = {{{uses}}};\n")
    subprocess.run(["cc", *STRICT, "-c", "all.c"], cwd=tmp_path, check=True)
    toolchain.run_compiler([*toolchain.zig_command(host()), "-ffreestanding", *STRICT, "-c", "all.c"], tmp_path)


def test_the_self_test_notices_a_wrong_scale(tmp_path):
    compiled(MODEL, "c").save(source := tmp_path / "m.c")
    assert self_test(tmp_path) == 0
    assert ".factors = {3.0e-02f}" in source.read_text()
    source.write_text(source.read_text().replace(".factors = {3.0e-02f}", ".factors = {3.1e-02f}"))
    assert self_test(tmp_path) == 1


@pytest.mark.parametrize(("has_cc", "runtime"), [(True, "c"), (False, "interpreter")])
def test_it_needs_no_extra(tmp_path, monkeypatch, has_cc, runtime):
    wanted = compiled(MODEL, "c").model
    monkeypatch.setattr(toolchain, "has_zig", lambda: False)
    monkeypatch.setattr(firmware, "has_host_compiler", lambda: has_cc)
    result = compiled(MODEL, "c", verify=True)
    assert (result.report.verification.runtime, result.model) == (runtime, wanted)
    result.save(tmp_path / "m.c")
    assert self_test(tmp_path) == 0


def test_the_summary_gives_flash_ram_and_scales(tmp_path, capsys):
    onnx.save(MODEL, tmp_path / "model.onnx")
    assert main(["optimize", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "m.c")]) == 0
    summary = capsys.readouterr().out
    assert re.search(r"flash .* of constants.*\nRAM .* of workspace", summary)
    assert re.search(r"input +x +float32\[1, 3, 20, 20\] +0.03 +120", summary)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.c", "m.h", "m_test.c", "model.onnx"]


def tiny_model(name):
    if not (path := SHARED / "models" / f"{name}.onnx").exists():
        pytest.skip("needs the shared models")
    (port,) = (model := onnx.load(path)).graph.input
    return model, {port.name: [dim.dim_value or 1 for dim in port.type.tensor_type.shape.dim]}


@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs qemu-system-arm")
@pytest.mark.parametrize("name", ["block", *TINY])
def test_it_runs_on_a_cortex_m4(tmp_path, tmp_path_factory, name):
    model, shapes = (MODEL, {}) if name == "block" else tiny_model(name)
    compiled(model, "c", input_shapes=shapes).save(tmp_path / "m.c")
    board = [str(Path(__file__).with_name(f"cortex_m4.{suffix}")) for suffix in ("c", "ld")]
    flags = "-target thumb-freestanding-eabihf -mcpu=cortex_m4+vfp4d16sp -ffreestanding -Os -I. -DNO_MAIN".split()
    cache = tmp_path_factory.getbasetemp() / "cortex-m4"
    command = [
        toolchain.zig_command(host())[0],
        "cc",
        *flags,
        "m.c",
        "m_test.c",
        board[0],
        "-T",
        board[1],
        "-o",
        "m.elf",
    ]
    subprocess.run(command, cwd=tmp_path, env={"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}, check=True)
    machine = "-M mps2-an386 -display none -monitor none -serial none -nic none -semihosting -kernel m.elf".split()
    assert subprocess.run(["qemu-system-arm", *machine], cwd=tmp_path, timeout=300, capture_output=True).returncode == 0


@pytest.mark.parametrize("name", TINY)
def test_it_needs_no_more_ram_than_tflite_micro_s_arena(name):
    pytest.importorskip("tflite_micro")
    from requant.backends.tflite.runtimes import tflite_micro

    model, shapes = tiny_model(name)
    options = {"input_shapes": shapes, "integer_io": True, "verify": False}
    footprint = requant.optimize(model, format="c", **options).report.footprint
    ours = footprint.workspace_bytes + sum(int(np.prod(port.shape)) for port in footprint.ports)
    flat, feed = (
        requant.optimize(model, "tflite-micro", "tflite", **options).model,
        [np.zeros(*shapes.values(), np.int8)],
    )
    assert tflite_micro.run(flat, [feed], 1, 4 * ours)
    with pytest.raises(requant.RequantError):
        tflite_micro.run(flat, [feed], 1, ours)
