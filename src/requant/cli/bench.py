"""requant bench"""

from pathlib import Path

from requant.cli.arguments import Flag, Repeated, check_report_path, parse_shapes, parse_states, present, settings_file
from requant.cli.terminal import working
from requant.options import check_timing
from requant.record import Report
from requant.support.errors import InputError


def bench(
    *models: Path,
    samples: Path | None = None,
    preprocess: str | None = None,
    runtime: str = "onnxruntime",
    threads: int = 1,
    seconds: float = 3.0,
    input_shape: Repeated = None,
    state: Repeated = None,
    json: Flag = False,
    report: Path | None = None,
) -> None:
    """Time models against each other, on each shape of the samples.

    Args:
        models: ONNX models, TFLite models or native libraries. Ratios are to the first.
        samples: Real inputs: an .npz or .npy file, a folder of .npz files or images, or a .txt file.
        preprocess: How files become inputs: imagenet, unit, raw, a .toml or .json file, or module:function.
        runtime: Where ONNX models run: onnxruntime, openvino, qnn or tvm.
        threads: How many threads each model may use.
        seconds: How long to keep timing, for all shapes together. Each model runs at least five times.
        input_shape: Fix an input's symbolic sizes, as NAME=1,3,224,224. Can be repeated.
        state: Feed an output back to an input, as INPUT=OUTPUT, if requant does not find that. Can be repeated.
        json: Print the report as JSON.
        report: Also write the report, to a .json or .html file.
    """
    if not models:
        raise InputError("there is no model to time", "give the paths of one or more models")
    check_timing(threads, seconds)
    check_report_path(report, *models, others=[samples, settings_file(preprocess)])
    shapes = parse_shapes(input_shape)
    with working():
        from requant.commands.bench import bench
        from requant.samples.sources import open_optional

        timings = bench(
            models,
            open_optional(samples, preprocess, models[0]),
            runtime,
            threads,
            seconds,
            shapes,
            parse_states(state),
        )
    present(Report(timings[0].model, command="bench", timings=timings), report, json=json)
