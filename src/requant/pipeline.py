"""load > lift > simplify > complete > fit the target > emit > verify. `passes/order.py` lists the passes."""

import contextlib
import gc
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from requant import progress, tuning
from requant.backends import Format, find_format, load_backend, pass_manager
from requant.backends.backend import Artifact, Backend
from requant.errors import VerificationError
from requant.frontend.inference import infer_operators
from requant.frontend.load import ModelSource, blaming_invalid, display_name, load, refuse_invalid
from requant.frontend.opening import lift_model
from requant.graph.editor import Editor
from requant.graph.interface import Interface, fix_input_shapes
from requant.graph.shapes import infer_shapes
from requant.options import Options, parse_allowances
from requant.passes.choices import Choices
from requant.passes.job import Job
from requant.passes.order import COMPLETE, FIT, SIMPLIFY
from requant.record import Finding, Report
from requant.result import Result
from requant.runtimes.samples import Samples, SampleSource
from requant.verification.baseline import Baseline


def optimize(
    model: ModelSource,
    target: str | None = None,
    format: str = "qdq",
    exact: bool = False,
    allow: Iterable[str] = (),
    samples: SampleSource | None = None,
    scales: str | os.PathLike[str] | None = None,
    verify: bool = True,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    calibration: str = Options.calibration,
    tune: bool = False,
    standard_ops: bool = False,
    integer_io: bool = False,
    channels_last_io: bool = False,
    float16_limit: float = Options.float16_limit,
    float16_headroom: float = Options.float16_headroom,
) -> Result:
    """Compile a quantized ONNX model. The model that is passed in is never changed.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`.
        target: Where the result will run. The default is `ort-cpu`, or the format's own target.
        format: What to write.
        exact: Make only rewrites that keep every bit.
        allow: Names of the lossy rewrites to permit, or `all`.
        samples: Real inputs: an .npz file, a folder of them, or a mapping from input names to arrays.
        scales: A table of tensor ranges that were measured elsewhere.
        verify: Run the result and compare it with the input, region by region.
        input_shapes: Sizes for symbolic dimensions, by input name.
        calibration: How `calibrate` turns samples into a range: `minmax`, `percentile` or `mse`.
        tune: Time the legal alternatives on this machine, and keep the fastest.
        standard_ops: For `integer`, write only ops of the standard domain.
        integer_io: For `integer`, `tflite` and `circle`, take and give codes in place of floats.
        channels_last_io: For `tflite` and `circle`, take and give images with channels last.
        float16_limit: For `float16`, the magnitude that no tensor may pass.
        float16_headroom: For `float16`, how many times under the limit a rescaled tensor stays.

    Raises:
        VerificationError: The result computes something else.
        RequantError: The model or an option cannot be used.
    """
    output = find_format(format)
    backend = load_backend(target or output.default_target)
    shapes = {name: tuple(shape) for name, shape in (input_shapes or {}).items()}
    options = Options(
        exact=exact,
        allow=parse_allowances(allow) | frozenset(() if exact else backend.target.implies),
        scales=None if scales is None else Path(scales),
        calibration=calibration,
        standard_ops=standard_ops,
        integer_io=integer_io,
        channels_last_io=channels_last_io,
        float16_limit=float16_limit,
        float16_headroom=float16_headroom,
    )
    options.check_format(format)
    if tune:
        tuning.check_tunable(backend, format)
    report = Report(display_name(model), backend.target.name, format)
    with blaming_invalid(model):
        artifact = _compile(model, backend, output, options, report, samples, shapes, verify=verify, tune=tune)
    if report.verification.status == "failed":
        remedy = "`--no-verify` writes the result anyway"
        if format == "qdq" and not exact:
            remedy = f"`--exact` makes fewer rewrites, and {remedy}"
        raise VerificationError(f"verification failed: {report.verification.failure}", remedy, report)
    if verify and report.verification.status == "skipped":
        refuse_invalid(model)
    return Result(artifact, report, as_proto=isinstance(model, onnx.ModelProto))


def _compile(
    model: ModelSource,
    backend: Backend,
    output: Format,
    options: Options,
    report: Report,
    samples: SampleSource | None,
    shapes: Mapping[str, tuple[int, ...]],
    *,
    verify: bool,
    tune: bool,
) -> Artifact:
    emit = output.emitter(backend)
    with _collector_paused():
        progress.step("loading")
        original = load(model)
        fix_input_shapes(original, shapes)
        interface = Interface(original, keep_output_shapes=not shapes)
        infer_shapes(original)
        infer_operators(original)
        feeds = None if samples is None else Samples(samples, original)
        work = _copy(original) if verify or tune else original
        progress.step("rewriting")
        job, checkpoints = backend.job(lift_model(work, options, report), feeds), []
        if output.fits_target:
            checkpoints = pass_manager(job, backend, output).run((SIMPLIFY, COMPLETE), checkpoints=verify)
    baseline = Baseline(original, backend.runtime, feeds, checkpoints, options.exact)

    @_collector_paused()
    def finish(job: Job) -> Artifact:
        if output.fits_target:
            pass_manager(job, backend, output).run(FIT)
        if output.fits_target and job.target.caveat:
            job.editor.find(Finding("not-run-on-target", "note", job.target.caveat))
        artifact = emit(job, interface)
        job.layers.write(job.editor)
        return artifact

    if tune:
        choices, finding = tuning.tune(lambda choices: finish(_trial(job, choices)), baseline, verify=verify)
        job = replace(job, choices=choices)
        job.editor.find(finding)
    artifact = finish(job)
    if verify:
        progress.step("verifying")
        report.verification = artifact.verify(baseline)
    return artifact


def _copy(model: ir.Model) -> ir.Model:
    copy = model.clone()
    copy.meta.update(model.meta)
    return copy


def _trial(job: Job, choices: Choices) -> Job:
    """A job on a copy of the model as it stands, whose report is thrown away."""
    return replace(
        job, editor=Editor(_copy(job.model), job.editor.options, Report()), choices=choices, layers=deepcopy(job.layers)
    )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is millions of small live objects, and scanning them for cycles takes half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
