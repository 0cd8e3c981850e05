"""`verify`: open two versions of a model, and compare them."""

import onnx_ir as ir

from requant.backends.registry import engine_of_file, find_runtime
from requant.commands.verify_flat import verify_flat
from requant.decoders.states import StateNames, declare_states
from requant.execution.child import serving
from requant.frontend.load import ModelSource, blaming_invalid, load
from requant.frontend.opening import Shapes, open_model
from requant.graph.interface import fed_inputs
from requant.record import Verification
from requant.samples.extremes import with_extremes
from requant.samples.preprocess import PreprocessSource
from requant.samples.samples import Samples, SampleSource
from requant.samples.sources import open_optional
from requant.support import progress
from requant.support.errors import InputError, RunError
from requant.verification.comparison.compare import compare
from requant.verification.reference import Reference
from requant.verification.runtime import REFERENCE


@serving()
def verify(
    original: ModelSource,
    result: ModelSource,
    samples: SampleSource | None = None,
    runtime: str | None = None,
    *,
    input_shapes: Shapes | None = None,
    states: StateNames | None = None,
    preprocess: PreprocessSource | None = None,
) -> Verification:
    """Compare two versions of a model layer by layer, each layer on the original's own inputs.

    The record that is returned is true if they agree up to rounding. If not, `first_wrong` is the first wrong layer.

    Args:
        original: The model to trust: a path, an `onnx.ModelProto` or an `onnx_ir.Model`.
        result: The model to check. It may be the same one, to check a runtime. A .tflite file or a native
            library is compared end to end.
        samples: Real inputs. Without them, inputs are generated.
        runtime: Where the result runs: `onnxruntime`, `openvino`, `qnn` or `tvm`. By default it runs as the
            original does, in ONNX Runtime with graph optimization off.
        input_shapes: Sizes for symbolic dimensions, by the original's input names.
        states: For each input that is fed back, its output, where the graph does not show it.
        preprocess: For images: `imagenet`, `unit`, `raw`, a .toml or a .json file. For any files: a function.

    Raises:
        RequantError: The original does not run, or the models do not have the same inputs and outputs.
    """
    samples = open_optional(samples, preprocess, original)
    progress.step("loading")
    if engine := engine_of_file(original) or engine_of_file(result):
        if runtime not in (None, engine.name):
            raise InputError(f"{runtime} runs no file for {engine.name}", "leave `--runtime` out")
        return verify_flat(original, result, samples, input_shapes, states)
    where = find_runtime(runtime) if runtime else REFERENCE
    declare_states(untouched := load(original), states)
    theirs, ours = open_model(untouched, input_shapes), open_model(result, input_shapes, skip_unknown=True)
    _match_interfaces(theirs, ours)
    progress.step("running the original")
    try:
        with blaming_invalid(original):
            feeds = None if samples is None else with_extremes(Samples(samples, theirs), theirs)
            reference = Reference.of(theirs, feeds, untouched, shown=ours)
            reference.require()
    except RunError as error:
        remedy = error.remedy or "`verify` needs an original that ONNX Runtime runs; `requant inspect` does not"
        raise RunError(f"not verified, as the original does not run. {error.message}", remedy) from error
    record = compare(reference, ours, where)
    record.notes += [finding.message for finding in feeds.findings()] if feeds else []
    return record


def _match_interfaces(original: ir.Model, result: ir.Model) -> None:
    """Inputs and outputs pair up by name if they can, and else by position."""
    remedy = "`verify` compares two versions of one model"
    sides = {
        "input": (fed_inputs(original), fed_inputs(result)),
        "output": (original.graph.outputs, result.graph.outputs),
    }
    for role, (theirs, ours) in sides.items():
        if len(theirs) != len(ours):
            raise InputError(f"the original has {len(theirs)} {role}s and the result has {len(ours)}", remedy)
        named = {value.name: value for value in ours}
        paired = [named[v.name] for v in theirs] if set(named) == {v.name for v in theirs} else list(ours)
        if role == "output":
            result.graph.outputs[:] = paired
            continue
        for wanted, value in zip(theirs, paired, strict=True):
            if value.dtype != wanted.dtype:
                raise InputError(
                    f"the input `{wanted.name}` is {wanted.dtype}, but {value.dtype} in the result", remedy
                )
            value.name = wanted.name
