"""The kernels under sanitizers and on emulated CPUs. Each must give the bits that this machine's plain path gives."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import transformer_cases as transformers
from flat_cases import CASES, build
from graphs import feeds, floats
from native_cases import (
    LAYERS,
    block_model,
    compiled,
    free_layer_model,
    layer_model,
    on_each_path,
    rounded_layer_model,
    weights_of,
    worst_inputs,
)

from requant.backends.native import linking, toolchain
from requant.backends.native.library import Library
from requant.backends.native.platforms import PATHS, Platform, host
from requant.backends.native.sources import kernel_files

pytest.importorskip("ziglang")
pytestmark = pytest.mark.skipif(
    host().name != "linux-x86-64" or not shutil.which("gcc"), reason="needs gcc on x86 Linux"
)

HARNESS = Path(__file__).with_name("harness.c")
ARM = Platform("linux", "arm64")
ARM_LIBC = Path("/usr/aarch64-linux-gnu")
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-pass-failed"]
SANITIZERS = ["-O1", "-fsanitize=undefined", "-fsanitize-trap=undefined", "-Xclang", "-fsanitize=address"]


def cases(every_op=0):
    """Models, each with a feed. With `every_op`, also each so many-th of the ops."""
    for position, layer in enumerate(LAYERS.values()):
        weights = weights_of(layer, extreme=True)
        yield layer_model(layer, weights), {"x": worst_inputs(layer, weights)[2]}
        yield rounded_layer_model(layer, leaky=position % 2), {"x": worst_inputs(layer, weights)[1]}
    for name in ("first", "winograd", "depthwise, flat and strided", "16 bits"):
        layer, weights = LAYERS[name], weights_of(LAYERS[name], extreme=False)
        yield free_layer_model(layer, weights), {"x": worst_inputs(layer._replace(size=(7, 41)), weights)[1]}
    for name in ("a row for each query", "kept, then biased", "quantized keys", "quantized throughout"):
        case = transformers.ATTENTIONS[name]
        yield transformers.attention_model(case), transformers.attention_feed(case, 2, 35, 51)
    yield transformers.encoder(), transformers.sentences(3, 150)
    yield transformers.dynamic_conv(), {"x": floats(2, 6, 50)}
    yield transformers.block_model(zeros=True), {"x": floats(13, 192)}
    yield block_model()
    yield block_model(width=70, side=14)
    for position, name in enumerate(list(CASES)[::every_op] if every_op else ()):
        yield (model := build(name, [None, "int8", "int16"][position % 3])), feeds(model, 1)[0]


def check(command, result, feed, path=-1):
    """Run the harness, and give the number of the path that it took."""
    plan, library = result.artifact.plan, Library(result.artifact._twin, 1, "plain")
    wanted, needs = library.run(None, feed), library._checked(feed)[1]
    sizes = [path, needs.workspace_bytes, needs.helper_bytes, len(feed), *(x.nbytes for x in (*feed.values(), *wanted))]
    given = b"".join(array.tobytes() for array in (*feed.values(), np.resize(needs.sizes[1], 8)))
    done = subprocess.run([*command, *map(str, sizes)], input=given, capture_output=True)
    assert done.returncode == 0, (path, plan.steps, done.stderr.decode()[:3000])
    assert done.stdout[1:] == b"".join(array.tobytes() for array in wanted), (path, plan.steps)
    return done.stdout[0]


def build_objects(folder, platform, flags, changes=()):
    toolchain.write_files(folder, {name: text.encode() for name, text in kernel_files().items()})
    units = toolchain.kernel_units(platform) | dict(changes)
    command = [*toolchain.zig_command(platform), *toolchain.FLAGS, *toolchain.LIBRARY_FLAGS, *WARNINGS, *flags, "-c"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: toolchain.run_compiler([*command, *units[name], "-o", f"{name}.o"], folder), units))
    return command, [f"{name}.o" for name in units if name != "freestanding"]


def test_no_kernel_touches_foreign_memory_or_has_undefined_behaviour(tmp_path, monkeypatch):
    """zig has no runtime for AddressSanitizer, so gcc links its own."""
    command, objects = build_objects(tmp_path, host(), SANITIZERS)
    subprocess.run(["gcc", *WARNINGS[:3], "-c", HARNESS], cwd=tmp_path, check=True)
    link = toolchain.link_library
    monkeypatch.setattr(
        linking, "link_library", lambda *given: toolchain.write_files(tmp_path, given[1]) or link(*given)
    )
    assert b"__asan_report_load" in (tmp_path / "avx2.o").read_bytes()
    for model, feed in cases(every_op=1):
        result = compiled(model)
        toolchain.run_compiler([*command, "model.c", "-o", "model.o"], tmp_path)
        subprocess.run(
            ["gcc", "-fsanitize=address", "harness.o", "model.o", *objects, "-o", "run"], cwd=tmp_path, check=True
        )
        for number in map(PATHS["x86-64"].index, on_each_path(result.model)):
            assert check([tmp_path / "run"], result, feed, number) == number


def test_the_avx_vnni_path_in_its_avx512_encoding(tmp_path, monkeypatch):
    """Neither qemu nor a CPU before Alder Lake and Zen 5 has AVX-VNNI, but AVX-512 has the same instructions."""
    if "avx512-vnni" not in on_each_path(compiled(block_model()[0]).model):
        pytest.skip("needs AVX-512 VNNI")
    own = toolchain.kernel_units(host())["avx-vnni"]
    disguised = [word.replace("rq_avx_vnni", "rq_avx512_vnni") for word in own] + ['-DVNNI_PREFIX="%{evex%} "']
    _, objects = build_objects(tmp_path, host(), [], {"avx512-vnni": disguised})
    built = {name: (tmp_path / name).read_bytes() for name in [*objects, "freestanding.o"]}
    monkeypatch.setattr(toolchain, "_kernel_objects", lambda platform: built)
    for model, feed in cases():
        libraries = on_each_path(compiled(model).model)
        plain, vnni = (libraries[path].run(None, feed) for path in ("plain", "avx512-vnni"))
        assert all(a.tobytes() == b.tobytes() for a, b in zip(plain, vnni, strict=True))


def emulator(cpu):
    found = shutil.which(f"qemu-{cpu}-static") or shutil.which(f"qemu-{cpu}")
    return found or pytest.skip(f"needs qemu-{cpu}")


def test_the_arm_paths(tmp_path):
    qemu = [emulator("aarch64"), "-L", ARM_LIBC, "-E", f"LD_LIBRARY_PATH={tmp_path}"]
    if not ARM_LIBC.exists():
        pytest.skip("needs libc6-arm64-cross")
    build_objects(tmp_path, ARM, ["-O0"])  # for the warnings
    for position, (model, feed) in enumerate(cases(every_op=3)):
        (result := compiled(model, target=ARM.name)).save(tmp_path / "m.so")
        if not position:
            zig = toolchain.zig_command(ARM)[:2]
            toolchain.run_compiler([*zig, "-target", "aarch64-linux-gnu", str(HARNESS), "m.so", "-o", "run"], tmp_path)
        for core, path in (("cortex-a72", "neon"), ("neoverse-n1", "neon-dot")):
            assert PATHS["arm64"][check([*qemu, "-cpu", core, tmp_path / "run"], result, feed)] == path


@pytest.mark.parametrize(("core", "path"), [("qemu64", "plain"), ("SandyBridge", "plain"), ("Haswell", "avx2")])
def test_an_older_x86_gets_a_path_that_it_has(tmp_path, core, path):
    model, feed = block_model()
    (result := compiled(model)).save(tmp_path / "m.so")
    subprocess.run(["gcc", HARNESS, "m.so", f"-Wl,-rpath,{tmp_path}", "-o", "run"], cwd=tmp_path, check=True)
    assert PATHS["x86-64"][check([emulator("x86_64"), "-cpu", core, tmp_path / "run"], result, feed)] == path
