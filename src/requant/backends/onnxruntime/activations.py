"""Write Gelu and SiLU as one op each, before other rewrites move their factors and hide them from the runtime."""

import numpy as np
import onnx_ir as ir

from requant.graph.lifted import PAIR, grid_after, grid_of, node_grid
from requant.graph.nodes import CONTRIB, nodes_of, sole_reader
from requant.ops.patterns import DecomposedActivation, decomposed_activation
from requant.passes.job import Job

_FUSED = {
    "Gelu": ("fuse-gelu", "Gelu", {}),
    "TanhGelu": ("fuse-gelu", "FastGelu", {}),
    "Swish": ("fuse-silu", "QuickGelu", {"alpha": 1.0}),
}


def fuse_activations(job: Job) -> None:
    for last in nodes_of(job.model, "Mul", "Div"):
        found, result = decomposed_activation(last), last.outputs[0]
        if found is None or found.op not in _FUSED or result.dtype != ir.DataType.FLOAT:
            continue
        if sole_reader(found.gate.outputs[0]) is None or not (found.whole or _gate_pair_is_idle(found, last)):
            continue
        name, op, attributes = _FUSED[found.op]
        # With a pair on the Sigmoid there are two integer kernels, which are faster on some CPUs and exact on all.
        if job.choices.wants(name, found.gate, usually=found.whole) and (edit := job.editor.bounded(name, last)):
            edit.rebuild(last, edit.at(last)[f"{CONTRIB}.{op}"](found.source, like=result, **attributes))


def _gate_pair_is_idle(found: DecomposedActivation, product: ir.Node) -> bool:
    """Whether SiLU without the pair on its Sigmoid is within a step of the model's, for every quantized input."""
    pair, before, after = (
        sole_reader(found.gate.outputs[0], PAIR),
        grid_of(found.source),
        grid_after(product.outputs[0]),
    )
    if found.op != "Swish" or pair is None or before is None or after is None:
        return False
    if set(product.inputs) != {found.source, pair.outputs[0]} or sole_reader(pair.outputs[0]) is None:
        return False
    if not all(grid.per_tensor and grid.stable for grid in (before, node_grid(pair), after)):
        return False
    x = before.dequantize(np.arange(before.qmin, before.qmax + 1))
    gate = (1 + np.tanh(x / 2)) / 2
    errors = np.abs(np.clip(x * gate, *after.bounds) - np.clip(x * node_grid(pair).round(gate), *after.bounds))
    return bool(errors.max() <= after.step)
