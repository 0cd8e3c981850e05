"""Run a whole result in its runtime, on every case and on more than one count of threads."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence

import onnx_ir as ir

from requant.execution.metrics import same_bits
from requant.execution.session import Feed, Session, run_all
from requant.graph.save import weight_bytes
from requant.grid import Array
from requant.record import Verification
from requant.support.errors import RunError
from requant.verification.decoding import USES
from requant.verification.reference import Cases, Reference
from requant.verification.replay import Column
from requant.verification.runtime import Runtime

_QUICK_TO_LOAD = 32 << 20
"""Bytes of weights."""


class Refusal(RunError):
    """The result does not run on these `feeds`, and the input does."""

    feeds: Sequence[Feed] = ()


def run_whole(
    record: Verification, reference: Reference, result: ir.Model, runtime: Runtime, cases: Cases
) -> tuple[Cases, list[list[Column]]]:
    """The cases that the runtime takes, and the result's outputs for each count of threads that gives others."""
    cases = cases if runtime.takes_empty else cases.without_empty()
    session, rows = runtime.load(result), dict[int, list[Array]]()
    untouched = functools.cache(lambda: runtime.load(reference.model))
    refused: list[tuple[Feed, RunError]] = []
    for position, feed in enumerate([*cases.feeds, *cases.empty_output_feeds]):
        try:
            outputs = session(feed)
        except RunError as error:
            if position < cases.typical:
                raise _refusal([(feed, error)]) from error
            if _runs(untouched, feed):
                refused.append((feed, error))
            elif position < len(cases.all):
                record.unexercised.append(f"{_shapes(feed)}, on which {runtime.name} cannot run the input either")
        else:
            rows.update({id(feed): outputs} if position < len(cases.all) else {})
    if refused:
        raise _refusal(refused)
    cases = cases.keeping(lambda feed: id(feed) in rows)
    cases = _rolled_out(record, cases, session, untouched)
    record.variation_count = len(cases.all) + len(cases.empty_output_feeds) - cases.typical
    runs = [[list(column) for column in zip(*rows.values(), strict=True)]]
    # Left to choose, a runtime takes every core.
    if runtime.threaded and weight_bytes(result) < _QUICK_TO_LOAD:
        again = run_all(runtime.load(result, threads=1 if (os.cpu_count() or 1) > 1 else 2), cases.feeds)
        runs += [again] * (not same_bits(runs[0], again))
    return cases, runs


def _rolled_out(record: Verification, cases: Cases, session: Session, untouched: Callable[[], Session]) -> Cases:
    try:
        return cases.rolled_out_by(session)
    except RunError as error:
        try:
            cases.rolled_out_by(untouched())
        except RunError:
            record.unexercised.append(f"running {_uses(cases)}, for which the runtime cannot run the input either")
            return cases
        raise RunError(f"{error.message} ({_uses(cases)})") from error


def _uses(cases: Cases) -> str:
    return " or ".join(USES[each.use] for each in cases.rollouts)


def _refusal(refused: Sequence[tuple[Feed, RunError]]) -> Refusal:
    feed, error = refused[0]
    refusal = Refusal(f"{error.message} (on {_shapes(feed)})")
    refusal.feeds = [feed for feed, _ in refused]
    return refusal


def _runs(load: Callable[[], Session], feed: Feed) -> bool:
    try:
        load()(feed)
    except RunError:
        return False
    return True


def _shapes(feed: Feed) -> str:
    return ", ".join(f"`{name}` of {list(array.shape)}" for name, array in itertools.islice(feed.items(), 3))
