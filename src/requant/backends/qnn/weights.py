"""Keep 4-bit weights only where the NPU multiplies with them. Elsewhere int8 holds the same values."""

from requant.grid import INT8
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job
from requant.passes.legalize.weight_codes import recoded_for


def widen_narrow_weights(job: Job) -> None:
    """Before any are rounded again to suit the target, which 4 bits would not survive."""
    for layer in layers_of(job.model):
        stored = layer.stored
        if stored is not None and stored.grid.storage.bits < 8 and not _has_kernel(job, layer):
            edit = job.editor.exact("weight-type", layer.node, f"{stored.grid.storage} to {INT8}")
            edit.set_constant(layer.node, 1, stored.retyped(INT8))


def _has_kernel(job: Job, layer: Layer) -> bool:
    """Symmetric codes with a scale for each channel or for all, in a dense layer on 16-bit activations."""
    stored, source = layer.stored, layer.input_grid
    if stored is None or layer.weight_scales is None or layer.op == "ConvTranspose" or layer.groups > 1:
        return False
    recoded = recoded_for(stored, job.target)
    symmetric = recoded is not None and recoded.grid.storage.signed and not recoded.grid.zero_point.any()
    return symmetric and (source is None or source.storage.bits == 16)
