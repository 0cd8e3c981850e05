"""Load the files that `eval`, `bench` and `verify` are given, each in a runtime that reads it."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from requant.accuracy.fixed_noise import with_fixed_noise
from requant.backends.registry import ENGINES, engine_of_file, find_runtime
from requant.execution.executable import Executable
from requant.frontend.load import ModelSource
from requant.frontend.opening import Shapes, open_model
from requant.support.errors import InputError
from requant.verification.runtime import Runtime


def runtime_for_onnx(name: str | None, sources: Sequence[object]) -> Runtime:
    """A file in an engine's own format runs in that engine, whichever runtime is named."""
    own = name in ENGINES and bool(ENGINES[name].signatures)
    if own and not all(map(engine_of_file, sources)):
        raise InputError(f"{name} runs no ONNX model", f"leave `--runtime` out: its own files run in {name} anyway")
    return find_runtime("onnxruntime" if name is None or own else name)


def load_own_file(source: object, threads: int = 0) -> Executable | None:
    """None for an ONNX model."""
    engine = engine_of_file(source)
    return engine.load(source, None, threads) if engine and engine.load else None


def load_executable(source: ModelSource | bytes, runtime: Runtime, shapes: Shapes | None = None) -> Executable:
    """For comparing outputs: any random ops draw the same noise in each model."""
    if (own := load_own_file(source)) is not None:
        return own
    if isinstance(source, bytes):
        raise InputError("the bytes are not a TFLite model, nor a native library", "convert or copy it again")
    steady = with_fixed_noise(model := open_model(source, shapes, skip_unknown=True))
    return load_onnx(source if steady is model else steady, steady, runtime, 0)


def load_onnx(source: ModelSource, model: ir.Model, runtime: Runtime, threads: int) -> Executable:
    """A runtime that can reads the file itself, unless its data lies behind links, which it refuses."""
    if runtime.load_file and isinstance(source, Path) and not (source.is_symlink() and model.meta["data_files"]):
        return Executable(model, runtime.name, runtime.load_file(source, threads))
    return Executable(model, runtime.name, runtime.load(model, threads=threads) if threads else runtime.load(model))
