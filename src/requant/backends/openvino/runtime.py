"""OpenVINO on the CPU."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.execution.child import Remote
from requant.execution.executable import Executable
from requant.execution.session import Feed, Session, load_in_child, require
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.support.errors import as_run_error
from requant.targets import Target
from requant.verification.runtime import Runtime

_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}
"""Importing OpenVINO reports the import. Its telemetry package obeys the first of these, and older ones the second."""


@functools.cache
def _core() -> Any:
    before = {name: os.environ[name] for name in _NO_TELEMETRY if name in os.environ}
    os.environ.update(_NO_TELEMETRY)
    try:
        core = require("openvino", "openvino").Core()
    finally:
        for name in _NO_TELEMETRY:
            del os.environ[name]
        os.environ.update(before)
    core.set_property({"ENABLE_MMAP": False})  # the file is gone by the time that the model runs
    return core


def compile_file(source: Path | bytes, threads: int = 0) -> Any:
    """Floats stay float32. By default it rounds them to bfloat16, or to 8 bits before integer weights, on CPUs that
    gain from it; that error would hide a fault."""
    core = _core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    with as_run_error("OpenVINO", "load"):
        return core.compile_model(core.read_model(source), "CPU", settings)


def load(model: ir.Model, threads: int = 0) -> Session:
    return load_in_child("OpenVINO", _open, model, {name_of(value) for value in fed_inputs(model)}, threads)


def load_file(path: Path, like: ir.Model, threads: int) -> Executable:
    arguments = path, set(map(name_of, fed_inputs(like))), threads
    return Executable(like, "openvino", Remote("OpenVINO", _open, lambda: contextlib.nullcontext(arguments)))


def runtime(target: Target | None) -> Runtime:
    """OpenVINO takes a Q and a DQ for one op, so regions are cut around whole pairs."""
    return Runtime("openvino", load, needs_whole_pairs=True, timed=True, threaded=True, has_cpu_fallback=True)


def _open(source: Path | bytes, names: set[str], threads: int) -> Session:
    compiled = compile_file(source, threads)
    request = compiled.create_infer_request()
    # It drops the inputs that nothing reads, and gives a port every name that it has merged into it.
    ports = [(port, min(port.get_names() & names)) for port in compiled.inputs]

    def run(feed: Feed) -> list[Array]:
        with as_run_error("OpenVINO", "run"):
            results = request.infer({port: feed[name] for port, name in ports})
            return [np.asarray(results[port]) for port in compiled.outputs]

    return run
