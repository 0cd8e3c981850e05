"""`race`: find the fastest right way to run a model on this CPU."""

import math
import os
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from requant.backends.record import Engine
from requant.backends.registry import racing_engines
from requant.commands.bench import feeds_to_time
from requant.commands.contenders import FAR_BEHIND, Contenders, Entry
from requant.decoders.states import StateNames, declare_states
from requant.execution.child import serving
from requant.execution.executable import Executable
from requant.execution.scratch import scratch_folder
from requant.execution.session import time_interleaved
from requant.execution.stepper import reference_session
from requant.execution.watchdog import Hang
from requant.frontend.load import ModelSource, blaming_invalid, display_name, load
from requant.frontend.opening import Shapes, open_model
from requant.graph.atomic import check_destination
from requant.graph.save import save
from requant.options import check_timing, one_or_many, parse_allowances
from requant.record import Race, Report
from requant.samples.preprocess import PreprocessSource
from requant.samples.samples import Samples, SampleSource
from requant.samples.sources import Source, open_optional, sample_files
from requant.support import progress
from requant.support.errors import InputError, RunError, VerificationError
from requant.verification.reference import Reference
from requant.verification.runtime import REFERENCE

_LEAST_PATIENCE, _PATIENCE = 30.0, 3
"""A contender may take so many seconds to get ready, or so many times what both of the first runtime's took."""
_CLOSE = 1.03
EMULATED = "`qnn` and other chips' runtimes are left out, as an emulator's time says nothing of the chip's"


@serving()
def race(
    model: ModelSource,
    samples: SampleSource | None = None,
    *,
    allow: Iterable[str] = (),
    threads: int = 1,
    output: str | os.PathLike[str] | None = None,
    runtimes: Iterable[str] = (),
    seconds: float = 3.0,
    input_shapes: Shapes | None = None,
    states: StateNames | None = None,
    preprocess: PreprocessSource | None = None,
    libraries: Iterable[str | os.PathLike[str]] = (),
) -> Report:
    """Compile a model for each installed runtime, verify the results and the untouched file, and time them in turns.

    The report's `race.winner` says which file to ship on which runtime, and `race.contenders` lists them all.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`.
        samples: Real inputs, in any form that `optimize` takes. Without them, inputs are generated.
        allow: Names of the lossy rewrites to permit, or `all`. `loss` lets a contender with a loss of accuracy win.
        threads: How many threads each contender may use.
        output: A folder for the verified results. It is made if need be.
        runtimes: Race only these of `onnxruntime`, `openvino`, `litert`, `onert`, `tvm` and `native`.
        seconds: How long to keep timing. Each contender that is timed runs at least five times.
        input_shapes: Sizes for symbolic dimensions, by input name.
        states: For each input that is fed back, its output, where the graph does not show it.
        preprocess: For images: `imagenet`, `unit`, `raw`, a .toml or a .json file. For any files: a function.
        libraries: Native libraries that were compiled from the model before, as further contenders.

    Raises:
        VerificationError: No contender is right.
        RequantError: The model does not run, or an option cannot be used.
    """
    check_timing(threads, seconds)
    chosen, allowed = racing_engines(one_or_many(runtimes)), parse_allowances(allow)
    given, shapes, name = open_optional(samples, preprocess, model), input_shapes or {}, display_name(model)
    built = list(map(Path, libraries))
    reference, report = _reference(model, given, shapes, states)
    feeds = feeds_to_time(
        Executable(reference.model, REFERENCE.name, reference_session(reference.model)), given, shapes
    )
    with scratch_folder() as scratch:
        if isinstance(model, str | os.PathLike):
            source = Path(model)
        else:
            save(load(model), source := scratch / "model.onnx")
        if output is not None:
            files = [runtime.file_name(source) for runtime in chosen]
            _prepare_folder(
                Path(output), files, [source, *built, *reference.model.meta["data_files"], *sample_files(given)]
            )
        contenders = Contenders(source, reference, feeds, given, shapes, allowed, threads, scratch, states)
        _enter_all(contenders, chosen, name)
        for library in built:
            contenders.enter_library(library)
        _time(contenders, seconds)
        for entry in contenders.entries:
            if output is not None and entry.result is not None:
                entry.result.save(path := Path(output, entry.record.file))
                entry.record = replace(entry.record, path=str(path))
    ranking = sorted((entry.record for entry in contenders.entries), key=lambda each: each.seconds or math.inf)
    report.race = Race(ranking, threads, [{key: array.shape for key, array in feed.items()} for feed in feeds])
    report.notes = _remarks(report.race, chosen) + [EMULATED] * (len(chosen) == len(racing_engines()))
    if (winner := report.race.winner) is None:
        raise VerificationError("no contender is verified to be right", "the report gives each one's cause", report)
    report.result = winner.file
    return report


def _reference(
    model: ModelSource, given: Source | None, shapes: Shapes, states: StateNames | None
) -> tuple[Reference, Report]:
    """What is wrong with the model or the samples is an error, and no contender's fault."""
    progress.step("running the input")
    with blaming_invalid(model):
        declare_states(opened := open_model(untouched := load(model), shapes), states)
        samples = None if given is None else Samples(given, opened)
        reference = Reference.of(opened, samples, untouched)
        if (error := reference.error) is not None:
            remedy = error.remedy or "`race` needs a model that ONNX Runtime runs; `requant inspect` does not"
            raise RunError(f"nothing can be verified, as the original does not run. {error.message}", remedy)
    return reference, Report(display_name(model), command="race", findings=list(samples.findings() if samples else ()))


def _prepare_folder(folder: Path, files: Iterable[str], in_use: Sequence[Path]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}", "choose another folder") from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {folder}: permission denied", "choose another folder")
    for file in files:
        check_destination(folder / file, in_use)


def _enter_all(contenders: Contenders, runtimes: Sequence[Engine], name: str) -> None:
    """There is no time limit until there is a right contender to ship."""
    start, limit = time.monotonic(), None
    for runtime in runtimes:
        contenders.enter(runtime, name, limit)
        if limit is None and contenders.best_lap < math.inf:
            limit = max(_LEAST_PATIENCE, _PATIENCE * (time.monotonic() - start))


def _time(contenders: Contenders, seconds: float) -> None:
    """Ratios are to the first contender that runs. Those far behind get a few rounds of their own beside it, or they
    would take all the time."""
    progress.step("timing")
    while running := [entry for entry in contenders.entries if entry.session is not None]:
        first, *others = running
        far = [entry for entry in others if entry.lap > FAR_BEHIND * contenders.best_lap]
        try:
            unit = _take_turns([first, *(entry for entry in others if entry not in far)], seconds)
            if far:
                _take_turns([first, *far], 0, unit)
        except (RunError, Hang):
            if not [entry for entry in running if _fails_alone(entry)]:
                raise
            continue
        for entry in contenders.entries:
            if entry.session is None and entry.record.seconds is not None:
                entry.record = replace(entry.record, ratio=entry.record.seconds / unit)
        return


def _take_turns(entries: Sequence[Entry], seconds: float, unit: float | None = None) -> float:
    """Gives the first one's time on all feeds, unless that is known as `unit`."""
    sessions, count = [entry.session for entry in entries if entry.session], len(entries[0].feeds)
    by_feed = [time_interleaved(sessions, [e.feeds[at] for e in entries], seconds / count) for at in range(count)]
    firsts = [statistics.median(times[0]) for times in by_feed]
    for at, entry in list(enumerate(entries))[unit is not None :]:
        ratios = [statistics.median(a / b for a, b in zip(times[at], times[0], strict=True)) for times in by_feed]
        ratio, runs = statistics.fmean(ratios, firsts), min(len(times[at]) for times in by_feed)
        entry.record = replace(entry.record, seconds=ratio * (unit or sum(firsts)), ratio=ratio, runs=runs)
    return unit or sum(firsts)


def _fails_alone(entry: Entry) -> bool:
    assert entry.session is not None
    try:
        for feed in entry.feeds:
            time_interleaved([entry.session], [feed], 0)
    except (RunError, Hang) as error:
        entry.withdraw("failed", error.message)
    return entry.session is None


def _remarks(outcome: Race, runtimes: Sequence[Engine]) -> list[str]:
    if (winner := outcome.winner) is None:
        return []
    notes = [
        f"in {each.name}, set {each.settings}" for each in runtimes if each.name == winner.runtime and each.settings
    ]
    for other in outcome.contenders:
        if other is not winner and other.status == "right" and (other.seconds or 0) < _CLOSE * (winner.seconds or 0):
            notes.append(f"`{other.file}` in {other.runtime} is within 3% of it, and may win another race")
    return notes
