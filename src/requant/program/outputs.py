"""Run a whole program on the reference's cases, and judge its outputs end to end."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from requant.execution.session import Feed
from requant.grid import Array
from requant.program.cuts import Run
from requant.program.lower.graph import Lowered
from requant.program.lower.ports import Port
from requant.record import Verification
from requant.verification.baseline import Baseline
from requant.verification.reference import Cases


def stored_inputs(lowered: Lowered, feed: Feed) -> list[Array]:
    return [port.stored(feed[port.view.tensor.name]) for port in lowered.inputs]


def judge_outputs(
    baseline: Baseline, record: Verification, cases: Cases, lowered: Lowered, run: Run, rows: Sequence[Sequence[Array]]
) -> None:
    """`rows` are the program's outputs for each case. `run` makes more, for the rollouts."""
    columns = zip(lowered.outputs, zip(*rows, strict=True), cases.wants, strict=True)
    outputs = [[_as_onnx(port, got, want) for got, want in zip(*sides, strict=True)] for port, *sides in columns]
    baseline.add_outputs(record, cases.rolled_out_by(partial(_run_once, lowered, run, cases)), outputs)


def _run_once(lowered: Lowered, run: Run, cases: Cases, feed: Feed) -> list[Array]:
    (row,) = run(lowered.program, [stored_inputs(lowered, feed)])
    return [_as_onnx(*each) for each in zip(lowered.outputs, row, cases.like(feed), strict=True)]


def _as_onnx(port: Port, stored: Array, like: Array) -> Array:
    """An output of the file as real values, in the order of axes that `like` has."""
    places = port.view.arrange(np.arange(like.size).reshape(like.shape))
    real = port.real(stored)
    if real.shape != places.shape:
        return real
    ordered = np.empty(like.size, real.dtype if like.dtype.kind == "f" else like.dtype)
    ordered[places.ravel()] = real.ravel()
    return ordered.reshape(like.shape)
