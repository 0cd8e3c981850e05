"""Notice samples that do not suit an input's grid: the usual sign of wrong preprocessing."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from requant.execution.session import Feed
from requant.graph.nodes import is_float, name_of
from requant.grid import Interval
from requant.record import Finding
from requant.samples.generate import expected_range

_MARGIN = 0.2
"""Of the grid's width. Values beyond it by more than this are far outside."""
_MANY = 0.05
_FAINT = 1 / 32


def misfit_inputs(inputs: Iterable[ir.Value], feeds: Iterable[Feed], *, images: bool = False) -> Iterator[Finding]:
    """Images span their grid, so for them it is also suspect to use little of it."""
    spans = {name_of(v): span for v in inputs if is_float(v) and (span := expected_range(v))}
    feeds = list(feeds) if spans else []
    for name, (bottom, top) in spans.items():
        values = np.concatenate([feed[name].ravel() for feed in feeds]).astype(np.float32)
        if not values.size:
            continue
        seen, margin = Interval(float(values.min()), float(values.max())), _MARGIN * (top - bottom)
        outside = float(np.mean((values < np.float64(bottom - margin)) | (values > np.float64(top + margin))))
        if outside >= _MANY:
            message = f"{outside:.0%} of the values of `{name}` in the samples lie far outside its quantized range"
        elif images and 0 < seen.high - seen.low < _FAINT * (top - bottom):
            message = f"the samples of `{name}` use a small part of its quantized range"
        else:
            continue
        note = f"they span {seen.low:.4g} to {seen.high:.4g}, and that range {bottom:.4g} to {top:.4g}"
        remedy = "check `--preprocess`" if images else "check that they are scaled as in training"
        yield Finding("samples-off-grid", "warning", message, name, (note,), remedy)
