"""requant verify"""

from pathlib import Path

from requant.cli.arguments import Flag, Repeated, check_report_path, parse_shapes, parse_states, present, settings_file
from requant.cli.terminal import working
from requant.execution import child
from requant.record import Report
from requant.support.errors import InputError


def verify(
    original: Path,
    result: Path | None = None,
    /,
    *,
    samples: Path | None = None,
    preprocess: str | None = None,
    runtime: str | None = None,
    input_shape: Repeated = None,
    state: Repeated = None,
    json: Flag = False,
    report: Path | None = None,
) -> int:
    """Compare two versions of a model, and name the first wrong layer.

    Args:
        original: The model to trust. It runs as the reference: ONNX Runtime with graph optimization off.
        result: The model to check: ONNX, TFLite or a native library. With `--runtime`, the default is the original.
        samples: Real inputs: an .npz or .npy file, a folder of .npz files or images, or a .txt file.
        preprocess: How files become inputs: imagenet, unit, raw, a .toml or .json file, or module:function.
        runtime: Run the result in onnxruntime, openvino, qnn or tvm, with that runtime's optimizer on.
        input_shape: Fix an input's symbolic sizes, as NAME=1,3,224,224. Can be repeated.
        state: Feed an output back to an input, as INPUT=OUTPUT, if requant does not find that. Can be repeated.
        json: Print the report as JSON, with every region.
        report: Also write the report, to a .json or .html file.
    """
    if result is None and runtime is None:
        raise InputError("there is nothing to compare the model with", "give a second model, or `--runtime NAME`")
    child.start()
    check_report_path(report, original, result, others=[samples, settings_file(preprocess)])
    result, shapes = result or original, parse_shapes(input_shape)
    with working():
        from requant.commands.verify import verify

        record = verify(
            original, result, samples, runtime, input_shapes=shapes, states=parse_states(state), preprocess=preprocess
        )
    alike = original.name == result.name and original != result
    names = (str(original), str(result)) if alike else (original.name, result.name)
    from requant.verification.gate import findings_of

    findings = [finding for finding in findings_of(record) if finding.severity != "error"]  # those are the failure
    present(
        Report(names[0], findings=findings, verification=record, command="verify", result=names[1]), report, json=json
    )
    return 0 if record.passed else 1
