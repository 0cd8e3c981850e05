"""`verify` for a .tflite file or a native library. They have no marks of where to cut, so only outputs are compared."""

import itertools
import math
from dataclasses import replace

import onnx_ir as ir

from requant.commands.loading import load_own_file
from requant.decoders.states import StateNames, declare_states
from requant.execution.executable import Executable, Outputs
from requant.execution.metrics import sqnr_db
from requant.execution.session import Feed
from requant.frontend.load import ModelSource, load
from requant.frontend.opening import Shapes, open_model
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.record import Verification
from requant.samples.extremes import with_extremes
from requant.samples.samples import Samples, SampleSource
from requant.samples.streams import Frame, States, on_own_state
from requant.support.errors import InputError, RunError
from requant.verification.baseline import new_record
from requant.verification.gate import FAITHFUL_DB, USABLE_DB, add_outputs, fail_by_loss, fail_by_use
from requant.verification.reference import MOST_SAMPLES, Reference
from requant.verification.replay import Column
from requant.verification.rounding_noise import rounds_activations
from requant.verification.variations import Variations

_END_TO_END = "a file that is no ONNX model is compared end to end only, so a small fault may pass for rounding"


def verify_flat(
    original: ModelSource,
    result: ModelSource,
    samples: SampleSource | None,
    shapes: Shapes | None,
    states: StateNames | None,
) -> Verification:
    """An ONNX model is the reference, on whichever side it is. With no regions to clear it, any loss fails."""
    first, second = load_own_file(original), load_own_file(result)
    if first is not None and second is not None:
        declare_states(first.model, states)
        return _both_flat(first, second, samples)
    untouched, flat = load(result if first else original), first or second
    assert flat is not None
    declare_states(model := open_model(untouched, shapes), states)
    feeds = None if samples is None else with_extremes(Samples(samples, model), model)
    reference = Reference.of(model, feeds, untouched)
    cases = reference.require().without_empty().keeping(lambda feed: flat.fitted(feed) is not None)
    record, names = new_record(reference, flat.runtime), list(map(name_of, model.graph.outputs))
    record.variation_count, record.notes = len(cases.all) - cases.typical, [_END_TO_END, *reference.notes]
    if len(cases.all) < len(reference.cases.all):
        record.unexercised.append("the sizes that only the ONNX model takes")
    try:
        gots = _columns(flat, [(case.feed, dict(zip(names, case.outputs, strict=True))) for case in cases.all])
        taken = [each for each in cases.rollouts if all(flat.fitted(step.feed) is not None for step in each.steps)]

        def step(feed: Feed) -> list[Array]:
            return list(_outputs(flat, feed, dict(zip(names, cases.like(feed), strict=True))).values())

        cases = replace(cases, rollouts=taken).rolled_out_by(step)
    except RunError as error:
        record.fail_to_run(f"the file does not run in {flat.runtime}", error.message)
        return record
    add_outputs(record, reference, cases, gots, FAITHFUL_DB if rounds_activations(model) else USABLE_DB)
    _check_state_ports(record, model, flat)
    for loss in record.losses:
        fail_by_loss(record, loss)
    for check in (check for check in record.decoding if check.loss):
        fail_by_use(record, check)
    return record


def _check_state_ports(record: Verification, model: ir.Model, flat: Executable) -> None:
    """The rollout feeds back real values, and a caller copies bytes."""
    taken, given = ({port.name: port.grid for port in ports} for ports in (flat.stored_inputs, flat.stored_outputs))
    for name, place in States(model).places.items():
        output = name_of(model.graph.outputs[place])
        if (ours := taken.get(name)) and (theirs := given.get(output)) and ours != theirs:
            record.fail_at(f"the state `{name}` has {ours}, but `{output}`, which is fed back, has {theirs}", name)


def _both_flat(original: Executable, result: Executable, samples: SampleSource | None) -> Verification:
    """With no graph, there is no measure of the model's own rounding noise."""
    if samples is None:
        feeds = [Variations(lambda feed: list(original.run(feed).values()), original.model).usual().feed]
    else:
        feeds = Samples(samples, original.model).spread(MOST_SAMPLES)
    wants = list(map(on_own_state(lambda _, feed: original.run(feed)), itertools.count(), feeds))
    run = on_own_state(lambda _, feed: _outputs(result, feed, wants[0]))
    rows = [
        run(0, feed) if isinstance(feed, Frame) else _outputs(result, feed, want)
        for feed, want in zip(feeds, wants, strict=True)
    ]
    record = Verification("passed", result.runtime, "generated" if samples is None else "samples", len(feeds))
    record.notes.append(_END_TO_END)
    for name in wants[0]:
        record.outputs_db[name] = decibels = sqnr_db([want[name] for want in wants], [row[name] for row in rows])
        if decibels < FAITHFUL_DB:
            kept = f"keeps {decibels:.1f} dB" if math.isfinite(decibels) else "cannot be compared"
            record.fail_at(f"the output `{name}` {kept}, and two such files must agree to {FAITHFUL_DB:g} dB", name)
    return record


def _columns(flat: Executable, cases: list[tuple[Feed, Feed]]) -> list[Column]:
    rows = [_outputs(flat, feed, wants).values() for feed, wants in cases]
    return [list(column) for column in zip(*rows, strict=True)]


def _outputs(flat: Executable, feed: Feed, like: Feed) -> Outputs:
    if (fitted := flat.fitted(feed)) is None:
        ports = ", ".join(f"`{value.name}` {value.shape}" for value in fed_inputs(flat.model))
        raise InputError(f"the compiled file takes other inputs: {ports}", "`--input-shape` fixes the model's sizes")
    return flat.run(fitted, dict(like))
