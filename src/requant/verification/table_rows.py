"""Find the rows in which the tables of two models differ, so that a comparison does not depend on drawing them."""

import contextlib
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from requant.execution.session import Feed
from requant.grid import Array
from requant.samples.tables import lookups, picking, summarize
from requant.support.errors import RunError

_STANDS_OUT = 3.0
"""Rounding moves all rows about alike. A row that moved so many times as far as most did not just round."""
_LEAST = 0.01
"""A fraction of a row's norm."""


def differing_rows(original: ir.Model, result: ir.Model, like: Feed) -> Iterator[Feed]:
    """Feeds that pick the rows that differ most. The usual checks on those say whether they are wrong."""
    ours = list(lookups(result))
    for lookup in lookups(original):
        twin = next((each for each in ours if (each.input, each.rows) == (lookup.input, lookup.rows)), None)
        if twin is None:
            continue
        ours.remove(twin)
        with contextlib.suppress(RunError):
            rows = _outliers(summarize(original, lookup, like).sketches, summarize(result, twin, like).sketches)
            yield from [picking(like, lookup.input, rows)] * bool(rows.size)


def _outliers(wants: Array, gots: Array) -> Array:
    """The worst first. A factor on the whole table may have moved to a neighbour, and does not count."""
    sizes, others = (np.linalg.norm(side.astype(np.float64), axis=1) for side in (wants, gots))
    both = (sizes > 0) & (others > 0)
    factor = np.median(sizes[both] / others[both]) if both.any() else 1.0
    errors = np.linalg.norm(wants - factor * gots, axis=1) / np.maximum(sizes, np.median(sizes) or 1.0)
    errors = np.nan_to_num(errors, nan=np.inf)
    rows = np.flatnonzero((errors > max(_STANDS_OUT * np.median(errors), _LEAST)) & (errors >= errors.max() / 2))
    return rows[np.argsort(-errors[rows], kind="stable")]
