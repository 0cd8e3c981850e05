"""ONE's runtime on the CPU. A kernel that it lacks may abort it."""

import importlib.util
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from requant.errors import as_run_error
from requant.grid import Array
from requant.runtimes.child import call
from requant.runtimes.session import require


def is_installed() -> bool:
    return importlib.util.find_spec("onert") is not None


def run(content: bytes, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The outputs of a .circle file for each list of inputs."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.circle")).write_bytes(content)
        return call("onert", _run, path, feeds)


def _run(path: Path, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    onert = require("onert", "onert")
    with as_run_error("onert", "run"):
        return [[np.array(out) for out in onert.infer.session(str(path)).infer(list(feed))] for feed in feeds]
