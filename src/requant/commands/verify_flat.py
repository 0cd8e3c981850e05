"""`verify` for a .tflite file or a native library. They have no marks of where to cut, so only outputs are compared."""

import math

from requant.commands.loading import load_own_file
from requant.execution.executable import Executable
from requant.execution.metrics import sqnr_db
from requant.execution.session import Feed
from requant.frontend.load import ModelSource, load
from requant.frontend.opening import Shapes, open_model
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.record import Verification
from requant.samples.samples import Samples, SampleSource
from requant.support.errors import InputError, RunError
from requant.verification.baseline import new_record
from requant.verification.gate import FAITHFUL_DB, USABLE_DB, add_outputs, fail_by_loss, fail_by_use
from requant.verification.reference import MOST_SAMPLES, Reference
from requant.verification.replay import Column
from requant.verification.rounding_noise import rounds_activations
from requant.verification.variations import Variations

_END_TO_END = "a file that is no ONNX model is compared end to end only, so a small fault may pass for rounding"


def verify_flat(
    original: ModelSource, result: ModelSource, samples: SampleSource | None, shapes: Shapes | None
) -> Verification:
    """An ONNX model is the reference, on whichever side it is. With no regions to clear it, any loss fails."""
    first, second = load_own_file(original), load_own_file(result)
    if first is not None and second is not None:
        return _both_flat(first, second, samples)
    untouched, flat = load(result if first else original), first or second
    assert flat is not None
    model = open_model(untouched, shapes)
    reference = Reference.of(model, None if samples is None else Samples(samples, model), untouched)
    cases = reference.require().without_empty().keeping(lambda feed: flat.fitted(feed) is not None)
    record, names = new_record(reference, flat.runtime), list(map(name_of, model.graph.outputs))
    record.variation_count, record.notes = len(cases.all) - cases.typical, [_END_TO_END]
    if len(cases.all) < len(reference.cases.all):
        record.unexercised.append("the sizes that only the ONNX model takes")
    try:
        gots = _columns(flat, [(case.feed, dict(zip(names, case.outputs, strict=True))) for case in cases.all])
        if (rollout := cases.rollout) and all(flat.fitted(step.feed) is not None for step in rollout.steps):

            def step(feed: Feed) -> list[Array]:
                like = dict(zip(names, rollout.like(feed), strict=True))
                return [column[0] for column in _columns(flat, [(feed, like)])]

            cases = cases.decoded_by(step)
    except RunError as error:
        record.fail_to_run(f"the file does not run in {flat.runtime}", error.message)
        return record
    add_outputs(record, reference, cases, gots, FAITHFUL_DB if rounds_activations(model) else USABLE_DB)
    for loss in record.losses:
        fail_by_loss(record, loss)
    for check in (check for check in record.decoding if check.loss):
        fail_by_use(record, check)
    return record


def _both_flat(original: Executable, result: Executable, samples: SampleSource | None) -> Verification:
    """With no graph, there is no measure of the model's own rounding noise."""
    if samples is None:
        feeds = [Variations(lambda feed: list(original.run(feed).values()), original.model).usual().feed]
    else:
        feeds = Samples(samples, original.model).spread(MOST_SAMPLES)
    wants = [original.run(feed) for feed in feeds]
    record = Verification("passed", result.runtime, "generated" if samples is None else "samples", len(feeds))
    record.notes.append(_END_TO_END)
    for name, gots in zip(wants[0], _columns(result, list(zip(feeds, wants, strict=True))), strict=True):
        record.outputs_db[name] = decibels = sqnr_db([want[name] for want in wants], gots)
        if decibels < FAITHFUL_DB:
            kept = f"keeps {decibels:.1f} dB" if math.isfinite(decibels) else "cannot be compared"
            record.fail_at(f"the output `{name}` {kept}, and two such files must agree to {FAITHFUL_DB:g} dB", name)
    return record


def _columns(flat: Executable, cases: list[tuple[Feed, Feed]]) -> list[Column]:
    rows = []
    for feed, wants in cases:
        if (fitted := flat.fitted(feed)) is None:
            ports = ", ".join(f"`{value.name}` {value.shape}" for value in fed_inputs(flat.model))
            raise InputError(
                f"the compiled file takes other inputs: {ports}", "`--input-shape` fixes the model's sizes"
            )
        rows.append(flat.run(fitted, dict(wants)).values())
    return [list(column) for column in zip(*rows, strict=True)]
