"""Vela, Arm's compiler for Ethos-U NPUs. It places operators and estimates their cost, and runs nothing."""

import csv
import importlib.metadata
import importlib.util
import re
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from requant.backends.tflite.dialect import TFLITE
from requant.execution.scratch import scratch_folder, writing_scratch
from requant.execution.watchdog import LOADING, patience, watching
from requant.record import NpuEstimate
from requant.support import janitor
from requant.support.errors import InputError, RequantError, RunError
from requant.support.interpreter import start_python

_KIB = 1024
_EXTERNAL = ("dram", "on_chip_flash", "off_chip_flash")


class Placement(NamedTuple):
    estimate: NpuEstimate
    reasons: dict[str, str]
    """By the name of an operator's output, why it stays on the CPU."""
    operators: tuple[str, ...]
    arena_bytes: int | None
    """Both are those of the file that Vela writes."""


def is_installed() -> bool:
    return importlib.util.find_spec("ethosu") is not None


def place(content: bytes, accelerator: str) -> Placement:
    """With the system and the memory mode that Vela assumes for the accelerator."""
    with scratch_folder() as folder:
        with writing_scratch():
            (folder / "model.tflite").write_bytes(content)
        options = [f"--accelerator-config={accelerator}"] * bool(accelerator)
        done = _run(["model.tflite", "--output-dir=.", *options], folder, LOADING * patience(len(content)))
        if "--accelerator-config: invalid choice" in done.stderr:
            choices = re.findall(r"ethos-u[\d-]+", done.stderr.rpartition("choose from")[2])
            raise InputError(f"Vela knows no `accelerator` named `{accelerator}`", f"it has {', '.join(choices)}")
        counts, tables = dict(re.findall(r"(\w+) operators = (\d+)", done.stdout)), list(folder.glob("*.csv"))
        if done.returncode or not tables or not counts:
            complaint = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2][:400]
            raise RunError(f"Vela cannot compile the model: {complaint or f'it ended with status {done.returncode}'}")
        (row,) = csv.DictReader(tables[0].read_text().splitlines())
        compiled = TFLITE.schema("ModelT").InitFromPackedBuf((folder / "model_vela.tflite").read_bytes())
    estimate = NpuEstimate(
        f"Vela {importlib.metadata.version('ethos-u-vela')}",
        row["accelerator_configuration"].lower().replace("_", "-"),
        int(counts["NPU"]),
        int(counts["CPU"]),
        round(float(row["cycles_total"])),
        round(float(row["sram_memory_used"]) * _KIB),
        round(sum(float(row[f"{area}_memory_used"]) for area in _EXTERNAL) * _KIB),
    )
    found = re.findall(r"ofm: '(.*)'\nReason: ((?:.+\n)+)", done.stdout)
    reasons = {name: " ".join(reason.split()) for name, reason in found}
    return Placement(estimate, reasons, _operators(compiled), _planned_bytes(compiled))


def _operators(model: Any) -> tuple[str, ...]:
    """The NPU's is a custom operator, which TFLite Micro registers as ETHOSU."""
    names = {code: name for name, code in vars(TFLITE.schema("BuiltinOperator")).items() if name.isupper()}
    used = (names[max(each.builtinCode, each.deprecatedBuiltinCode)] for each in model.operatorCodes)
    return tuple(sorted({"ETHOSU" if name == "CUSTOM" else name for name in used}))


def _planned_bytes(model: Any) -> int | None:
    """Its plan has three numbers, and then each tensor's offset in the arena, or -1."""
    plans = [
        model.buffers[each.buffer].data for each in model.metadata or () if each.name == b"OfflineMemoryAllocation"
    ]
    if not plans:
        return None
    types = {code: name.lower() for name, code in vars(TFLITE.schema("TensorType")).items() if name.isupper()}
    placed = zip(np.frombuffer(plans[0], "<i4")[3:].tolist(), model.subgraphs[0].tensors, strict=False)
    return int(max(at + np.prod(x.shape) * np.dtype(types[x.type]).itemsize for at, x in placed if at >= 0))


def _run(arguments: list[str], folder: Path, seconds: float) -> subprocess.CompletedProcess[str]:
    try:
        vela = start_python("-m", "ethosu.vela", *arguments, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise RequantError(f"cannot start Vela: {error.strerror}", "run requant from a Python interpreter") from error
    janitor.watch(vela.pid)
    try:
        with watching("Vela", vela.kill, seconds):
            out, err = ("\n".join([*text.decode(errors="replace").splitlines(), ""]) for text in vela.communicate())
    finally:
        vela.kill()
        vela.wait()
        janitor.forget(vela.pid)
    return subprocess.CompletedProcess(arguments, vela.returncode, out, err)
