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
    parse_states,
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
    state: Repeated = None,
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
        target: Where the result will run: a name such as openvino, qnn or ethos-u, or a .toml file. By default
            ort-cpu, or the format's own target.
        format: qdq, native, c, integer, primitives, float16, relax, tflite or circle. By default, it follows from the
            output's suffix.
        exact: Make only rewrites that keep every bit.
        allow: Permit a lossy rewrite: calibrate, weights, merge-grids, regrid or all. `loss` accepts a loss of accuracy
            that would fail the command; `all` does not include it. Can be repeated.
        samples: Real inputs: an .npz or .npy file, a folder of .npz files or images, or a .txt file.
        preprocess: How files become inputs: imagenet, unit, raw, a .toml or .json file, or module:function.
        scales: A table of tensor ranges that were measured elsewhere.
        input_shape: Fix an input's symbolic sizes, as NAME=1,3,224,224. Can be repeated.
        state: Feed an output back to an input, as INPUT=OUTPUT, if requant does not find that. Can be repeated.
        input_value: Replace an input with a constant, as NAME=16000, NAME=true or NAME=1,2. Can be repeated.
        report: Also write the report, to a .json or .html file.
        rewrites: List the rewrites that were made.
        no_verify: Write the result without checking it, even if it has errors.
        calibration: How ranges are measured: minmax, percentile or mse.
        metric: Score the result: top1, top5, perplexity, agreement, cosine, kl, detections, sqnr or module:function.
        max_drop: Give the fastest result whose metric is worse by at most this. 0.01 is one point of top1.
        labels: A CSV of file,label, or an .npy in the order of the samples. By default, subfolders are the classes.
        keep_float: Leave nodes in float, by name, glob or op type. Can be repeated.
        outputs: Cut the model at this tensor or node, which becomes an output. Can be repeated.
        max_positions: For a language model, use tables of this many rotary positions in place of float arithmetic.
        repair: Replace or remove the activation scales that ruin the model's accuracy. Needs samples.
        tune: Time other ways to write each layer on this machine, and keep the fastest.
        strict: Also fail if a region had to fall back to its original form.
        standard_ops: With `--format integer`, write only standard ONNX ops.
        integer_io: Make inputs and outputs quantized values. For the formats integer, tflite, circle, native and c.
        channels_last_io: Put the channels of inputs and outputs last. For the formats tflite, circle, native and c.
        float16_limit: With `--format float16`, the largest magnitude that a tensor may have.
        float16_headroom: With `--format float16`, the factor by which rescaled or measured tensors stay under that.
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
        "states": parse_states(state),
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
        with surveying(
            result,
            model,
            output,
            source,
            shapes,
            values,
            options["states"],
            target=target,
            run=not no_verify,
            page=page,
            outputs=outputs or (),
        ):
            result.save(output)
        return result.report

    try:
        with working():
            record = compile_folder() if os.path.isdir(model) else compile_file()  # noqa: PTH112, as this never raises
    except VerificationError as error:
        present(error.report, report, rewrites=rewrites)
        raise
    present(record, report, rewrites=rewrites)
