"""ONE's runtime on the CPU. A kernel that it lacks may abort it."""

import contextlib
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from requant.execution.child import Remote, call
from requant.execution.executable import Executable
from requant.execution.scratch import scratch_folder, writing_scratch
from requant.execution.session import Feed, Session, require
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.support.errors import as_run_error


def is_installed() -> bool:
    return importlib.util.find_spec("onert") is not None


def run(content: bytes, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The outputs of a .circle file for each list of inputs."""
    with scratch_folder() as folder:
        with writing_scratch():
            (path := folder / "model.circle").write_bytes(content)
        return call("onert", _run, path, feeds)


def _run(path: Path, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    onert = require("onert", "onert")
    with as_run_error("onert", "run"):
        return [[np.array(out) for out in onert.infer.session(str(path)).infer(list(feed))] for feed in feeds]


def load(path: Path, like: ir.Model, threads: int) -> Executable:
    arguments = path, list(map(name_of, fed_inputs(like))), threads
    return Executable(like, "onert", Remote("onert", _open, lambda: contextlib.nullcontext(arguments)))


def _open(path: Path, inputs: list[str], threads: int) -> Session:
    os.environ["NUM_THREADS"] = str(threads)  # its Python binding has no setting for them
    onert = require("onert", "onert")
    with as_run_error("onert", "load"):
        session = onert.infer.session(str(path))

    def run(feed: Feed) -> list[Array]:
        with as_run_error("onert", "run"):
            return [np.array(out) for out in session.infer([feed[name] for name in inputs])]

    return run
