"""Check that a model in another dialect is read."""

import numpy as np
from graphs import feeds, optimized, run

from requant.execution.metrics import sqnr_db
from requant.frontend.dialects import READERS


def standard(model, **options):
    """The model compiled to standard ops, with no quantized op but Q and DQ."""
    result, report = optimized(model, **{"target": "generic", **options})
    assert report.verification.passed
    assert not [node.op_type for node in result.graph.node if node.domain or node.op_type in READERS]
    assert "DynamicQuantizeLinear" not in {node.op_type for node in result.graph.node}
    return result, report


def decibels(before, after, inputs=None, optimized=False):
    """Of the worst output."""
    inputs = inputs or feeds(before)
    wants, gots = run(before, inputs), run(after, inputs, optimized)
    for want, got in zip(sum(wants, []), sum(gots, []), strict=True):  # noqa: RUF017
        assert np.shape(want) == np.shape(got)
    return min(map(sqnr_db, zip(*wants, strict=True), zip(*gots, strict=True)))
