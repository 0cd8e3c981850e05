"""ONE's runtime on the CPU. It runs in a process of its own, as a kernel that it lacks may abort it."""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from requant.errors import RunError
from requant.grid import Array

_CHILD = """
import sys, numpy, onert
folder, count = sys.argv[1], int(sys.argv[2])
for turn in range(count):
    session = onert.infer.session(f"{folder}/model.circle")
    inputs = list(numpy.load(f"{folder}/in{turn}.npz").values())
    numpy.savez(f"{folder}/out{turn}.npz", *session.infer(inputs))
"""


def is_installed() -> bool:
    return importlib.util.find_spec("onert") is not None


def run(content: bytes, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The outputs of a .circle file for each list of inputs."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.circle").write_bytes(content)
        for turn, feed in enumerate(feeds):
            np.savez(Path(folder, f"in{turn}.npz"), *feed)
        command = [sys.executable, "-P", "-c", _CHILD, folder, str(len(feeds))]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"]
            cause = next((line for line in lines if line.startswith("Error")), lines[-1])
            raise RunError(f"onert cannot run the model: {cause[:400]}")
        return [_arrays(Path(folder, f"out{turn}.npz")) for turn in range(len(feeds))]


def _arrays(path: Path) -> list[Array]:
    with np.load(path) as stored:
        return list(stored.values())
