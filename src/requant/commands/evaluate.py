"""`eval`: score models side by side."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from requant.accuracy import LabelSource, MetricSource
from requant.accuracy.chance import at_chance
from requant.accuracy.labels import read_labels
from requant.accuracy.metrics import METRICS, Metric, find_metric, fitting_metric
from requant.accuracy.outputs import Run, fed_back_outputs, main_name, token_ids
from requant.accuracy.scoring import Predictor, labels_by_sample, tally
from requant.backends.registry import engine_of_file
from requant.commands.loading import load_executable, runtime_for_onnx
from requant.decoders.roles import Roles
from requant.decoders.states import StateNames, declare_states
from requant.execution.child import serving
from requant.execution.executable import Executable, Outputs
from requant.execution.session import Feed
from requant.frontend.load import ModelSource, display_name
from requant.frontend.opening import Shapes
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.record import Report
from requant.samples.images import ImageFolder
from requant.samples.preprocess import PreprocessSource
from requant.samples.samples import Samples, SampleSource
from requant.samples.sources import open_source
from requant.support import progress
from requant.support.errors import InputError, RunError, unknown_name
from requant.verification.runtime import REFERENCE


@serving()
def evaluate(
    models: Sequence[ModelSource | bytes] | ModelSource,
    samples: SampleSource,
    *,
    labels: LabelSource | None = None,
    metrics: Iterable[MetricSource] | MetricSource = (),
    runtime: str | None = None,
    preprocess: PreprocessSource | None = None,
    input_shapes: Shapes | None = None,
    states: StateNames | None = None,
) -> Report:
    """Score models side by side. The report's `scores` has an entry for each model and metric.

    Args:
        models: ONNX models, or .tflite files and native libraries or their bytes. Differences are to the first.
        samples: Real inputs, in any form that `optimize` takes.
        labels: A CSV of `file,label`, an .npy, or an array in the order of the samples.
        metrics: Names, or functions of (outputs, reference, inputs, labels). By default, those that fit.
        runtime: Where ONNX models run: `onnxruntime` by default, `openvino`, `qnn` or `tvm`.
        preprocess: For images: `imagenet`, `unit`, `raw`, a .toml or a .json file. For any files: a function.
        input_shapes: Sizes for symbolic dimensions, by input name.
        states: For each input that is fed back, its output, where the graph does not show it.

    Raises:
        RequantError: A model does not run, or the samples, the labels or a metric do not fit it.
    """
    sources: list[ModelSource | bytes] = list(models) if isinstance(models, list | tuple) else [models]  # type: ignore[list-item]
    if not sources:
        raise InputError("there is no model to score", "give one or more models")
    named = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics)
    chosen, where = [find_metric(each) for each in dict.fromkeys(named)], runtime_for_onnx(runtime, sources)
    source = open_source(samples, preprocess, sources[0])
    known, names, loaded = read_labels(labels, source), model_names(sources), []
    for name, each in zip(names, sources, strict=True):
        progress.step(f"loading {name}")
        with _naming(name):
            loaded.append(load_executable(each, where, input_shapes))
    inputs = {name_of(value) for each in loaded for value in fed_inputs(each.model)}
    for name in sorted(set(input_shapes or ()) - inputs):
        raise unknown_name("input", name, inputs)
    declare_states(loaded[0].model, states)
    feeds = Samples(source, loaded[0].model, lazy=True)
    with _naming(names[0]):
        first = loaded[0].run(feed := next(iter(feeds)))
    by_sample = None
    # Subfolders need not be classes, so they count only where labels are asked for or fit.
    needed = labels is not None or any(metric.name in ("top1", "top5") for metric in chosen)
    with contextlib.suppress(*(() if needed else (InputError,))):
        by_sample = None if known is None else labels_by_sample(known, feeds, first)
    tokens = Roles(loaded[0].model).token_inputs
    chosen = chosen or _fitting(Run(feed, first, first, tokens=tokens), by_sample is not None, len(loaded))
    if len(loaded) == 1 and (lone := [each.name for each in chosen if each.compares and each.name in METRICS]):
        if not named or engine_of_file(sources[0]):
            remedy = "give the model to compare with first; or `--labels FILE`, for `top1`"
            raise InputError(f"`{lone[0]}` compares with the first model, and there is only one", remedy)
        names.insert(0, "reference")
        loaded.insert(0, load_executable(sources[0], REFERENCE, input_shapes))
    predictors = [_predictor(name, each, feeds, first) for name, each in zip(names, loaded, strict=True)]
    tallies = tally(predictors, chosen, feeds, by_sample, tokens, fed_back_outputs(loaded[0].model))
    report = Report(names[0], command="eval", findings=list(feeds.findings(labels)))
    for position, (name, model, own) in enumerate(zip(names, loaded, tallies, strict=True)):
        report.scores += [
            ours.score(name, model.runtime, theirs if position else None)
            for ours, theirs in zip(own, tallies[0], strict=True)
        ]
    report.findings += filter(None, (at_chance(each, first, names[0]) for each in tallies[0]))
    empty = dict.fromkeys(score.metric for score in report.scores if math.isnan(score.value))
    report.notes += [f"the samples give `{metric}` nothing to count" for metric in empty]
    return report


def model_names(sources: Sequence[ModelSource | bytes]) -> list[str]:
    """File names, or as much more as tells them apart."""
    names = [_name_of_bytes(each) if isinstance(each, bytes) else display_name(each) for each in sources]
    if len(set(names)) < len(names):
        names = [os.fspath(s) if isinstance(s, str | Path) else n for s, n in zip(sources, names, strict=True)]
    return [name if names.count(name) == 1 else f"{name} ({at})" for at, name in enumerate(names, 1)]


def _name_of_bytes(content: bytes) -> str:
    engine = engine_of_file(content)
    return "model" + (engine.format.suffixes[0] if engine and engine.format else "")


def _fitting(run: Run, labelled: bool, models: int) -> list[Metric]:
    output, comparing = run.reference[main_name(run.reference)], fitting_metric(run)
    ids = token_ids(run.inputs, run.tokens, output)
    predicts_words = ids is not None and comparing.name == "agreement" and ids.max(initial=0) < output.shape[-1]
    own = [METRICS["top1"]] if labelled else [METRICS["perplexity"]] if predicts_words else []
    return own + [comparing] * (models > 1 or not own)


def _predictor(name: str, model: Executable, samples: Samples, like: Outputs) -> Predictor:
    """A model that takes images of another size reads them for itself."""
    own = Samples(samples.source, model.model, lazy=True) if isinstance(samples.source, ImageFolder) else None

    def predict(position: int, feed: Feed) -> Outputs:
        fitted = model.fitted(feed)
        if fitted is None and own is not None and len(own) == len(samples):
            fitted = next(iter(own.only([position])))
        if fitted is None:
            ports = ", ".join(f"`{value.name}` {value.dtype} {value.shape}" for value in fed_inputs(model.model))
            raise InputError(f"{name} cannot take the first model's inputs: it has {ports}", "score it on its own")
        with _naming(name):
            return model.run(fitted, like)

    return predict


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise RunError(f"{name}: {error.message}", error.remedy) from error
