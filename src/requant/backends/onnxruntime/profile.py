"""Time each kernel with ONNX Runtime's profiler."""

import json
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from requant.backends.kernel_graph import Kernel
from requant.backends.onnxruntime.optimized_graph import OptimizedGraph
from requant.execution import ort
from requant.execution.child import call
from requant.execution.ort_child import NAME, Loaded, Settings
from requant.execution.scratch import scratch_folder
from requant.samples.samples import Samples

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1.0, 3, 15
_MOST_EVENTS = 60_000
_CONTAINERS = ("If", "Loop", "Scan")
"""Their time is that of the kernels inside them."""


def profile(kernels: OptimizedGraph, samples: Samples | None) -> None:
    """Give each kernel its median time on one thread, and add those that the runtime inserts to change layouts."""
    by_name = {kernel.name: kernel for kernel in kernels.all}
    runs = list(_runs(_record(kernels, samples)))[1:]
    for name, op in dict.fromkeys(key for run in runs for key in run):
        # After the graph is written out, a change of layout renames a kernel once more.
        kernel = by_name.get(name) or by_name.get(re.sub(r"_token_\d+$", "", name))
        if "_nchwc" in name:
            kernel = kernels.by_output.get(re.sub(r"(_bn)?_nchwc.*", "", name))
        if kernel is None or (kernel.op != op and op == "Transpose"):
            kernels.all.append(kernel := Kernel(name, op, "convert", [], []))
        kernel.seconds += statistics.median(run[name, op] for run in runs) / 1e6


def _record(kernels: OptimizedGraph, samples: Samples | None) -> list[dict[str, Any]]:
    from requant.verification.variations import usual_feed

    with scratch_folder() as folder:
        fields = {"enable_profiling": True, "profile_file_prefix": str(folder / "profile")}
        run = ort.open_session(kernels.marked, Settings(threads=1, fields=fields))
        try:
            feed = usual_feed(run, kernels.marked, samples)
            deadline = time.perf_counter() + _SECONDS
            for turn in range(_MOST_RUNS):
                if turn >= _FEWEST_RUNS and (time.perf_counter() > deadline or turn * len(kernels.all) > _MOST_EVENTS):
                    break
                run(feed)
        finally:
            path = Path(call(NAME, Loaded.end_profiling, run))
        events: list[dict[str, Any]] = json.loads(path.read_text(errors="replace"), strict=False)
    return events


def _runs(events: list[dict[str, Any]]) -> Iterator[dict[tuple[str, str], int]]:
    """For each inference, microseconds by kernel name and op. An event is logged when it ends."""
    run: dict[tuple[str, str], int] = Counter()
    for event in events:
        if event["name"] == "model_run":
            yield defaultdict(int, run)
            run = Counter()
        elif event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONTAINERS:
            run[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]] += event["dur"]
