"""`--tune`: time the ways to write each kind of region on this machine, and keep the fastest that verifies."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from requant.backends.backend import Artifact, Backend
from requant.backends.record import Format
from requant.backends.registry import find_runtime
from requant.execution.session import Feed, Session, time_interleaved
from requant.passes.choices import Choices, RegionKind
from requant.record import Finding
from requant.support import progress
from requant.support.errors import InputError, RunError

if TYPE_CHECKING:
    from requant.verification.baseline import Baseline

_SECONDS = 0.3
_ROUNDS = 3
_WORTHWHILE = 0.99
"""A way must be this much faster in every round, so that noise does not choose."""


def check_tunable(backend: Backend, format: Format) -> None:
    if not backend.tunable or format.writer:
        unfit = f"the format {format.name}" if format.writer else f"the target {backend.target.name}"
        message = f"`--tune` times ONNX Runtime's kernels, so it cannot serve {unfit}"
        raise InputError(message, "use it with an `ort-*` target and the `qdq` format")


def tune(build: Callable[[Choices], Artifact], baseline: Baseline, *, verify: bool) -> tuple[Choices, Finding]:
    """Each way is timed within the whole model: on its own, a region pays for layout changes that cancel there."""
    feeds = baseline.reference.cases.feeds
    if not feeds or not baseline.reference.harness.input_loads:
        raise InputError("`--tune` cannot time a model that does not run", "give `--samples`, or leave `--tune` out")
    first, load = Choices(), partial(find_runtime("onnxruntime").load, threads=1)
    best = usual = load(baseline.fit(build(first).model))
    overrides: dict[RegionKind, str] = {}
    trials = [(kind, way) for kind, ways in first.offered.items() for way in ways[1:]]
    for number, (kind, way) in enumerate(trials, 1):
        progress.step(f"tuning {number} of {len(trials)}")
        candidate = build(Choices({**overrides, kind: way}))
        try:
            session = load(baseline.fit(candidate.model))
            faster = all(_ratio(session, best, feeds[0]) < _WORTHWHILE for _ in range(_ROUNDS))
        except RunError:
            continue
        if faster and (not verify or candidate.verify(baseline).status == "passed"):
            best, overrides[kind] = session, way
    outcome = f"the result takes {_ratio(best, usual, feeds[0]):.2f} of the time" if overrides else "none was faster"
    notes = tuple(f"{kind.tactic} at `{first.places[kind][0]}`: {way}" for kind, way in overrides.items())
    return Choices(overrides), Finding("tuned", "note", f"timed {len(trials)} alternatives; {outcome}", notes=notes)


def _ratio(new: Session, old: Session, feed: Feed) -> float:
    news, olds = time_interleaved([new, old], [feed, feed], _SECONDS)
    return statistics.median(a / b for a, b in zip(news, olds, strict=True))
