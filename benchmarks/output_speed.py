"""How fast each contender runs each dialect, against the float model."""

import statistics
import sys

from contenders import REWRITERS, RUNNERS, float_file, in_onnxruntime, quantized_file
from limit import PRODUCT_SIZE, best_product, multiplications

from requant.execution.metrics import sqnr_db
from requant.execution.session import time_in_turns

COLUMNS = [*RUNNERS, *REWRITERS, "Speed against OpenVINO", "Share of the limit"]


def measure(network, folder, seconds):
    """Rows of the table of speed, and the row of the table of task scores for each dialect."""
    source = float_file(network, folder)
    float_session = in_onnxruntime(source, 1)
    float_score, speeds, scores = network.scorer(float_session)(float_session), [], []
    for dialect in ("int8 everywhere", "gpu style", "a16w8"):
        path = quantized_file(network, dialect, folder)
        files = {name: path.with_suffix(f".{name}.onnx") for name in REWRITERS}
        for name, rewrite in REWRITERS.items():
            files[name].unlink(missing_ok=True)
            _attempt(f"{name} on {path.name}", rewrite, path, network.calibration, files[name])
        reference = in_onnxruntime(path, 1, optimize=False)
        (first, _), (second, _) = network.trials.items()
        for label, threads in ((first, 1), (first, 2), (second, 1)):
            sessions = {name: _attempt(f"{name} on {path.name}", run, path, threads) for name, run in RUNNERS.items()}
            sessions |= {name: _attempt(file.name, in_onnxruntime, file, threads) for name, file in files.items()}
            feed, yardsticks = network.trials[label], (in_onnxruntime(source, threads), best_product(threads))
            cells = _race(yardsticks, sessions, reference, feed, multiplications(source, feed), seconds)
            speeds.append([f"{network.name}, {dialect}", label, threads, *cells])
        score = network.scorer(reference)
        before, after = (score(in_onnxruntime(file, 1)) for file in (path, files["requant"]))
        scores.append([f"{network.name}, {dialect}", *(f"{value:.3f}" for value in (float_score, before, after))])
    return speeds, scores


def _race(yardsticks, sessions, reference, feed, work, seconds):
    outputs = {name: _attempt(name, session, feed) for name, session in sessions.items() if session}
    running = [name for name, output in outputs.items() if output]
    times = time_in_turns([*yardsticks, *(sessions[name] for name in running)], [feed] * (2 + len(running)), seconds)
    unit, product, *medians = map(statistics.median, times)
    want, cells = reference(feed), dict.fromkeys(COLUMNS, "fails")
    for name, median in zip(running, medians, strict=True):
        cells[name] = f"{median / unit:.2f} ({sqnr_db(want, outputs[name]):.0f})"
    times = dict(zip(running, medians, strict=True))
    if "requant" in times:
        cells["Share of the limit"] = f"{product * work / PRODUCT_SIZE / times['requant']:.2f}"
    if {"requant", "OpenVINO"} <= set(times):
        cells["Speed against OpenVINO"] = f"{times['OpenVINO'] / times['requant']:.2f}"
    return cells.values()


def _attempt(what, function, *arguments):
    """A contender that fails loses its cell, and the run goes on."""
    try:
        return function(*arguments)
    except Exception as error:
        print(f"{what} fails: {str(error)[:120]}", file=sys.stderr)
        return None
