"""`optimize` on a folder: compile each model in it, and copy the other files."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from requant.backends.record import Format
from requant.commands.before_after import surveying
from requant.frontend.load import load
from requant.frontend.opening import open_model
from requant.graph.atomic import check_destination, commit, draft_of, writing
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.pipeline import optimize
from requant.record import Report, Verification
from requant.report.units import count
from requant.samples.samples import Samples
from requant.samples.sources import Source, open_optional, sample_files
from requant.support import progress
from requant.support.errors import InputError, VerificationError, unknown_name

_NOT_PUBLISHED = (".git", ".cache")
_FOR_ONE_MODEL = {"outputs": "--outputs", "scales": "--scales", "input_values": "--input-value", "states": "--state"}
_NEED_SAMPLES = {"metric": None, "max_drop": None, "labels": None, "repair": False}


def optimize_folder(
    source: Path,
    output: Path,
    format: Format,
    samples: Path | None,
    preprocess: str | None,
    shapes: Mapping[str, Sequence[int]],
    options: Mapping[str, Any],
) -> Report:
    """`options` are those of `optimize`. Nothing is written unless every model passes."""
    _check(source, output, format, options)
    files = sorted(_files_in(source))
    models = [file for file in files if file.suffix.lower() == ".onnx"]
    if not models:
        raise InputError(f"{source} holds no .onnx file", "give a model, or a folder that has some")
    given = _samples_by_model(source, models, samples, preprocess, shapes)
    read = {path for each in given.values() if not isinstance(each, str) for path in sample_files(each)}
    for file in files:
        if (path := output / file.relative_to(source)).exists():
            check_destination(path, [file, *read])
    report = Report(source.absolute().name, format=format.name, result=output.absolute().name)
    with draft_of(output) as draft:
        replaced = set(models)
        for model in models:
            name = model.relative_to(source)
            with _naming(name):
                part, data = _compile(model, _room_for(draft / name), format, given[model], shapes, options)
            part.model = part.result = name.as_posix()
            report.parts.append(part)
            replaced.update(file for file in files if file.resolve() in data)
        _give_verdict(report)
        others = [file for file in files if file not in replaced and not (draft / file.relative_to(source)).exists()]
        progress.step("copying the other files")
        _install(source, others, draft, output)
    report.notes.append(f"{count(len(others), 'other file')} copied")
    return report


def _check(source: Path, output: Path, format: Format, options: Mapping[str, Any]) -> None:
    if ".onnx" not in format.suffixes:
        raise InputError(f"a folder keeps the names of its files, so it cannot become {format.name}", "give one model")
    for name in filter(options.get, _FOR_ONE_MODEL):
        raise InputError(
            f"`{_FOR_ONE_MODEL[name]}` names the tensors of one model", "give that model in place of the folder"
        )
    inner, outer = output.resolve(), source.resolve()
    if inner.is_relative_to(outer) or outer.is_relative_to(inner):
        raise InputError(f"{output} and {source} overlap", "write the result to a folder beside the input")
    if output.suffix.lower() == ".onnx" or (output.exists() and not output.is_dir()):
        raise InputError(f"{source} is a folder, and {output} is not", "give a folder as `-o`")
    if not output.absolute().parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}", "make the folder first")


def _files_in(folder: Path) -> Iterator[Path]:
    """Links count as what they lead to, since Hugging Face's cache consists of them."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [n for n in folders if n not in _NOT_PUBLISHED and Path(parent, n).resolve() not in seen]
        yield from (Path(parent, name) for name in names if not name.startswith("._"))


def _unreadable(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}", "check its permissions") from error


def _samples_by_model(
    source: Path, models: list[Path], samples: Path | None, preprocess: str | None, shapes: Mapping[str, Sequence[int]]
) -> dict[Path, Source | str | None]:
    """For each model its samples, or why they do not fit it. An encoder and its decoder take different inputs."""
    given: dict[Path, Source | str | None] = {}
    inputs, misfit = set[str](), None
    for model in models:
        given[model] = opened = open_optional(samples, preprocess, model)
        if opened is None and not shapes:
            continue
        with _naming(model.relative_to(source)):
            graph = open_model(model)
        inputs.update(map(name_of, fed_inputs(graph)))
        try:
            if opened is not None:
                Samples(opened, graph, lazy=True)
        except InputError as error:
            given[model], misfit = error.message, misfit or error
    if misfit and all(isinstance(each, str) for each in given.values()):
        raise misfit
    for name in sorted(set(shapes) - inputs):
        raise unknown_name("input", name, inputs)
    return given


@contextlib.contextmanager
def _naming(model: Path) -> Iterator[None]:
    try:
        with progress.within(model.as_posix()):
            yield
    except InputError as error:
        raise InputError(f"{model.as_posix()}: {error.message}", error.remedy) from error


def _room_for(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder for {path.name}: {error.strerror}", "choose another `-o`") from error
    return path


def _compile(
    model: Path,
    path: Path,
    format: Format,
    samples: Source | str | None,
    shapes: Mapping[str, Sequence[int]],
    options: Mapping[str, Any],
) -> tuple[Report, frozenset[Path]]:
    """The model's report, and the data files that it was read from. A failure is in the report."""
    notes, data = [], frozenset[Path]()
    if isinstance(samples, str):
        notes, samples, options = [f"compiled without the samples: {samples}"], None, {**options, **_NEED_SAMPLES}
    try:
        loaded = load(model)
        inputs, data = set(map(name_of, fed_inputs(loaded))), loaded.meta["data_files"]
        own = {name: shape for name, shape in shapes.items() if name in inputs}
        del loaded
        result = optimize(model, format=format.name, samples=samples, input_shapes=own, **options)
        result.artifact.model.meta["data_name"] = _data_name(model, data)
        with surveying(result, model, path, samples, own, target=options["target"], run=options["verify"], page=False):
            result.save(path)
    except VerificationError as error:
        error.report.verification.status, error.report.verification.failure = "failed", error.message
        return error.report, data
    result.report.notes += notes
    return result.report, data


def _data_name(model: Path, data: frozenset[Path]) -> str | None:
    """onnxruntime-genai and PyTorch keep the weights of MODEL.onnx in MODEL.onnx.data."""
    name = f"{model.name}.data"
    return name if data == {model.with_name(name).resolve()} else None


def _give_verdict(report: Report) -> None:
    statuses = {part.verification.status for part in report.parts}
    report.target = report.parts[0].target
    report.verification = Verification("failed" if "failed" in statuses else min(statuses))
    if failed := [part for part in report.parts if part.verification.status == "failed"]:
        report.verification.failure = f"{failed[0].model}: {failed[0].verification.failure}"
        remedy = "nothing was written; compile that model by itself to see more, or move it out of the folder"
        raise VerificationError(report.verification.failure, remedy, report)


def _install(source: Path, others: list[Path], draft: Path, output: Path) -> None:
    """All is on the disk before anything is moved. A model comes after the weights that it reads."""
    for file in others:
        with writing(copy := _room_for(draft / file.relative_to(source))):
            shutil.copyfile(file, copy)
    if not output.exists():
        draft.rename(output)
        return
    for file in sorted(_files_in(draft), key=lambda file: file.suffix.lower() == ".onnx"):
        with writing(path := _room_for(output / file.relative_to(draft))):
            commit(file, path)
