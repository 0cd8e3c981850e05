"""Run a whole result in its runtime, on every case and on more than one count of threads."""

import functools
import itertools
import os
from collections.abc import Callable

import onnx_ir as ir

from requant.errors import RunError
from requant.graph.save import weight_bytes
from requant.record import Verification
from requant.runtimes.child import Crash
from requant.runtimes.metrics import same_bits
from requant.runtimes.session import Feed, Session, run_all
from requant.verification.reference import Cases, Reference
from requant.verification.replay import Column
from requant.verification.runtime import Runtime

_QUICK_TO_LOAD = 32 << 20
"""Bytes of weights."""


def run_whole(
    record: Verification, reference: Reference, result: ir.Model, runtime: Runtime, cases: Cases
) -> tuple[Cases, list[list[Column]]]:
    """The cases that the runtime takes, and the result's outputs for each count of threads that gives others."""
    cases = cases if runtime.takes_empty else cases.without_empty()
    session, rows = runtime.load(result), {}
    untouched = functools.cache(lambda: runtime.load(reference.model))
    for position, feed in enumerate(cases.feeds):
        try:
            rows[id(feed)] = session(feed)
        except RunError as error:
            complaint = f"{error.message} (on {_shapes(feed)})"
            if position >= cases.typical and _error_of(untouched, feed) is not None:
                record.unexercised.append(f"{_shapes(feed)}, on which {runtime.name} cannot run the input either")
            elif position >= cases.typical and not isinstance(error, Crash) and _holds_nothing(feed):
                record.refused.append(complaint)
            else:
                raise RunError(complaint) from error
    for feed in cases.hollow:
        if (refusal := _error_of(lambda: session, feed)) is not None and _error_of(untouched, feed) is None:
            if isinstance(refusal, Crash):
                record.refused.append(f"{refusal.message} (on {_shapes(feed)})")
            else:
                record.notes.append(f"the result refuses {_shapes(feed)}, for which the input gives empty outputs")
    cases = cases.keeping(lambda feed: id(feed) in rows)
    cases = _decoded(record, cases, session, untouched)
    record.variation_count = len(cases.all) + len(cases.hollow) - cases.typical
    runs = [[list(column) for column in zip(*rows.values(), strict=True)]]
    # Left to choose, a runtime takes every core.
    if runtime.threaded and weight_bytes(result) < _QUICK_TO_LOAD:
        again = run_all(runtime.load(result, threads=1 if (os.cpu_count() or 1) > 1 else 2), cases.feeds)
        runs += [again] * (not same_bits(runs[0], again))
    return cases, runs


def _decoded(record: Verification, cases: Cases, session: Session, untouched: Callable[[], Session]) -> Cases:
    try:
        return cases.decoded_by(session)
    except RunError as error:
        try:
            cases.decoded_by(untouched())
        except RunError:
            record.unexercised.append("feeding the cache back, for which the runtime cannot run the input either")
            return cases
        raise RunError(f"{error.message} (with its cache fed back)") from error


def _holds_nothing(feed: Feed) -> bool:
    """Integer kernels are not given up for such an input, as they are for an empty cache beside new tokens."""
    sizes = [array.size for array in feed.values() if array.ndim]
    return bool(sizes) and not any(sizes)


def _error_of(load: Callable[[], Session], feed: Feed) -> RunError | None:
    try:
        load()(feed)
    except RunError as error:
        return error
    return None


def _shapes(feed: Feed) -> str:
    return ", ".join(f"`{name}` of {list(array.shape)}" for name, array in itertools.islice(feed.items(), 3))
