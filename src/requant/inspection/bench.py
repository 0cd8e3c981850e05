"""Time model files against each other."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from requant import progress
from requant.backends import find_runtime
from requant.errors import RunError, unknown_name
from requant.frontend.load import refuse_invalid
from requant.frontend.opening import Shapes, file_bytes, open_model
from requant.graph.interface import fed_inputs
from requant.graph.nodes import fits, name_of
from requant.record import Timing
from requant.runtimes.samples import Samples
from requant.runtimes.session import Feed, Session, time_interleaved
from requant.verification.runtime import Runtime
from requant.verification.variations import usual_feed

_WARM_UP = '<ir_version: 8, opset_import: ["": 13]> warm_up (float[1,4] x) => (float[1,4] y) { y = Relu(x) }'
"""Loaded first, so that starting the runtime does not count toward the first model's load time."""


def bench(
    paths: Sequence[Path], samples: Path | None, runtime: str, threads: int, seconds: float, shapes: Shapes
) -> list[Timing]:
    """Models that can take the first one's input all get it."""
    where = find_runtime(runtime)
    where.load(ir.from_onnx_text(_WARM_UP), threads=threads)
    sessions: list[Session] = []
    feeds: list[Feed] = []
    inputs: set[str] = set()
    loads, sizes = [], []
    for path in paths:
        progress.step(f"loading {path.name}")
        model = open_model(path, shapes, skip_unknown=True)
        try:
            session, load_seconds = _load(path, model, where, threads)
            given = None if samples is None else Samples(samples, model)
            shared = feeds and _takes(model, feeds[0])
            feeds.append(feeds[0] if shared else usual_feed(session, model, given))
        except RunError as error:
            refuse_invalid(path)
            remedy = error.remedy or "only a model that runs can be timed; `requant inspect` describes any"
            raise RunError(f"{path}: {error.message}", remedy) from error
        sessions.append(session)
        loads.append(load_seconds)
        sizes.append(file_bytes(path, model))
        inputs.update(feeds[-1])
    for name in sorted(set(shapes) - inputs):
        raise unknown_name("input", name, inputs)
    progress.step("timing")
    times = time_interleaved(sessions, feeds, seconds)
    distinct = len({path.name for path in paths}) == len(set(paths))
    return [
        Timing(
            model=path.name if distinct else str(path),
            runtime=runtime,
            threads=threads,
            runs=len(own),
            seconds=statistics.median(own),
            quartiles=tuple(statistics.quantiles(own, n=4, method="inclusive")[::2]),
            ratio=statistics.median(mine / first for mine, first in zip(own, times[0], strict=True)),
            load_seconds=load_seconds,
            file_bytes=size,
            input_shapes={name: array.shape for name, array in feed.items()},
        )
        for path, own, load_seconds, size, feed in zip(paths, times, loads, sizes, feeds, strict=True)
    ]


def _load(path: Path, model: ir.Model, runtime: Runtime, threads: int) -> tuple[Session, float]:
    """A runtime that can reads the file itself, unless its data lies behind links, which it refuses."""
    load_file = None if path.is_symlink() and model.meta["data_files"] else runtime.load_file
    start = time.perf_counter()
    session = load_file(path, threads) if load_file else runtime.load(model, threads=threads)
    return session, time.perf_counter() - start


def _takes(model: ir.Model, feed: Feed) -> bool:
    inputs = {name_of(value): value for value in fed_inputs(model)}
    return inputs.keys() == feed.keys() and all(
        fits(value, feed[name].shape) and value.dtype is not None and value.dtype.numpy() == feed[name].dtype
        for name, value in inputs.items()
    )
