"""requant race"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import requant
from requant.cli.arguments import Flag, Repeated, check_report_path, parse_shapes, parse_states, present, settings_file
from requant.cli.terminal import working
from requant.execution import child
from requant.support.errors import VerificationError


def race(
    model: Path,
    /,
    *libraries: Path,
    samples: Path | None = None,
    allow: Repeated = None,
    threads: int = 1,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"])] = None,
    runtime: Repeated = None,
    seconds: float = 3.0,
    preprocess: str | None = None,
    input_shape: Repeated = None,
    state: Repeated = None,
    json: Flag = False,
    report: Path | None = None,
) -> None:
    """Compile for every installed runtime, and say which file to ship on which.

    Args:
        model: A quantized ONNX model.
        libraries: Native libraries that were compiled from it before, to race as well.
        samples: Real inputs: an .npz or .npy file, a folder of .npz files or images, or a .txt file.
        allow: Permit a lossy rewrite: calibrate, weights, merge-grids, regrid or all. `loss` lets a file that has lost
            accuracy win; `all` does not include it. Can be repeated.
        threads: How many threads each contender may use.
        output: A folder for the verified results.
        runtime: Race only native, onnxruntime, openvino, litert, onert or tvm. Can be repeated.
        seconds: How long to keep timing. Each contender that is timed runs at least five times.
        preprocess: How files become inputs: imagenet, unit, raw, a .toml or .json file, or module:function.
        input_shape: Fix an input's symbolic sizes, as NAME=1,3,224,224. Can be repeated.
        state: Feed an output back to an input, as INPUT=OUTPUT, if requant does not find that. Can be repeated.
        json: Print the report as JSON.
        report: Also write the report, to a .json or .html file.
    """
    child.start()
    from requant.backends.registry import racing_engines

    results = [output / each.file_name(model) for each in racing_engines(runtime or ())] if output else []
    check_report_path(report, model, others=[*libraries, samples, settings_file(preprocess), *results])
    shapes = parse_shapes(input_shape)
    try:
        with working():
            record = requant.race(
                model,
                samples,
                allow=allow or (),
                threads=threads,
                output=output,
                runtimes=runtime or (),
                seconds=seconds,
                input_shapes=shapes,
                states=parse_states(state),
                preprocess=preprocess,
                libraries=libraries,
            )
    except VerificationError as error:
        present(error.report, report, json=json)
        raise
    present(record, report, json=json)
