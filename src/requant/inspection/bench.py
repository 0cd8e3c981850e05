"""Time model files against each other."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from requant import progress
from requant.backends.flat_file import is_flat, start_litert
from requant.backends.runnable import Runnable, load_as_users_do, runtime_for_onnx
from requant.errors import RunError, unknown_name
from requant.frontend.load import refuse_invalid
from requant.frontend.opening import Shapes, file_bytes, open_model
from requant.graph.interface import fed_inputs, fix_input_shapes
from requant.graph.nodes import name_of
from requant.record import Timing
from requant.runtimes.samples import Samples, SampleSource
from requant.runtimes.session import Feed, time_interleaved
from requant.verification.runtime import Runtime
from requant.verification.variations import usual_feed

_WARM_UP = '<ir_version: 8, opset_import: ["": 13]> warm_up (float[1,4] x) => (float[1,4] y) { y = Relu(x) }'
"""Loaded first, so that starting the runtime does not count toward the first model's load time."""


def bench(
    paths: Sequence[Path], samples: SampleSource | None, runtime: str, threads: int, seconds: float, shapes: Shapes
) -> list[Timing]:
    """Models that can take the first one's input all get it."""
    where = runtime_for_onnx(runtime, paths)
    where.load(ir.from_onnx_text(_WARM_UP), threads=threads)
    models: list[Runnable] = []
    feeds: list[Feed] = []
    inputs: set[str] = set()
    loads, sizes = [], []
    for path in paths:
        progress.step(f"loading {path.name}")
        model = None if is_flat(path) else open_model(path, shapes, skip_unknown=True)
        try:
            loaded, load_seconds = _load(path, model, where, threads)
            shared = loaded.fitted(feeds[0]) if feeds else None
            feeds.append(shared or _own_feed(loaded, samples, shapes))
        except RunError as error:
            if model is not None:
                refuse_invalid(path)
            remedy = error.remedy or "only a model that runs can be timed; `requant inspect` describes any"
            raise RunError(f"{path}: {error.message}", remedy) from error
        models.append(loaded)
        loads.append(load_seconds)
        sizes.append(path.stat().st_size if model is None else file_bytes(path, model))
        inputs.update(feeds[-1])
    for name in sorted(set(shapes) - inputs):
        raise unknown_name("input", name, inputs)
    progress.step("timing")
    stored = [model.stored(feed) for model, feed in zip(models, feeds, strict=True)]
    times = time_interleaved([model.session for model in models], stored, seconds)
    distinct = len({path.name for path in paths}) == len(set(paths))
    return [
        Timing(
            model=path.name if distinct else str(path),
            runtime=model.runtime,
            threads=threads,
            runs=len(own),
            seconds=statistics.median(own),
            quartiles=tuple(statistics.quantiles(own, n=4, method="inclusive")[::2]),
            ratio=statistics.median(mine / first for mine, first in zip(own, times[0], strict=True)),
            load_seconds=load_seconds,
            file_bytes=size,
            input_shapes={name: array.shape for name, array in feed.items()},
        )
        for path, model, own, load_seconds, size, feed in zip(paths, models, times, loads, sizes, feeds, strict=True)
    ]


def _load(path: Path, model: ir.Model | None, runtime: Runtime, threads: int) -> tuple[Runnable, float]:
    if model is None:
        start_litert()
    start = time.perf_counter()
    if model is None:
        return Runnable.of_flat(path, threads), time.perf_counter() - start
    return Runnable(model, runtime.name, load_as_users_do(path, model, runtime, threads)), time.perf_counter() - start


def _own_feed(loaded: Runnable, samples: SampleSource | None, shapes: Shapes) -> Feed:
    if loaded.flat:
        names = set(map(name_of, fed_inputs(loaded.model)))
        fix_input_shapes(loaded.model, {name: tuple(shape) for name, shape in shapes.items() if name in names})
    given = None if samples is None else Samples(samples, loaded.model, lazy=True)
    return usual_feed(lambda feed: loaded.session(loaded.stored(feed)), loaded.model, given)
