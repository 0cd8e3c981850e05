"""Prove layers safe from saturation in uint8 x int8 kernels. Only a proof counts: samples miss the brighter input."""

from collections.abc import Iterator

from requant.analysis.ranges import Ranges
from requant.analysis.saturation import PairSums, largest_code
from requant.grid import INT8, UINT8
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job


def prevent_saturation(job: Job) -> None:
    """Layers with no proof take uint8 weights, which are slower. A portable result chooses as it loads."""
    if not job.target.saturating_pairs and not job.target.portable:
        return
    ranges = Ranges(job.model)
    for layer in exposed_layers(job):
        if layer.weight_axis is not None and not PairSums(layer, largest_code(layer, ranges)).at_risk:
            job.layers.guarded.add(layer.name)
        elif job.target.saturating_pairs and layer.stored is not None:
            edit = job.editor.exact("avoid-saturation", layer.node, "not proved safe")
            edit.set_constant(layer.node, 1, layer.stored.retyped(UINT8))


def exposed_layers(job: Job) -> Iterator[Layer]:
    """The integer layers with int8 weights that no pass has guarded yet."""
    for layer in layers_of(job.model):
        signed = layer.stored is not None and layer.stored.grid.storage == INT8 and layer.input_grid is not None
        if signed and layer.name not in job.layers.guarded and job.why_float(layer) is None:
            yield layer
