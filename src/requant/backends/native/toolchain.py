"""Build shared libraries with zig. The kernels are the same for every model, so their objects are cached."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from requant.backends.native.platforms import PATHS, Platform, host
from requant.backends.native.sources import kernel_files
from requant.execution.scratch import scratch_folder, writing_scratch
from requant.execution.session import require
from requant.graph.atomic import write_atomically
from requant.support import progress
from requant.support.errors import InputError, RequantError

_TRIPLES = {"linux": "linux-none", "macos": "macos.11.0", "windows": "windows-gnu"}
_CPUS = {"x86-64": "x86_64", "arm64": "aarch64"}
PATH_FLAGS = {
    "plain": (),
    "avx2": (
        "-mcpu=x86_64_v2+avx2+fma+fast_variable_crosslane_shuffle+fast_variable_perlane_shuffle-slow_unaligned_mem_32",
    ),
    "avx-vnni": ("-mcpu=x86_64_v2+avx2+fma+avxvnni-slow_unaligned_mem_32",),
    "avx512-vnni": (
        "-mcpu=x86_64_v2+avx512bw+avx512dq+avx512vl+avx512vnni-slow_unaligned_mem_32",
        "-mprefer-vector-width=512",
    ),
    "neon": (),
    "neon-dot": ("-mcpu=generic+dotprod",),
}
FLAGS = """-O2 -g0 -ffreestanding -fPIC -fvisibility=hidden -fno-math-errno -fno-strict-aliasing -fno-stack-protector
-fomit-frame-pointer -fno-sanitize=undefined""".split()
LIBRARY_FLAGS = ("-std=c23", "-DRQ_LIBRARY")


def has_zig() -> bool:
    return importlib.util.find_spec("ziglang") is not None


def zig_command(platform: Platform) -> list[str]:
    if not platform.is_known:
        raise InputError(f"there are no native kernels for {platform.name}", "give `--format c`, or another `--target`")
    zig = Path(str(require("ziglang", "native").__file__)).with_name("zig")
    return [str(zig), "cc", "-target", f"{_CPUS[platform.cpu]}-{_TRIPLES[platform.system]}", "-mcpu=baseline"]


def run_compiler(command: Sequence[str], folder: Path) -> None:
    """zig's own cache would keep a copy of every model, so it lies in the scratch folder."""
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "cache"))
    try:
        done = subprocess.run(
            command, cwd=folder, env=os.environ | caches, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise RequantError(f"cannot start the C compiler {command[0]}: {error.strerror}", "install it again") from error
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        cause = next(
            (line for line in lines if "error" in line.lower()), " ".join(lines[-1:]) or f"status {done.returncode}"
        )
        raise RequantError(f"the C compiler failed: {cause[:400]}")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    with writing_scratch():
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def kernel_units(platform: Platform) -> dict[str, list[str]]:
    """The compiler's arguments for each object that every library holds."""
    units = {name: [f"library/{name}.c"] for name in ("dispatch", "team", "freestanding")}
    for path in PATHS[platform.cpu]:
        tuned = ["-DRQ_TUNED"] * (path != "plain")
        units[path] = ["library/path.c", f"-DRQ_PATH=rq_{path.replace('-', '_')}", *tuned, *PATH_FLAGS[path]]
    return units


@functools.cache
def _kernel_objects(platform: Platform) -> dict[str, bytes]:
    command, units = [*zig_command(platform), *FLAGS, *LIBRARY_FLAGS, "-c"], kernel_units(platform)
    recipe = repr((importlib.metadata.version("ziglang"), command[1:], units, kernel_files()))
    cache = Path(
        require("platformdirs", "native").user_cache_dir("requant"), hashlib.sha256(recipe.encode()).hexdigest()[:24]
    )
    with contextlib.suppress(OSError):
        return {f"{name}.o": (cache / f"{name}.o").read_bytes() for name in units}
    progress.step("building the kernels, which is needed only once")
    with scratch_folder() as folder, ThreadPoolExecutor(min(os.cpu_count() or 1, len(units))) as pool:
        write_files(folder, {name: text.encode() for name, text in kernel_files().items()})
        list(pool.map(lambda name: run_compiler([*command, *units[name], "-o", f"{name}.o"], folder), reversed(units)))
        objects = {f"{name}.o": (folder / f"{name}.o").read_bytes() for name in units}
    with contextlib.suppress(OSError, InputError):  # without a cache, each process builds them again
        cache.mkdir(parents=True, exist_ok=True)
        for name, content in objects.items():
            write_atomically(cache / name, content)
    return objects


def _link_flags(platform: Platform, name: str) -> list[str]:
    own = {
        "linux": ["-Wl,-z,noexecstack", "-Wl,-Bsymbolic", *[f"-Wl,-soname,{name}"] * ("," not in name)],
        "macos": ["-install_name", f"@rpath/{name}"],
        "windows": ["-lkernel32", "-Wl,--out-implib,import.lib"],
    }
    return ["-shared", "-nostdlib", "-s", *own[platform.system]]


def link_library(platform: Platform, files: Mapping[str, bytes], name: str) -> tuple[bytes, bytes | None]:
    """From model.c and what it embeds, to a library that knows itself by `name`, and on Windows its import library."""
    objects = _kernel_objects(platform)
    headers = {path: text.encode() for path, text in kernel_files().items() if path.endswith(".h")}
    with scratch_folder() as folder:
        write_files(folder, {**headers, **objects, **files, f"out/{name}": b""})
        arguments = [*FLAGS, *LIBRARY_FLAGS, "model.c", *objects, *_link_flags(platform, name), "-o", f"out/{name}"]
        run_compiler([*zig_command(platform), *arguments], folder)
        imports = (folder / "import.lib").read_bytes() if platform.system == "windows" else None
        return (folder / "out" / name).read_bytes(), imports


def has_host_compiler() -> bool:
    return (has_zig() and host().is_known) or shutil.which("cc") is not None


def link_portable(files: Mapping[str, bytes]) -> bytes:
    """From twin.c and the model.c that it includes, to a library for this machine. Any C compiler will do."""
    name = f"twin{host().suffix if host().is_known else '.so'}"
    if has_zig() and host().is_known:
        command = [*zig_command(host()), *FLAGS, "twin.c", "freestanding.c", *_link_flags(host(), name)]
    else:
        command = ["cc", "-O2", "-fPIC", "-shared", "twin.c", "-lm"]
    with scratch_folder() as folder:
        write_files(folder, {**files, "freestanding.c": kernel_files()["library/freestanding.c"].encode()})
        run_compiler([*command, "-std=c99", "-o", name], folder)
        return (folder / name).read_bytes()
