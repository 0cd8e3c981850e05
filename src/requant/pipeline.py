"""`optimize`: compile, verify, mend what went wrong, and give the verdict."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from numpy.typing import ArrayLike

from requant import tuning
from requant.accuracy import LabelSource, MetricSource
from requant.backends.registry import check_options, find_format, load_backend
from requant.compilation import Compilation
from requant.decoders.states import StateNames, declare_states
from requant.execution.child import serving
from requant.frontend.load import ModelSource, blaming_invalid, display_name, load, refuse_invalid
from requant.options import Options, one_or_many, parse_allowances
from requant.passes.cut import cut
from requant.passes.input_values import fix_input_values
from requant.record import Finding
from requant.recovery.goal import AccuracyGoal
from requant.recovery.ruin import ruin_of_input
from requant.recovery.verdict import give_verdict
from requant.result import Result
from requant.samples.preprocess import PreprocessSource
from requant.samples.sources import SampleSource, open_optional, sample_files
from requant.support.collector import collector_paused

_NO_GRID = ("no-input-grid", "no-output-grid", "float-weights")


@serving()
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
    input_values: Mapping[str, ArrayLike] | None = None,
    states: StateNames | None = None,
    calibration: str = Options.calibration,
    preprocess: PreprocessSource | None = None,
    metric: MetricSource | None = None,
    max_drop: float | None = None,
    labels: LabelSource | None = None,
    keep_float: Iterable[str] = (),
    outputs: Iterable[str] = (),
    max_positions: int | None = None,
    repair: bool = False,
    tune: bool = False,
    strict: bool = False,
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
        allow: Names of the lossy rewrites to permit, or `all`. `loss` accepts a loss that `max_drop` does not bound.
        samples: Real inputs: an .npz file, a folder of them or of images, a mapping from input names to arrays,
            an iterable of feeds, or a CalibrationDataReader.
        scales: A table of tensor ranges that were measured elsewhere.
        verify: Run the result and compare it with the input, region by region.
        input_shapes: Sizes for symbolic dimensions, by input name.
        input_values: Values for inputs that are settings, by name. They become constants, and are inputs no more.
        states: For each input that is fed back, its output, where the graph does not show it.
        calibration: How `calibrate` turns samples into a range: `minmax`, `percentile` or `mse`.
        preprocess: For images: `imagenet`, `unit`, `raw`, a .toml or a .json file. For any files: a function.
        metric: What the result is scored in, as for `evaluate`. By default, one that needs no labels.
        max_drop: Give the fastest result whose `metric` is worse by at most this, in the metric's own unit.
        labels: A CSV of `file,label`, an .npy, or an array in the order of the samples.
        keep_float: Nodes to leave in float, by name, glob or op type.
        outputs: Tensors or nodes at which to cut the model. They become its outputs.
        max_positions: Read rotary angles from tables of this many positions, instead of computing them in float.
        repair: Replace or remove the Q/DQ pairs that ruin the model. It needs samples.
        tune: Time the legal alternatives on this machine, and keep the fastest.
        strict: Also fail if a fall-back was needed.
        standard_ops: For `integer`, write only ops of the standard domain.
        integer_io: For `integer`, `tflite`, `circle`, `native` and `c`, take and give integers in place of floats.
        channels_last_io: For `tflite`, `circle`, `native` and `c`, take and give images with channels last.
        float16_limit: For `float16`, the magnitude that no tensor may pass.
        float16_headroom: For `float16`, how many times under the limit a rescaled tensor stays.

    Raises:
        VerificationError: The result is wrong, cannot be verified, would not load in its consumer, has a loss that
            was not accepted, or misses `max_drop` or `strict`.
        RequantError: The model or an option cannot be used.
    """
    output = find_format(format)
    backend = load_backend(target or output.default_target)
    shapes = {name: tuple(shape) for name, shape in (input_shapes or {}).items()}
    implied = [*backend.target.implies, *["calibrate"] * integer_io]  # a port needs a scale to hold integers
    options = Options(
        exact=exact,
        allow=parse_allowances(allow) | frozenset(() if exact else implied),
        scales=None if scales is None else Path(scales),
        calibration=calibration,
        standard_ops=standard_ops,
        integer_io=integer_io,
        channels_last_io=channels_last_io,
        float16_limit=float16_limit,
        float16_headroom=float16_headroom,
        keep_float=one_or_many(keep_float),
        max_positions=max_positions,
    )
    check_options(options, output)
    if tune:
        tuning.check_tunable(backend, output)
    samples = open_optional(samples, preprocess, model)
    goal = AccuracyGoal.of(samples, metric, labels, max_drop, repair=repair, verify=verify, exact=exact)
    source, data_files = model, set[Path]()
    if (outputs := one_or_many(outputs)) or input_values or states:
        with blaming_invalid(model):
            source = load(model)
            if input_values:
                fix_input_values(source, input_values)
            if outputs:
                cut(source, outputs)
            declare_states(source, states)
        data_files.update(source.meta["data_files"])
    # Verification and repair leave large arrays in cycles. Without them, one collection at the end is enough.
    with blaming_invalid(source), contextlib.nullcontext() if verify or repair or tune else collector_paused():
        repaired = goal.repaired(source, shapes, backend, options, samples)
        data_files.update(repaired.ruined.meta["data_files"] if repaired.ruined else ())
        compilation = Compilation(
            repaired.model or source, backend, output, options, samples, shapes, verify=verify, tune=tune
        )
        remarks = list(compilation.samples.findings(labels)) if compilation.samples else []
        remarks += ruin_of_input(compilation, run=verify, repaired=repair)
        attempt = goal.compile(compilation, repaired)
    report = attempt.report
    report.model, report.repairs = display_name(model), repaired.report.repairs
    report.rewrites[:0] = repaired.report.rewrites
    findings = [*remarks, *(each for each in repaired.report.findings if each not in report.findings), *report.findings]
    report.findings = [
        _if_meant(each, attempt.exclusions.exact_only if report.budget else repaired.exact_only) for each in findings
    ]
    if verify and report.verification.status == "skipped":
        refuse_invalid(source)
    give_verdict(report, backend, options, verify=verify, budgeted=max_drop is not None, strict=strict)
    named = [
        Path(path)
        for path in (scales, target, preprocess, labels)
        if isinstance(path, str | os.PathLike) and Path(path).suffix
    ]
    read = [*data_files, *compilation.original.meta["data_files"], *sample_files(samples), *named]
    return Result(attempt.artifact, report, as_proto=isinstance(model, onnx.ModelProto), source=model, read=read)


def _if_meant(finding: Finding, exact_only: frozenset[str]) -> Finding:
    """A layer that is in float on purpose needs no warning, and no advice."""
    meant = finding.code == "kept-float" or (finding.node in exact_only and finding.code in _NO_GRID)
    return replace(finding, severity="note", help="") if meant else finding
