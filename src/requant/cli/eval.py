"""requant eval"""

from pathlib import Path

import requant
from requant.cli.arguments import Flag, Repeated, check_report_path, parse_shapes, parse_states, present, settings_file
from requant.cli.terminal import working
from requant.execution import child


def eval(
    *models: Path,
    samples: Path,
    labels: Path | None = None,
    metric: Repeated = None,
    preprocess: str | None = None,
    runtime: str | None = None,
    input_shape: Repeated = None,
    state: Repeated = None,
    json: Flag = False,
    report: Path | None = None,
) -> None:
    """Score models side by side, on your own samples.

    Args:
        models: ONNX models, TFLite models or native libraries. Differences are to the first.
        samples: Real inputs: an .npz or .npy file, a folder of .npz files or images, or a .txt file.
        labels: A CSV of file,label, or an .npy in the order of the samples. By default, subfolders are the classes.
        metric: top1, top5, perplexity, agreement, cosine, kl, detections, sqnr or module:function. Can be repeated.
        preprocess: How files become inputs: imagenet, unit, raw, a .toml or .json file, or module:function.
        runtime: Where ONNX models run: onnxruntime, openvino, qnn or tvm.
        input_shape: Fix an input's symbolic sizes, as NAME=1,3,224,224. Can be repeated.
        state: Feed an output back to an input, as INPUT=OUTPUT, if requant does not find that. Can be repeated.
        json: Print the report as JSON.
        report: Also write the report, to a .json or .html file.
    """
    child.start()
    check_report_path(report, *models, others=[samples, labels, settings_file(preprocess)])
    shapes = parse_shapes(input_shape)
    with working():
        record = requant.evaluate(
            models,
            samples,
            labels=labels,
            metrics=metric or (),
            runtime=runtime,
            preprocess=preprocess,
            input_shapes=shapes,
            states=parse_states(state),
        )
    present(record, report, json=json)
