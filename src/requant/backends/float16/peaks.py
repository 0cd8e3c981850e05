"""Measure how large and how small tensors get on the user's samples."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.extents import Seen
from requant.backends.float16.analysis.ops import is_float32
from requant.execution.observe import observe
from requant.graph.constants import is_constant
from requant.graph.nodes import name_of
from requant.samples.samples import Samples


def measure(model: ir.Model, values: Iterable[ir.Value], samples: Samples | None) -> dict[ir.Value, Seen]:
    """Tensors inside the bodies of control flow cannot be watched, and are left out."""
    watched = [v for v in values if is_float32(v) and v.graph is model.graph and v.name and not is_constant(v)]
    if samples is None or not watched:
        return {}
    seen = dict.fromkeys(watched, Seen(0.0, math.inf))
    for arrays in observe(model, watched, samples):
        for value, (peak, least) in seen.items():
            sizes = np.abs(arrays[name_of(value)])
            if not np.isfinite(sizes.max(initial=0)):
                sizes = sizes[np.isfinite(sizes)]
            seen[value] = Seen(max(peak, float(sizes.max(initial=0))), min(least, float(sizes.min(initial=math.inf))))
    return {value: found for value, found in seen.items() if math.isfinite(found.least)}
