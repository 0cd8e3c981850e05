"""Keep uint8 x int8 kernels from saturating, layer by layer: uint8 weights are always right, but slower."""

from collections.abc import Iterator

import numpy as np

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.ranges import Ranges
from requant.analysis.saturation import PairSums, largest_code
from requant.graph.nodes import count_along, name_of
from requant.grid import INT8, UINT8
from requant.ops.layers import Layer, layers_of
from requant.passes.job import Job
from requant.passes.legalize.repeated_channels import CHANNEL_BLOCK, inner_axis, repeat_channels, saturating_pairs
from requant.record import Finding
from requant.runtimes.observe import observe

_MOST_REPEATED = 0.4
"""Of a layer's channels. uint8 weights take about 1.6 times as long."""
_FEWEST_OUTPUTS = 32
_FEW_WEIGHTS = 1024
"""Such a layer is cheap to guard, and has so few pairs that samples may well miss the input that saturates one."""


def prevent_saturation(job: Job) -> None:
    if not job.target.saturating_pairs:
        return
    ranges, at_risk = Ranges(job.model), {}
    for layer in exposed_layers(job):
        if layer.weight_axis is None:
            _unsign(job, layer, "not proved safe")
        elif (sums := PairSums(layer, largest_code(layer, ranges))).at_risk:
            if job.samples is not None and count_along(layer.weight, slice(None)) <= _FEW_WEIGHTS:
                _unsign(job, layer, "not proved safe")
            elif job.samples is not None and layer.node.graph is job.model.graph and layer.op != "ConvTranspose":
                at_risk[layer] = sums
            else:
                _unsign(job, layer, "not proved safe")
                message = f"{layer.op} `{layer.name}` takes slower uint8 weights, as int8 ones might saturate"
                remedy = "`--samples FILE` keeps int8 weights wherever they are measured to be safe"
                job.editor.find(Finding("saturation-guard", "note", message, layer.name, help=remedy))
    saturating = _saturating(job, at_risk)
    pairs = saturating_pairs(
        job, {layer: _by_channel(layer, ranges) for layer in saturating if _may_repeat(job, layer)}
    )
    for layer in saturating:
        if (
            layer in pairs
            and 2 * pairs[layer].size <= _MOST_REPEATED * _depth(layer)
            and job.choices.wants("repeat-channels", layer.node)
        ):
            repeat_channels(job, [layer], np.sort(pairs[layer]))
        else:
            _unsign(job, layer, "saturates on the samples")


def _depth(layer: Layer) -> int:
    return int(count_along(layer.weight, [inner_axis(layer)]))


def _by_channel(layer: Layer, ranges: Ranges) -> PairSums:
    return PairSums(layer, largest_code(layer, ranges), _depth(layer))


def _may_repeat(job: Job, layer: Layer) -> bool:
    """Only a Conv reads each input often enough to pay for the copy."""
    assert layer.stored is not None
    plain = layer.op == "Conv" and layer.groups == 1 and not layer.stored.grid.zero_point.any()
    permitted = not job.editor.options.exact and layer.name not in job.editor.spared
    return plain and permitted and _depth(layer) % CHANNEL_BLOCK == 0 and layer.stored.shape[0] >= _FEWEST_OUTPUTS


def exposed_layers(job: Job) -> Iterator[Layer]:
    """The integer layers with int8 weights that no pass has guarded yet."""
    for layer in layers_of(job.model):
        signed = layer.stored is not None and layer.stored.grid.storage == INT8 and layer.input_grid is not None
        if signed and layer.name not in job.layers.guarded and job.why_float(layer) is None:
            yield layer


def _saturating(job: Job, at_risk: dict[Layer, PairSums]) -> list[Layer]:
    """The layers whose outputs saturation moves by more than half a step on some sample."""
    if job.samples is None or not at_risk:
        return []
    slack = {layer: downstream_tolerance(layer.output).slack / 2 for layer in at_risk}
    watched = dict(at_risk)
    for tensors in observe(job.model, [layer.input for layer in at_risk], job.samples):
        for layer, sums in list(watched.items()):
            grid, units = layer.input_grid, layer.product_scales
            assert grid is not None and units is not None
            loss = sums.worst_loss(grid.quantize(tensors[name_of(layer.input)]), int(grid.zero_point))
            if (loss * np.abs(units)).max() > slack[layer]:
                del watched[layer]
    return [layer for layer in at_risk if layer not in watched]


def _unsign(job: Job, layer: Layer, reason: str) -> None:
    stored = layer.stored
    assert stored is not None
    edit = job.editor.exact("avoid-saturation", layer.node, reason)
    edit.set_constant(layer.node, 1, stored.retyped(UINT8))
