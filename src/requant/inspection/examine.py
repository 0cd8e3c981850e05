"""The steps of `inspect`."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from requant.analysis.dynamic import batch_dependence, dynamic_convolutions
from requant.analysis.ruin import evident_ruin
from requant.analysis.unquantized import describe_unquantized, unquantized_tensors
from requant.backends.backend import Backend
from requant.backends.kernel_graph import KernelGraph
from requant.backends.registry import find_format, load_backend, overflow_findings
from requant.decoders.states import StateNames, declare_states
from requant.execution.child import serving
from requant.frontend.load import ModelSource, blaming_invalid, display_name, refuse_invalid
from requant.frontend.mend import mending_notes
from requant.frontend.opening import Shapes, open_model
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import name_of, nodes_of
from requant.inspection import hazards, waste
from requant.inspection.dry_run import as_back_ends_read, dry_run, lifted_copy
from requant.inspection.flow import node_statuses
from requant.inspection.layers import add_forecast, add_layers, adopt_layers, float_ops
from requant.inspection.ranges import measure_ranges
from requant.inspection.survey import describe_model, kernel_times
from requant.passes.job import Job
from requant.record import Finding, Report
from requant.recovery.ruin import measured_ruin
from requant.samples.preprocess import PreprocessSource
from requant.samples.samples import Samples, SampleSource
from requant.samples.sources import open_optional
from requant.support import progress
from requant.support.errors import RequantError


@serving()
def inspect(
    model: ModelSource,
    target: str = "ort-cpu",
    samples: SampleSource | None = None,
    *,
    input_shapes: Shapes | None = None,
    states: StateNames | None = None,
    profile: bool = True,
    ranges: bool = False,
    preprocess: PreprocessSource | None = None,
) -> Report:
    """Find out what runs on integers in a target, what does not and why, and what may go wrong there.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`. It is never changed.
        target: Where the model will run. For ONNX Runtime, kernels are read from its optimized graph.
        samples: Real inputs to time the model on. Without them, inputs are generated.
        input_shapes: Sizes for symbolic dimensions, by input name.
        states: For each input that is fed back, its output, where the graph does not show it.
        profile: Run the model: time each kernel, rank the findings by time, and look for wrong kernels.
        ranges: Measure the values that reach each grid.
        preprocess: For images: `imagenet`, `unit`, `raw`, a .toml or a .json file. For any files: a function.

    Raises:
        RequantError: The model or an option cannot be used.
    """
    backend, samples = load_backend(target), open_optional(samples, preprocess, model)
    with blaming_invalid(model):
        report = examine(model, backend, samples, input_shapes, states, profile=profile, ranges=ranges, forecast=True)
    report.findings = [_with_whole_command(finding, str(target), backend.format) for finding in report.findings]
    return report


def _with_whole_command(finding: Finding, target: str, format: str) -> Finding:
    """Advice to run `requant optimize` holds only for the target that was inspected."""
    words = ["`requant optimize MODEL -o OUT"]
    if "--target" not in finding.help and "--format" not in finding.help:
        words += [f"--format {format}"] * (format != "qdq")
        words += [f"--target {shlex.quote(target)}"] * (target != find_format(format).default_target)
    return replace(finding, help=finding.help.replace("`requant optimize", " ".join(words)))


def examine(
    source: ModelSource,
    backend: Backend,
    samples: SampleSource | None,
    shapes: Shapes | None,
    states: StateNames | None = None,
    *,
    profile: bool,
    ranges: bool,
    forecast: bool = False,
) -> Report:
    """The model as it stands, and with a `forecast`, what `optimize` would make of it."""
    report = Report(display_name(source), backend.target.name, command="inspect")
    progress.step("loading")
    declare_states(model := open_model(source, shapes), states)
    feeds = None if samples is None else Samples(samples, model)
    job = lifted_copy(model, backend)
    kernels, timed, future, floats = None, False, None, None
    try:
        kernels = backend.read_kernels(model)
    except RequantError as error:
        refuse_invalid(source)
        report.notes.append(f"kernels are predicted: {error.message}")
    report.notes += kernels.notes if kernels else []
    if kernels is not None and profile:
        progress.step("profiling")
        with _noting(report, "nothing is timed"):
            kernels.profile(feeds)
            timed = True
    if forecast:
        progress.step("trying the rewrites")
        with _noting(report, "`requant optimize` would refuse the model"):
            future = dry_run(lifted_copy(model, backend), backend)
    progress.step("looking for faults")
    if forecast and profile and backend.tunable:
        with _noting(report, "its kernels are not checked"):
            report.findings += hazards.wrong_kernels(model, feeds, backend.runtime)
    if forecast and profile and feeds is not None:
        with _noting(report, "its scales are not tried"):
            report.findings += measured_ruin(model, backend, feeds)
    standing = job if kernels is not None else as_back_ends_read(job)
    if future is not None and not backend.reads_qdq:
        floats = adopt_layers(report, future)
    else:
        add_layers(report, model, standing, backend, kernels)
    if future is not None:
        add_forecast(report, future)
    report.findings += mending_notes(model)
    report.findings += _other_findings(model, job, backend, kernels)
    report.findings += feeds.findings() if feeds else ()
    report.holes = [describe_unquantized(value) for value in unquantized_tensors(job.model)]
    unrounded = any(finding.code == "unrounded-weights" for finding in report.findings)
    report.before = survey = describe_model(source, model, job.editor, unrounded=unrounded)
    survey.integer_layers = sum(layer.integer for layer in report.layers)
    survey.float_layers = len(report.layers) - survey.integer_layers
    survey.nodes = node_statuses(
        model, standing.model, {layer.node: layer for layer in report.layers}, floats, kernels, timed
    )
    if kernels is not None:
        survey.evidence, survey.kernels = "runtime", kernel_times(kernels, timed)
        report.findings += float_ops(survey.nodes, job.model, kernels)
        if timed:
            survey.seconds = sum(kernel.seconds for kernel in kernels.all)
            _rank(report, model, kernels, survey.seconds)
    if ranges:
        progress.step("measuring ranges")
        with _noting(report, "ranges are not measured"):
            report.ranges = measure_ranges(model, job.model, feeds)
    return report


def _other_findings(model: ir.Model, job: Job, backend: Backend, kernels: KernelGraph | None) -> Iterator[Finding]:
    lifted, lifting = job.model, job.editor.report
    for finding in lifting.findings:
        if finding.code == "frozen-inputs":
            message = "weights are listed as inputs, so runtimes neither fold nor pack them"
            remedy = "`requant optimize` takes them off the list"
            yield Finding("weights-as-inputs", "warning", message, notes=finding.notes, help=remedy)
        elif finding.code == "opaque-grid":
            yield replace(finding, message=f"the quantization parameters of `{finding.node}` cannot be analysed")
    yield from hazards.bad_scales(lifted, job.target)
    yield from waste.requantizations(lifted, backend)
    yield from evident_ruin(lifted)
    yield from dynamic_convolutions(model, "requant optimize")
    yield from batch_dependence(model)
    yield from waste.unrounded_weights(model, lifting)
    if kernels is not None:
        yield from waste.dequantized_tables(lifted, kernels, set(map(name_of, nodes_of(model))))
    # Where kernels compute in float32, it is models with 16-bit pairs that get moved to float16.
    wide = any(node_grid(pair).storage.bits == 16 for pair in nodes_of(lifted, PAIR))
    for finding in overflow_findings(lifted):
        yield finding if wide or not backend.computes_in_float32 else replace(finding, severity="note")


def _rank(report: Report, model: ir.Model, kernels: KernelGraph, total: float) -> None:
    """Give each finding that costs time its share."""
    slow = {(layer.cause, layer.node) for layer in report.layers}
    names, charged = set(map(name_of, nodes_of(model))), set()
    for position, finding in enumerate(report.findings):
        costs_time = finding.code in ("float-op", "dynamic-conv", "repeated-dequantization")
        if finding.node in names and (costs_time or (finding.code, finding.node) in slow):
            kernel = kernels.of(finding.node)
            if kernel is not None and kernel not in charged and total:
                charged.add(kernel)
                report.findings[position] = replace(finding, share=min(1.0, kernel.cost / total))
    report.findings.sort(key=lambda finding: -(finding.share or 0))


@contextlib.contextmanager
def _noting(report: Report, consequence: str) -> Iterator[None]:
    """A model that does not run is still worth describing."""
    try:
        yield
    except RequantError as error:
        report.notes.append(f"{consequence}: {error.message}")
