"""A library as its users meet it: from Python, from C, in the other commands, and for other systems."""

import ctypes
import gc
import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from graphs import floats, graph, run
from native_cases import block_model, call_c, compiled

import requant
from requant.backends.native.description import read_description
from requant.backends.native.library import Library
from requant.backends.native.platforms import Platform, host
from requant.cli import main

pytest.importorskip("ziglang")

MODEL, FEED = block_model()
SUFFIX = host().suffix
HOSTILE = ['*/ int x = "\\\n#error ??/', "int", "workspace", "9 lives", "é", "a.b", "a_b", "NULL"]


@pytest.fixture(scope="module")
def result():
    return compiled(MODEL, verify=True)


@pytest.fixture
def saved(result, tmp_path):
    result.save(path := tmp_path / f"net{SUFFIX}")
    return path


def defined(header, name):
    return int(re.search(rf"#define {name} (\d+)", header.read_text())[1])


def test_it_runs_like_a_session(saved):
    library, wanted = requant.load(saved), run(MODEL, [FEED])[0]
    assert [(x.name, x.shape, x.type) for x in library.get_inputs()] == [("x", [1, 3, 20, 20], "tensor(float)")]
    assert [x.name for x in library.get_outputs()] == ["y", "z"]
    y, z = library.run(None, FEED)
    assert np.abs(y - wanted[0]).max() < 0.1 and z.shape == wanted[1].shape
    assert np.array_equal(library.run(["z"], FEED)[0], z)
    frozen = np.frombuffer(FEED["x"].tobytes(), np.float32).reshape(FEED["x"].shape)
    for same in (np.asfortranarray(FEED["x"]), FEED["x"].tolist(), frozen):
        assert np.array_equal(library.run(None, {"x": same})[0], y)


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (None, {}, "`x` is missing"),
        (None, {"image": FEED["x"]}, "unknown input `image`"),
        (None, FEED | {"more": 1}, "unknown input `more`"),
        (None, {"x": FEED["x"].astype(np.float64)}, "is float64, and must be float32"),
        (None, {"x": FEED["x"].astype(">f4")}, "must be float32"),
        (None, {"x": FEED["x"][0]}, r"shape \[3, 20, 20\], and must have \[1, 3, 20, 20\]"),
        (None, {"x": "text"}, "no array of float32"),
        (["logits"], FEED, "unknown output `logits`"),
    ],
)
def test_a_wrong_feed_is_a_clear_error(saved, names, feed, words):
    with pytest.raises(requant.InputError, match=words):
        requant.load(saved).run(names, feed)


def test_a_wrong_file_is_a_clear_error(saved):
    content = saved.read_bytes()
    newer = content.replace(b'"format_version": 1', b'"format_version": 7')
    cases = {b"": "empty", content[: len(content) // 2]: "cut short|cannot load", newer: "format 7"}
    for damaged, words in (cases | {MODEL.SerializeToString(): "not a library"}).items():
        saved.write_bytes(damaged)
        with pytest.raises(requant.InputError, match=words):
            requant.load(saved)
    with pytest.raises(requant.InputError, match="No such file"):
        requant.load(saved.with_name("absent.so"))


def test_a_description_of_format_1_is_read():
    stored = (
        b'\0requant native library\0{"format_version": 1, "platform": "linux-arm64", "inputs": [{"name": "x", '
        b'"is_input": true, "dtype_name": "uint8", "shape": [1, 4], "scale": 0.5, "zero_point": 3}], "outputs": [], '
        b'"workspace_bytes": 128, "helper_bytes": 64, "step_count": 2, "description": "", '
        b'"custom_metadata_map": {"a": "b"}}\0'
    )
    found = read_description(stored, "m.so")
    assert (found.platform, found.workspace_bytes, found.custom_metadata_map) == ("linux-arm64", 128, {"a": "b"})
    assert [(x.name, x.type, x.shape, x.scale, x.zero_point) for x in found.inputs] == [
        ("x", "tensor(uint8)", [1, 4], 0.5, 3)
    ]


def test_a_file_that_was_replaced_is_loaded_anew(tmp_path):
    libraries = []
    for op in ("Neg", "Abs"):
        compiled(graph(f"(float[1] x) => (float[1] y) {{ y = {op}(x) }}")).save(path := tmp_path / f"m{SUFFIX}")
        libraries.append(requant.load(path))
    assert [each.run(None, {"x": [2.0]})[0].item() for each in libraries] == [-2, 2]


def test_threads_give_the_same_bits_and_end_with_the_library():
    model, feed = block_model(width=96, side=48)
    result, before = compiled(model), threading.active_count()
    assert any(step.threaded for step in result.artifact.plan.steps)
    wanted = Library(result.model).run(None, feed)
    library = Library(result.model, threads=3)
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(library.run, [None] * 30, [feed] * 30))
    assert all(np.array_equal(a, b) for got in runs for a, b in zip(got, wanted, strict=True))
    del library
    gc.collect()
    assert threading.active_count() <= before


def test_the_header_s_function_gives_the_same_and_checks_its_pointers(saved):
    wanted, library = requant.load(saved).run(None, FEED), ctypes.CDLL(str(saved))
    got, size = list(map(np.empty_like, wanted)), defined(saved.with_suffix(".h"), "NET_WORKSPACE_BYTES")
    assert call_c(library, "net_run", size, FEED["x"], *got) == 0
    assert all(map(np.array_equal, got, wanted))
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (FEED["x"], *got)]
    assert library.net_run(ctypes.c_void_p(8), *pointers) == library.net_run(None, *pointers) == 1
    assert library.net_run(ctypes.c_void_p(64), None, *pointers[1:]) == 1


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("format", "suffix"), [("native", SUFFIX), ("c", ".c")])
def test_names_stay_text_in_c(tmp_path, format, suffix):
    names = [f"n{number}" for number in range(len(HOSTILE))]
    model = graph(
        f"({', '.join(f'float[2] {name}' for name in names)}) => (float[2] y) {{ y = Sum({', '.join(names)}) }}"
    )
    for position, name in enumerate(HOSTILE):
        model.graph.input[position].name = model.graph.node[0].input[position] = name
    model.graph.node[0].name = model.doc_string = HOSTILE[0]
    compiled(model, format).save(path := tmp_path / f"2 odd-name{suffix}")
    inputs = ", ".join("x" for _ in HOSTILE)
    (tmp_path / "main.c").write_text(
        f"""#include "2 odd-name.h"
        static _Alignas(64) char memory[MODEL_2_ODD_NAME_WORKSPACE_BYTES];
        static float x[2] = {{1, 2}}, y[2];
        int main(void) {{ return model_2_odd_name_run(memory, {inputs}, y) || y[1] != 16; }}"""
    )
    flags = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["cc", *flags, "main.c", path, "-lm", "-o", "main"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "main"], check=True)
    if format == "native":
        assert [port.name for port in requant.load(path).get_inputs()] == HOSTILE


def test_the_same_input_gives_the_same_bytes_and_metadata_survives():
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.helper.set_model_props(model, {"labels": "cat, dog"})
    first, second = (compiled(model).model for _ in range(2))
    assert first == second and read_description(first, "").custom_metadata_map == {"labels": "cat, dog"}


def test_a_library_and_c_share_a_header_only_if_it_serves_both(tmp_path):
    model = block_model()[0]
    library, source = compiled(model), compiled(model, "c")
    for first, second in (((library, "a.so"), (source, "a.c")), ((source, "b.c"), (library, "b.so"))):
        for result, name in (first, second):
            result.save(path := tmp_path / name)
        header = path.with_suffix(".h").read_text()
        assert f"_WORKSPACE_BYTES {library.report.footprint.workspace_bytes}" in header and "_run_team" in header
    with pytest.raises(requant.InputError, match=r"a\.so needs .*a\.h as it is"):
        compiled(block_model(side=24)[0], "c").save(tmp_path / "a.c")


def test_a_library_can_enter_a_race(tmp_path):
    model = block_model()[0]
    compiled(model).save(tmp_path / "own.so")
    race = requant.race(model, runtimes=["onnxruntime"], seconds=0, libraries=[tmp_path / "own.so"]).race
    assert [(each.status, each.runs > 1) for each in race.contenders if each.file == "own.so"] == [("right", True)]


def test_a_header_of_the_user_s_own_is_not_overwritten(result, saved):
    result.save(saved)
    saved.unlink()
    saved.with_suffix(".h").write_text("int mine;")
    with pytest.raises(requant.InputError, match="which requant did not write"):
        result.save(saved)
    assert [path.read_text() for path in saved.parent.iterdir()] == ["int mine;"]


MARKS = {"linux": b"\x7fELF", "macos": b"\xcf\xfa\xed\xfe", "windows": b"MZ"}
OTHERS = [Platform(system, cpu) for system in MARKS for cpu in ("x86-64", "arm64") if (system, cpu) != host()]


@pytest.mark.parametrize("platform", OTHERS, ids=lambda platform: platform.name)
def test_a_library_for_another_system_is_built_and_verified_by_its_twin(tmp_path, platform):
    result = compiled(MODEL, target=platform.name, verify=True)
    assert any("built but not run" in note for note in result.report.verification.notes)
    result.save(path := tmp_path / f"net{platform.suffix}")
    assert path.read_bytes().startswith(MARKS[platform.system]) and b"net_run" in path.read_bytes()
    assert path.with_suffix(".lib").exists() == (platform.system == "windows")
    assert result.model == compiled(MODEL, target=platform.name).model
    with pytest.raises(requant.InputError, match=f"built for {platform.name}, and this machine is {host().name}"):
        requant.load(path)
    with pytest.raises(requant.InputError, match="is named as a library for"):
        result.save(tmp_path / ("net.so" if platform.system != "linux" else "net.dll"))


def test_the_commands_take_a_library(tmp_path, capsys):
    onnx.save(MODEL, model := tmp_path / "model.onnx")
    np.savez(samples := tmp_path / "samples.npz", x=floats(4, *FEED["x"].shape))
    library, report = tmp_path / f"m{SUFFIX}", tmp_path / "report.json"

    def command(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    summary = command("optimize", model, "-o", library, "--report", report, "--integer-io", "--outputs", "y")
    assert "m.so: native" in summary and "of workspace" in summary and "\nspeed " in summary
    assert ["conv_u8", "look_up"] in [step["kernels"] for step in json.loads(report.read_text())["steps"]]
    assert "M_X_ZERO_POINT (120)" in library.with_suffix(".h").read_text()
    command("optimize", model, "-o", library, "--report", page := tmp_path / "report.html")
    assert "Time by layer" in page.read_text()
    record = json.loads(re.search('id="record">(.*?)</script>', page.read_text())[1])
    assert record["before"]["evidence"] == "runtime"  # its layers are counted where it is timed
    assert sum(step["seconds"] for step in record["steps"]) == pytest.approx(record["after"]["seconds"])
    assert "verification passed" in command("verify", model, library)
    assert "native" in command("bench", model, library, "--seconds", 0)
    assert "native" in command("eval", model, library, "--samples", samples)
    race = requant.race(model, runtimes=["native"], seconds=0, output=tmp_path / "won").race
    assert requant.load(race.winner.path).run(None, FEED)[0].shape == (1, 24, 10, 10)


def test_loading_imports_no_compiler(saved):
    code = f"import requant, sys; requant.load({str(saved)!r}); assert not {{'onnx', 'onnxruntime'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_zig_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(requant.InputError, match="`native` extra"):
        compiled(MODEL)
