"""requant optimize"""

import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import requant
from requant.cli.arguments import (
    Flag,
    Repeated,
    check_report_path,
    data_files_at_risk,
    parse_shapes,
    parse_values,
    present,
    settings_file,
)
from requant.cli.terminal import working
from requant.execution import child
from requant.options import Options
from requant.record import Report
from requant.report.files import is_html
from requant.support.collector import import_for_good
from requant.support.errors import VerificationError


def optimize(
    model: Path,
    /,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    target: str | None = None,
    format: str | None = None,
    exact: Flag = False,
    allow: Repeated = None,
    samples: Path | None = None,
    preprocess: str | None = None,
    scales: Path | None = None,
    input_shape: Repeated = None,
    input_value: Repeated = None,
    report: Path | None = None,
    rewrites: Flag = False,
    no_verify: Flag = False,
    calibration: str = Options.calibration,
    metric: str | None = None,
    max_drop: float | None = None,
    labels: Path | None = None,
    keep_float: Repeated = None,
    outputs: Repeated = None,
    max_positions: int | None = None,
    repair: Flag = False,
    tune: Flag = False,
    strict: Flag = False,
    standard_ops: Flag = False,
    integer_io: Flag = False,
    channels_last_io: Flag = False,
    float16_limit: float = Options.float16_limit,
    float16_headroom: float = Options.float16_headroom,
) -> None:
    """Compile a quantized model, verify the result, and write it.

    Args:
        model: A quantized ONNX model, or a folder of them such as a Hugging Face repository.
        output: Where to write the result. For a folder, another folder.
        target: Where the result will run. A name or a .toml file; by default ort-cpu, or the format's own target.
        format: qdq, native, c, integer, primitives, float16, relax, tflite or circle. By default, the output's suffix
            chooses.
        exact: Make only rewrites that keep every bit.
        allow: Permit a lossy rewrite: calibrate, weights, merge-grids, regrid or all. `loss` accepts a loss of accuracy
            that would fail the command, and is no part of `all`. Can be repeated.
        samples: An .npz with one array per input, a folder of them or of images, or a .txt with a text on each line.
        preprocess: For images: imagenet, unit, raw, a .toml or a .json file. For any files: module:function.
        scales: A table of tensor ranges that were measured elsewhere.
        input_shape: NAME=1,3,224,224 fixes symbolic dimensions. Can be repeated.
        input_value: NAME=16000 makes an input a constant, so that an If on it folds. Can be repeated.
        report: Also write the report, to a .json or .html file.
        rewrites: Name each kind of rewrite that was made.
        no_verify: Do not run the result.
        calibration: minmax, percentile or mse.
        metric: Score the result: top1, top5, perplexity, agreement, cosine, kl, detections, sqnr or module:function.
        max_drop: Give the fastest result whose metric is worse by at most this. 0.01 is one point of top1.
        labels: A CSV of file,label, or an .npy in the order of the samples. Subfolders of images are classes too.
        keep_float: Leave nodes in float, by name, glob or op type. Can be repeated.
        outputs: Cut the model at this tensor or node, which becomes an output. Can be repeated.
        max_positions: Read rotary angles from tables of this many positions, instead of computing them in float.
        repair: Replace or remove the Q/DQ pairs that ruin the model. It needs samples.
        tune: Time the legal alternatives on this machine, and keep the fastest.
        strict: Also fail if a fall-back was needed.
        standard_ops: For integer, write only ops of the standard domain.
        integer_io: For integer, tflite, circle, native and c, take and give integers in place of floats.
        channels_last_io: For tflite, circle, native and c, take and give images with channels last.
        float16_limit: For float16, the magnitude that no tensor may pass.
        float16_headroom: For float16, how many times under the limit a rescaled tensor stays.
    """
    if not no_verify:
        child.start()  # it imports its runtime while this process imports the compiler
    import_for_good("requant.pipeline")
    from requant.backends.destination import check_output, choose_format
    from requant.commands.before_after import surveying
    from requant.samples.sources import open_optional, sample_files

    chosen, shapes, values = choose_format(format, output), parse_shapes(input_shape), parse_values(input_value)
    options: dict[str, Any] = {
        "target": target,
        "exact": exact,
        "allow": allow or (),
        "scales": scales,
        "verify": not no_verify,
        "input_values": values,
        "calibration": calibration,
        "metric": metric,
        "max_drop": max_drop,
        "labels": labels,
        "keep_float": keep_float or (),
        "outputs": outputs or (),
        "max_positions": max_positions,
        "repair": repair,
        "tune": tune,
        "strict": strict,
        "standard_ops": standard_ops,
        "integer_io": integer_io,
        "channels_last_io": channels_last_io,
        "float16_limit": float16_limit,
        "float16_headroom": float16_headroom,
    }
    read = [scales, labels, settings_file(target), settings_file(preprocess)]

    def compile_folder() -> Report:
        from requant.commands.folder import optimize_folder

        check_report_path(report, others=[samples, *read, *model.rglob("*.json")])
        return optimize_folder(model, output, chosen, samples, preprocess, shapes, options)

    def compile_file() -> Report:
        source = open_optional(samples, preprocess, model)
        read.extend(sample_files(source))
        check_output(output, chosen, model, [*read, *data_files_at_risk(output, model)])
        check_report_path(report, model, others=[output, *read])
        result = requant.optimize(model, format=chosen.name, samples=source, input_shapes=shapes, **options)
        result.report.result, page = output.name, report is not None and is_html(report)
        with surveying(result, model, output, source, shapes, values, target=target, run=not no_verify, page=page):
            result.save(output)
        return result.report

    try:
        with working():
            record = compile_folder() if os.path.isdir(model) else compile_file()  # noqa: PTH112, as this never raises
    except VerificationError as error:
        present(error.report, report, rewrites=rewrites)
        raise
    present(record, report, rewrites=rewrites)
