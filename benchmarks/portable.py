"""What it costs that the default result is right on every CPU, in ONNX Runtime on one thread.

    python benchmarks/portable.py MODEL...

Inputs come from NAME.npz beside NAME.onnx if it is there, as one feed, and are generated otherwise.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import requant
from requant.execution.session import time_in_turns
from requant.verification.variations import usual_feed

SECONDS = 5
COLUMNS = ("Model", "int8 over `ort-x86-vnni`", "Default over int8", "Default over the input", "Longer to load")


def with_int8_weights(model):
    """As a CPU whose kernels do not overflow loads it. Elsewhere its values are wrong, but its time still counts."""
    forced = onnx.ModelProto.FromString(model.SerializeToString())
    for node in forced.graph.node:
        if node.op_type == "Equal" and node.output[0].startswith("int8_is_exact"):
            node.input[1] = node.input[0]
    return forced


def load(model):
    """A function that runs the model, and the seconds that it took to load."""
    options, data = ort.SessionOptions(), model.SerializeToString()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    start = time.perf_counter()
    session = ort.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed), time.perf_counter() - start


def row(path):
    source = onnx.load(path)
    default, vnni = (requant.optimize(source, target=name, verify=False).model for name in ("ort-cpu", "ort-x86-vnni"))
    sessions, loads = zip(*map(load, (source, default, with_int8_weights(default), vnni)), strict=True)
    given = path.with_suffix(".npz")
    feed = dict(np.load(given)) if given.is_file() else usual_feed(sessions[0], ir.from_proto(source), None)
    before, chosen, int8, plain = map(statistics.median, time_in_turns(sessions, [feed] * 4, SECONDS))
    ratios = (f"{ratio:.2f}" for ratio in (int8 / plain, chosen / int8, chosen / before))
    return (path.stem, *ratios, f"{loads[1] - loads[3]:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    paths = parser.parse_args().models
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for path in paths:
        print("|", " | ".join(row(path)), "|", flush=True)


if __name__ == "__main__":
    main()
