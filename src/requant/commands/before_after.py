"""Add to the report of `optimize` the model before and after: sizes, times, and what a page shows."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.backends.backend import Accompanied, Profiled
from requant.backends.registry import find_format, find_runtime, load_backend
from requant.commands.speedup import speedup_of
from requant.decoders.states import StateNames, declare_states
from requant.execution.session import time_interleaved
from requant.frontend.load import load
from requant.frontend.opening import Shapes, file_bytes, open_model
from requant.frontend.parse import may_have_external_data
from requant.graph.data_files import usual_names
from requant.graph.nodes import nodes_of
from requant.ops.qoperators import is_layer
from requant.passes.cut import cut
from requant.passes.input_values import fix_input_values
from requant.record import KernelTime, Report, Survey
from requant.result import Result
from requant.samples.samples import Samples, SampleSource
from requant.support import progress
from requant.support.errors import RequantError
from requant.verification.runtime import Runtime

_LARGEST_TIMED = 1 << 30
"""Bytes. Timing holds both models in memory."""


@contextlib.contextmanager
def surveying(
    result: Result,
    source: Path,
    output: Path,
    samples: SampleSource | None,
    shapes: Shapes,
    values: Mapping[str, ArrayLike] | None = None,
    states: StateNames | None = None,
    *,
    target: str | None,
    run: bool,
    page: bool,
    outputs: Sequence[str] = (),
) -> Iterator[None]:
    """Wraps the saving of the result, which may replace the source. Only a `page` needs nodes, kernels and ranges."""
    report, chosen = result.report, load_backend(target or result.report.target)
    is_onnx, size = isinstance(result.model, ir.Model), _size_on_disk(source)[0]
    report.before, report.after = Survey(source.name, file_bytes=size), Survey("", dialect=report.format)
    original: Path | ir.Model = source
    try:
        if values:  # both models then take the same inputs
            fix_input_values(original := load(source), values)
        if outputs:  # and compute the same outputs
            cut(original := load(original), outputs)
        if states:
            declare_states(original := load(original), states, skip_unknown=True)
        if page:
            from requant.inspection.examine import examine

            # A library is compared with the original in ONNX Runtime.
            rival = load_backend("ort-cpu") if isinstance(result.artifact, Profiled) else chosen
            before = examine(original, rival, samples, shapes, profile=run, ranges=run)
            report.before = before.before and replace(before.before, name=source.name, file_bytes=size or None)
            report.ranges = before.ranges
            if is_onnx:
                report.after = examine(result.model, chosen, samples, None, profile=run, ranges=False).before
        quick = report.verification.passed and find_format(report.format).timed and 0 < size < _LARGEST_TIMED
        # On a generated input, a Loop takes a number of trips that means nothing, and it may never end.
        timeable = is_onnx and (samples is not None or not any(nodes_of(result.model, "Loop")))
        if timeable and run and chosen.runtime.timed and (page or quick):
            _race(report, [open_model(original, shapes), result.model], chosen.runtime, samples, 1 if page else 0.3)
        if isinstance(result.artifact, Profiled) and result.artifact.runs_here and run and (page or quick):
            _profile(report, open_model(original, shapes), result.artifact, samples, 1 if page else 0.3)
    except RequantError as error:
        report.notes.append(f"the models are not compared: {error.message}")
    yield
    assert report.after is not None
    if report.layers:
        _show_layers(report, report.after)
    report.after.name = output.name
    report.after.file_bytes, data = _size_on_disk(output) if is_onnx else (output.stat().st_size, [])
    if isinstance(result.artifact, Accompanied):
        library = result.artifact.library_beside(output)
        report.after.file_bytes += library.stat().st_size
        report.notes.append(f"register {library.name} in the session's options before you load {output.name}")
    if data != [f"{output.name}.data"] and set(data) != set(usual := usual_names(output.name, len(data))):
        report.notes.append(
            f"the weights are in {', '.join(data)}, so that {usual[0]} is not overwritten. "
            "Hugging Face's loaders look only for that name; for them, write to another folder"
        )


def _size_on_disk(path: Path) -> tuple[int, list[str]]:
    """With its data files, and their names."""
    if not path.is_file():  # a pipe can be read only once
        return 0, []
    if not may_have_external_data(path):
        return path.stat().st_size, []
    model = load(path, with_kernels=True)
    return file_bytes(path, model), sorted(file.name for file in model.meta["data_files"])


def _show_layers(report: Report, survey: Survey) -> None:
    """The page shows the run's own verdict on each layer, and says so if the runtime was seen to differ."""
    layers = {layer.node: layer for layer in report.layers}
    survey.integer_layers = sum(layer.integer for layer in report.layers)
    survey.float_layers = len(report.layers) - survey.integer_layers
    for position, node in enumerate(survey.nodes):
        if (layer := layers.get(node.name)) is not None:
            survey.nodes[position] = replace(
                node, arithmetic="integer" if layer.integer else "float", cause=layer.cause
            )
            if (
                survey.evidence == "runtime"
                and is_layer(node.op)
                and survey.nodes[position].arithmetic != node.arithmetic
            ):
                report.notes.append(f"on this machine, `{node.name}` runs as {node.kernel}")


def _race(
    report: Report, models: list[ir.Model], runtime: Runtime, samples: SampleSource | None, seconds: float
) -> None:
    """Two profiles are taken at different moments, so the headline figures come from runs that take turns."""
    from requant.verification.variations import usual_feed

    progress.step("timing")
    sessions = [runtime.load(model, threads=1) for model in models]
    feed = usual_feed(sessions[0], models[0], None if samples is None else Samples(samples, models[0], lazy=True))
    _set_speed(report, *time_interleaved(sessions, [feed, feed], seconds))


def _profile(report: Report, model: ir.Model, artifact: Profiled, samples: SampleSource | None, seconds: float) -> None:
    """A library races the input model in ONNX Runtime."""
    from requant.verification.variations import usual_feed

    progress.step("timing")
    runtime, before, after = find_runtime("onnxruntime"), report.before, report.after
    session, library = runtime.load(model, threads=1), artifact.load(runtime)
    feed = usual_feed(session, model, None if samples is None else Samples(samples, model, lazy=True))
    if (fitted := library.fitted(feed)) is None or before is None or after is None:
        return
    report.steps = artifact.time_steps(stored := library.stored(fitted), seconds / 3)
    by_kernel = defaultdict(list)
    for step in report.steps:
        by_kernel[step.op, step.arithmetic].append(step.seconds)
    kernels = (KernelTime(*key, len(times), sum(times)) for key, times in by_kernel.items())
    after.kernels = sorted(kernels, key=lambda kernel: -(kernel.seconds or 0))
    after.seconds = sum(step.seconds for step in report.steps)
    _set_speed(report, *time_interleaved([session, library.session], [feed, stored], seconds))
    factor = after.seconds / (sum(step.seconds for step in report.steps) or 1)
    report.steps = [replace(step, seconds=step.seconds * factor) for step in report.steps]


def _set_speed(report: Report, before: list[float], after: list[float]) -> None:
    """The result's time follows from the ratio, so that the three figures agree."""
    assert report.before is not None and report.after is not None
    report.speedup, seconds = speedup_of(before, after), statistics.median(before)
    _set_total(report.before, seconds)
    _set_total(report.after, seconds / report.speedup.ratio)


def _set_total(survey: Survey, seconds: float) -> None:
    """The profile gives the shares of the kernels, and the race their sum."""
    factor = seconds / survey.seconds if survey.seconds else 1.0
    survey.seconds = seconds
    survey.kernels = [replace(kernel, seconds=kernel.seconds and kernel.seconds * factor) for kernel in survey.kernels]
    survey.nodes = [replace(node, seconds=node.seconds and node.seconds * factor) for node in survey.nodes]
