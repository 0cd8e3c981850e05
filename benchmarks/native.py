"""A native library against every other way to run the same quantized model. It needs Linux."""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter
from contenders import float_file, in_onnxruntime, in_openvino, quantized_file
from networks import classifier

import requant
from requant.execution.metrics import sqnr_db

MODELS = [
    ("mobilenetv2", "uint8"),
    ("resnet18", "uint8"),
    ("resnet18", "gpu style"),
    ("resnet50", "uint8"),
    ("resnet18", "a16w8"),
]
PEERS = ["ONNX Runtime", "ONNX Runtime after requant", "OpenVINO", "LiteRT after requant"]
RACE_COLUMNS = ["Model", "Threads", "Float model", *PEERS, "Lead", "dB"]
COST_COLUMNS = ["Model", "Time to compile", "File size", "Time to load", "Memory"]
_LOADING = """
import sys, time, numpy, onnxruntime, psutil, requant
path, feed = sys.argv[1], dict(numpy.load(sys.argv[2]))
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
load = requant.load if path.endswith(".so") else lambda path: onnxruntime.InferenceSession(path, options)
memory, start = psutil.Process().memory_info().rss, time.perf_counter()
session = load(path)
seconds = time.perf_counter() - start
session.run(None, feed)
print(seconds, psutil.Process().memory_info().rss - memory)
"""


def measure(folder, seconds):
    """Rows of the race, and of what a library costs against the default result."""
    races, costs = [], []
    for name, dialect in MODELS:
        network = classifier(name)
        path, feed = quantized_file(network, dialect, folder), network.trials["batch 1"]
        given = {"samples": network.calibration[:8], "input_shapes": {"image": feed["image"].shape}}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            library, ordinary, flat = (Path(scratch, f"result{suffix}") for suffix in (".so", ".onnx", ".tflite"))
            requant.optimize(path, format="native", verify=False, **given)  # fills the cache of kernels
            own = _seconds_to_compile(path, library, format="native", **given)
            usual = _seconds_to_compile(path, ordinary, allow=["calibrate", "loss"], **given)
            requant.optimize(path, format="tflite", verify=False, **given).save(flat)
            for threads in (1, 2):
                sessions = [
                    partial(requant.load(library, threads).run, None),
                    *(in_onnxruntime(file, threads) for file in (float_file(network, folder), path, ordinary)),
                    in_openvino(path, threads),
                    _in_litert(flat, threads),
                ]
                native, *others = _median_times(sessions, feed, threads, seconds)
                decibels = sqnr_db(in_onnxruntime(path, 1, optimize=False)(feed), sessions[0](feed))
                ratios = [f"{other / native:.2f}" for other in (*others, min(others))]
                races.append([f"{name}, {dialect}", threads, *ratios, f"{decibels:.0f}"])
            np.savez(inputs := Path(scratch, "feed.npz"), **feed)
            loading, memory = _loading(library, inputs) / _loading(ordinary, inputs)
            size = library.stat().st_size / _weight_count(float_file(network, folder))
            costs.append([f"{name}, {dialect}", *(f"{ratio:.2f}" for ratio in (own / usual, size, loading, memory))])
    return races, costs


def _seconds_to_compile(source, path, **options):
    start = time.perf_counter()
    requant.optimize(source, **options).save(path)
    return time.perf_counter() - start


def _in_litert(path, threads):
    signature = Interpreter(str(path), num_threads=threads).get_signature_runner()
    return lambda feed: signature(**feed)


def _median_times(sessions, feed, threads, seconds):
    times, end = [[] for _ in sessions], time.perf_counter() + seconds
    while len(times[0]) < 11 or time.perf_counter() < end:
        for session, record in zip(sessions, times, strict=True):
            time.sleep(0.003 * (threads > 1))  # the last session's threads fall asleep
            session(feed)  # refills the caches that the others emptied
            start = time.perf_counter()
            session(feed)
            record.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def _loading(path, inputs):
    """Seconds to load, and bytes of memory after a run: medians of fresh processes."""
    command = [sys.executable, "-c", _LOADING, path, inputs]
    return np.median([list(map(float, subprocess.check_output(command).split())) for _ in range(3)], axis=0)


def _weight_count(path):
    return sum(np.prod(tensor.dims) for tensor in onnx.load(path).graph.initializer)
