"""`optimize`: compile, verify, mend what went wrong, and give the verdict."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx

from requant import tuning
from requant.backends import find_format, load_backend
from requant.compilation import Compilation
from requant.errors import VerificationError
from requant.frontend.load import ModelSource, blaming_invalid, refuse_invalid
from requant.options import Options, parse_allowances
from requant.record import Report
from requant.recovery.fallback import fall_back
from requant.recovery.mending import mend_losses, spare_joins
from requant.result import Result
from requant.runtimes.child import serving
from requant.runtimes.samples import SampleSource, sample_files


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
    calibration: str = Options.calibration,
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
        allow: Names of the lossy rewrites to permit, or `all`.
        samples: Real inputs: an .npz file, a folder of them, or a mapping from input names to arrays.
        scales: A table of tensor ranges that were measured elsewhere.
        verify: Run the result and compare it with the input, region by region.
        input_shapes: Sizes for symbolic dimensions, by input name.
        calibration: How `calibrate` turns samples into a range: `minmax`, `percentile` or `mse`.
        tune: Time the legal alternatives on this machine, and keep the fastest.
        strict: Also fail on an error finding, a fall-back or a result that is not verified.
        standard_ops: For `integer`, write only ops of the standard domain.
        integer_io: For `integer`, `tflite` and `circle`, take and give codes in place of floats.
        channels_last_io: For `tflite` and `circle`, take and give images with channels last.
        float16_limit: For `float16`, the magnitude that no tensor may pass.
        float16_headroom: For `float16`, how many times under the limit a rescaled tensor stays.

    Raises:
        VerificationError: The result computes something else, has lost an output, or falls short of `strict`.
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
    with blaming_invalid(model):
        compilation = Compilation(model, backend, output, options, samples, shapes, verify=verify, tune=tune)
        attempt = compilation.attempt()
        if attempt.baseline is not None:
            attempt = mend_losses(compilation, fall_back(compilation, spare_joins(compilation, attempt)))
    report = attempt.report
    if report.verification.status == "failed":
        remedy = "`--no-verify` writes the result anyway"
        raise VerificationError(f"verification failed: {report.verification.failure}", remedy, report)
    if verify and report.verification.status == "skipped":
        refuse_invalid(model)
    if strict and (shortfall := _shortfall(report)):
        raise VerificationError(
            f"`--strict` refuses the result: {shortfall}", "without it, the result is written", report
        )
    named = [Path(path) for path in (scales, target) if path is not None and Path(path).suffix]
    read = [*compilation.original.meta["data_files"], *sample_files(samples), *named]
    return Result(attempt.artifact, report, as_proto=isinstance(model, onnx.ModelProto), read=read)


def _shortfall(report: Report) -> str:
    for finding in report.findings:
        if finding.severity == "error" or finding.code == "fell-back":
            return finding.message
    return "" if report.verification.passed else "it is not verified"
