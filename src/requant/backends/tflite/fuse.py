"""Let the operator before a clamp apply it."""

from __future__ import annotations

from requant.backends.tflite.kernels import FUSED_ACTIVATIONS, KERNELS
from requant.backends.tflite.model import Model

_OPTION = "fusedActivationFunction"


def fuse_activations(model: Model) -> None:
    producers, readers, kept = model.producers(), model.readers(), []
    for operator in model.operators:
        source, result = operator.sources[0], operator.outputs[0]
        before = producers.get(source) if operator.kind in FUSED_ACTIVATIONS else None
        alone = len(readers[source]) == 1 and source not in model.outputs and source.grid == result.grid
        if before is not None and alone and KERNELS[before.kind].fuses and _OPTION not in before.options:
            before.options[_OPTION] = FUSED_ACTIVATIONS[operator.kind]
            before.outputs = [result]
        else:
            kept.append(operator)
    model.operators = kept
