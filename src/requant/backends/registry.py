"""Back ends, formats and runtimes by name. Every list here is derived from the folders' records."""

import contextlib
import importlib
import os
import pkgutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from requant.backends.backend import Backend
from requant.backends.expand_qdq import cast_boundaries
from requant.backends.record import Engine, Format, Record
from requant.options import Options
from requant.passes.dialects import report_leftovers
from requant.passes.job import Job
from requant.passes.legalize.float_pairs import spell_out_unfitted_pairs
from requant.passes.legalize.unmet import report_unmet_limits
from requant.passes.manager import Hook, PassManager, Run, Step
from requant.record import Finding
from requant.support.errors import InputError, unknown_name
from requant.targets import Target
from requant.targets.settings import read_target
from requant.verification.runtime import REFERENCE, Runtime

_FOLDERS = ("qdq", "onnxruntime", "float16", "qnn", "openvino", "tensorrt", "tflite", "relax", "native", "ort_native")
"""In the order in which a suffix picks a format, and in which runtimes enter a race."""
_RECORDS: list[Record] = [importlib.import_module(f"requant.backends.{folder}").RECORD for folder in _FOLDERS]

BACKENDS = {name: path for record in _RECORDS for name, path in record.backends.items()}
FORMATS = {format.name: format for record in _RECORDS for format in record.formats}
ENGINES = {engine.name: engine for record in _RECORDS for engine in record.engines}
RUNTIMES = (REFERENCE.name, *(name for name, engine in ENGINES.items() if engine.verifier))
"""Where an ONNX model can be verified."""
TARGET_CHOICES = {"backend": tuple(BACKENDS), "runtime": RUNTIMES}
"""The values that these keys of a target file may have."""


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise unknown_name("format", name, FORMATS)
    return FORMATS[name]


def check_options(options: Options, format: Format) -> None:
    """An option that the format would ignore is a mistake."""
    for other in FORMATS.values():
        for name in other.options:
            if name not in format.options and getattr(options, name) != getattr(Options, name):
                message = f"`--{name.replace('_', '-')}` does nothing for the format {format.name}"
                raise InputError(message, f"leave it out, or give `--format {other.name}`")


def find_runtime(name: str, target: Target | None = None) -> Runtime:
    """With a target, it gives the results of that target's hardware where it can."""
    if name not in RUNTIMES:
        raise unknown_name("runtime", name, RUNTIMES)
    verifier = ENGINES[name].verifier if name in ENGINES else None
    return verifier(target) if verifier else REFERENCE


def racing_engines(names: Iterable[str] = ()) -> list[Engine]:
    """The runtimes that really run on this CPU. With no names, all of them."""
    wanted, known = set(names), {name: engine for name, engine in ENGINES.items() if engine.load and engine.format}
    for name in sorted(wanted.difference(known)):
        if name in ENGINES:
            message = f"`{name}` is emulated here, so its time says nothing of the chip's"
            raise InputError(message, "time it on the device")
        raise unknown_name("runtime", name, known)
    return [engine for name, engine in known.items() if name in wanted or not wanted]


def engine_of_file(source: object) -> Engine | None:
    """The engine whose own file this is, by the mark in its header or by its suffix. None for an ONNX model."""
    header, suffix = source if isinstance(source, bytes) else b"", ""
    if isinstance(source, str | os.PathLike):
        suffix = Path(source).suffix.lower()
        with contextlib.suppress(OSError):
            if Path(source).is_file():  # a pipe can be read only once
                with Path(source).open("rb") as file:
                    header = file.read(8)
        if found := [each for each in ENGINES.values() if each.ending and Path(source).stem.endswith(each.ending)]:
            return found[0] if suffix != ".onnx" else None
    for engine in ENGINES.values():
        marked = any(header[offset:].startswith(mark) for offset, mark in engine.signatures)
        if marked or (engine.signatures and engine.format and suffix in engine.format.suffixes):
            return engine
    return None


def load_backend(target: str | os.PathLike[str]) -> Backend:
    """For a built-in target by its name, or a target file by its path."""
    settings = read_target(target, TARGET_CHOICES)
    kind: type[Backend] = pkgutil.resolve_name(BACKENDS[settings.backend])
    return kind(settings.target, find_runtime(settings.runtime or REFERENCE.name, settings.target))


def overflow_findings(model: ir.Model) -> Iterator[Finding]:
    """What float16 would do to a lifted model."""
    from requant.backends.float16 import analysis

    return analysis.overflow_findings(model)


def pass_manager(job: Job, backend: Backend, format: Format) -> PassManager:
    paths = [path for record in _RECORDS for path, wanted in record.keyed_passes.items() if wanted(job.target)]
    keyed = tuple(map(pkgutil.resolve_name, paths))
    hooks = {**backend.hooks, Hook.ENCODED: (keyed, cast_boundaries, backend.hooks.get(Hook.ENCODED, ()))}
    left_to_writer = (report_unmet_limits, report_leftovers, spell_out_unfitted_pairs) if format.checks_limits else ()
    skipped: dict[Run, Step] = dict.fromkeys(left_to_writer, ())
    return PassManager(job, hooks, {**backend.substitutes, **skipped})
