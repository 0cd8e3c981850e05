"""requant inspect"""

from pathlib import Path

from requant.cli.arguments import Flag, Repeated, check_report_path, parse_shapes, parse_states, present, settings_file
from requant.cli.terminal import working
from requant.execution import child
from requant.report.files import is_html


def inspect(
    model: Path,
    /,
    *,
    target: str = "ort-cpu",
    samples: Path | None = None,
    preprocess: str | None = None,
    input_shape: Repeated = None,
    state: Repeated = None,
    json: Flag = False,
    report: Path | None = None,
    no_profile: Flag = False,
) -> None:
    """Show what runs on integers, what does not, and why.

    Args:
        model: An ONNX model. It is not changed.
        target: Where the model will run: ort-cpu, openvino, qnn, tensorrt, generic, or a .toml file.
        samples: Real inputs: an .npz or .npy file, a folder of .npz files or images, or a .txt file.
        preprocess: How files become inputs: imagenet, unit, raw, a .toml or .json file, or module:function.
        input_shape: Fix an input's symbolic sizes, as NAME=1,3,224,224. Can be repeated.
        state: Feed an output back to an input, as INPUT=OUTPUT, if requant does not find that. Can be repeated.
        json: Print the report as JSON, with every node by name.
        report: Also write the report, to a .json or .html file.
        no_profile: Do not run the model.
    """
    child.start()
    check_report_path(report, model, others=[samples, settings_file(target), settings_file(preprocess)])
    shapes = parse_shapes(input_shape)
    with working():
        from requant.inspection.examine import inspect

        ranges = report is not None and is_html(report)
        record = inspect(
            model,
            target,
            samples,
            input_shapes=shapes,
            states=parse_states(state),
            preprocess=preprocess,
            profile=not no_profile,
            ranges=ranges,
        )
    present(record, report, json=json)
