"""What compiling costs, whole process against whole process. It needs a Unix."""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from synthetic import deep_model, heavy_model


def _cost(*command):
    """CPU seconds and peak megabytes, with at most 1,024 open files."""
    child = subprocess.Popen(
        [Path(sys.executable).with_name(command[0]), *command[1:]],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)),
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _joint_peak(*command):
    """Megabytes, of the process and the child in which it runs ONNX Runtime."""
    child, peak = psutil.Popen([Path(sys.executable).with_name(command[0]), *command[1:]], stdout=subprocess.DEVNULL), 0
    while child.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (child, *child.children())))
        time.sleep(0.05)
    if child.returncode:
        raise RuntimeError(f"{command} failed")
    return peak / 2**20


def measure(models, folder):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        made, result = Path(scratch, "made.onnx"), Path(scratch, "result.onnx")

        def compiling(path, *flags):
            return _cost("requant", "optimize", path, "-o", result, *flags)

        for path in models:
            plain, verified = compiling(path, "--no-verify")[0], compiling(path)[0]
            yield f"{path.stem}: CPU time against onnxsim", f"{plain / _cost('onnxsim', path, result)[0]:.2f}"
            yield f"{path.stem}: with verification against without", f"{verified / plain:.2f}"
        seconds = []
        for count in (10_000, 100_000):
            deep_model(made, count)
            seconds.append(compiling(made, "--no-verify")[0])
        yield "CPU time of 100,000 nodes against 10,000", f"{seconds[1] / seconds[0]:.1f}"
        for label, width, float_weights in (("1,531 int8", 1400, False), ("45 float", 4096, True)):
            heavy_model(made, 3, width, float_weights)
            yield f"Peak memory for 3 GB in {label} weights", f"{compiling(made, '--no-verify')[1]:.0f} MB"
        heavy_model(made, 3, 2048, float_weights=False, paired=False)
        np.save(samples := Path(scratch, "samples.npy"), np.random.default_rng(0).normal(size=(4, 1, 2048)))
        peak = _joint_peak(
            "requant", "optimize", made, "-o", result, "--no-verify", "--samples", samples, "--allow", "calibrate"
        )
        yield "Peak memory to calibrate 3 GB of int8 weights", f"{peak:.0f} MB"


if __name__ == "__main__":
    folder, *models = map(Path, sys.argv[1:])
    for row in measure(models, folder):
        print(*row, sep="\t")
