"""Time model files against each other."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from requant.backends.registry import engine_of_file
from requant.commands.loading import load_onnx, load_own_file, runtime_for_onnx
from requant.decoders.states import StateNames, declare_states
from requant.execution.executable import Executable
from requant.execution.session import Feed, time_interleaved
from requant.frontend.load import refuse_invalid
from requant.frontend.opening import Shapes, file_bytes, open_model
from requant.graph.interface import fed_inputs, fix_input_shapes
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.record import Timing
from requant.samples.samples import Samples, SampleSource
from requant.support import progress
from requant.support.errors import RunError, unknown_name
from requant.verification.decoding import Decoding
from requant.verification.runtime import Runtime
from requant.verification.variations import Variations

_WARM_UP = '<ir_version: 8, opset_import: ["": 13]> warm_up (float[1,4] x) => (float[1,4] y) { y = Relu(x) }'
"""Loaded first, so that starting the runtime does not count toward the first model's load time."""
_MOST_SHAPES = 12


def bench(
    paths: Sequence[Path],
    samples: SampleSource | None,
    runtime: str,
    threads: int,
    seconds: float,
    shapes: Shapes,
    states: StateNames | None = None,
) -> list[Timing]:
    """For each shape of the first model's inputs, a timing of each model. Those that can take that input all get it."""
    where = runtime_for_onnx(runtime, paths)
    where.load(ir.from_onnx_text(_WARM_UP), threads=threads)
    models: list[Executable] = []
    feeds: list[list[Feed]] = []
    inputs: set[str] = set()
    loads, sizes = [], []
    for path in paths:
        progress.step(f"loading {path.name}")
        model = None if engine_of_file(path) else open_model(path, shapes, skip_unknown=True)
        try:
            loaded, load_seconds = _load(path, model, where, threads)
            declare_states(loaded.model, states, skip_unknown=bool(models))
            shared = [loaded.fitted(feed) for feed in feeds[0]] if feeds else []
            own = [] if shared and all(shared) else feeds_to_time(loaded, samples, shapes)
            feeds.append([feed or own[min(at, len(own) - 1)] for at, feed in enumerate(shared)] or own)
        except RunError as error:
            if model is not None:
                refuse_invalid(path)
            remedy = error.remedy or "only a model that runs can be timed; `requant inspect` describes any"
            raise RunError(f"{path}: {error.message}", remedy) from error
        models.append(loaded)
        loads.append(load_seconds)
        sizes.append(path.stat().st_size if model is None else file_bytes(path, model))
        inputs.update(feeds[-1][0])
    for name in sorted(set(shapes) - inputs):
        raise unknown_name("input", name, inputs)
    distinct = len({path.name for path in paths}) == len(set(paths))
    timings = []
    for group, alike in enumerate(zip(*feeds, strict=True)):
        progress.step("timing" if len(feeds[0]) == 1 else f"timing shape {group + 1} of {len(feeds[0])}")
        stored = [model.stored(feed) for model, feed in zip(models, alike, strict=True)]
        times = time_interleaved([model.session for model in models], stored, seconds / len(feeds[0]))
        timings += [
            Timing(
                model=path.name if distinct else str(path),
                runtime=model.runtime,
                threads=threads,
                runs=len(runs),
                seconds=statistics.median(runs),
                quartiles=tuple(statistics.quantiles(runs, n=4, method="inclusive")[::2]),
                ratio=statistics.median(mine / first for mine, first in zip(runs, times[0], strict=True)),
                load_seconds=load_seconds,
                file_bytes=size,
                input_shapes={name: array.shape for name, array in feed.items()},
                group=group,
            )
            for path, model, runs, load_seconds, size, feed in zip(
                paths, models, times, loads, sizes, alike, strict=True
            )
        ]
    return timings


def _load(path: Path, model: ir.Model | None, runtime: Runtime, threads: int) -> tuple[Executable, float]:
    if model is None:
        load_own_file(path, threads)  # so that starting its runtime does not count toward the load time
    start = time.perf_counter()
    loaded = load_own_file(path, threads) if model is None else load_onnx(path, model, runtime, threads)
    assert loaded is not None
    return loaded, time.perf_counter() - start


def feeds_to_time(loaded: Executable, samples: SampleSource | None, shapes: Shapes) -> list[Feed]:
    """One feed for each shape in the samples. With no samples, a generated feed, and for a decoder also the step after
    it."""
    if not loaded.has_graph:
        names = set(map(name_of, fed_inputs(loaded.model)))
        fix_input_shapes(loaded.model, {name: tuple(shape) for name, shape in shapes.items() if name in names})

    def run(feed: Feed) -> list[Array]:
        return loaded.session(loaded.stored(feed))

    if samples is not None:
        feeds = Samples(samples, loaded.model, lazy=True).of_each_shape(_MOST_SHAPES)
        for feed in feeds:
            run(feed)
        return feeds
    variations = Variations(run, loaded.model)
    cases = [variations.usual()]
    if variations.decoder and loaded.has_graph:  # other files have one shape
        cases += Decoding(variations.decoder, variations, cases).phases()
    return [case.feed for case in cases]
