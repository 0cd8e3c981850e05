"""Run a Conv and its LeakyRelu on integers with no grid between them.

Where the slope is at most 1, the activation is max(x, slope * x), and a grid passes backward through Max. So the
Conv runs twice on the same codes, with two scales. One 8-bit grid before the activation would need a step several
times that of the grid after it.
"""

import numpy as np
import onnx_ir as ir

from requant.analysis.demands import demand_on
from requant.analysis.support import takes_weight
from requant.graph.constants import values_of
from requant.graph.nodes import attribute, op_of, producer_of, rank, sole_reader
from requant.grid import Array
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias


def hoist_leaky_relus(job: Job) -> None:
    """A network with its channels last has a Transpose between each Conv and its activation. Swap the two."""
    for layer in layers_of(job.model, "Conv"):
        move = sole_reader(layer.output, "Transpose")
        node = move and sole_reader(move.outputs[0], "LeakyRelu", "PRelu")
        if move is None or node is None or layer.stored is None or not (perm := attribute(move, "perm")):
            continue
        slopes = [values_of(value) for value in node.inputs[1:]]
        if any(each is None or each.ndim > len(perm) for each in slopes):
            continue
        edit = job.editor.exact("hoist-activation", node, f"before `{move.name}`")
        moved = [np.transpose(np.array(each, ndmin=len(perm)), np.argsort(perm)) for each in slopes]
        early = edit.at(node)[node.op_type](layer.output, *moved, like=layer.output, **node.attributes)
        edit.supersede(node.outputs[0], edit.at(node).Transpose(early, perm=perm, like=node.outputs[0]))


def split_leaky_relus(job: Job) -> None:
    for layer in layers_of(job.model, "Conv"):
        if leak := leak_after(job, layer):
            _split(job, layer, *leak)


def leak_after(job: Job, layer: Layer) -> tuple[ir.Node, Array] | None:
    """The activation and its slopes, if the Conv can be split and its kernel cannot apply them."""
    node = sole_reader(layer.output, "LeakyRelu", "PRelu") if job.support.splits_leaky_relus else None
    if node is None or layer.stored is None or layer.product_scales is None:
        return None
    if node in job.support.epilogue(layer).nodes:
        return None
    if layer.bias() is None or not takes_weight(layer, job.target):
        return None
    slopes, demand = _slopes(node, layer), demand_on(node.outputs[0])
    if slopes is None or demand is None or not (slopes <= 1).all():
        return None
    takes = all(grid is not None and job.target.takes_activation(grid) for grid in (layer.input_grid, demand.grid))
    return (node, slopes) if takes else None


def _split(job: Job, layer: Layer, node: ir.Node, slopes: Array) -> None:
    stored, bias = layer.stored, layer.bias()
    assert stored is not None and bias is not None
    weight = stored.times(slopes, layer.weight_axis)
    if not weight.grid.stable or (edit := job.editor.bounded("split-leaky-relu", node)) is None:
        return
    inputs, attributes, hint = [layer.input, layer.weight], layer.node.attributes, f"{layer.name}_negative"
    leaked = edit.at(node).Conv(*inputs, name=hint, like=layer.output, **attributes)
    twin = Layer(producer_of(leaked))
    edit.set_constant(twin.node, 1, weight)
    if bias.any():
        set_bias(edit, twin, bias * slopes)
    result = node.outputs[0]
    edit.rebuild(node, edit.at(node).Max(layer.output, leaked, like=result))


def _slopes(node: ir.Node, layer: Layer) -> Array | None:
    """One slope, or one for each channel."""
    if op_of(node) == "LeakyRelu":
        return np.asarray(np.float32(attribute(node, "alpha", 0.01)), np.float64)
    slopes, count = values_of(node.inputs[1]), rank(layer.weight)
    if slopes is None or count is None:
        return None
    by_channel = slopes.ndim >= count - 1 and slopes.shape[1 - count] == slopes.size
    return slopes.astype(np.float64).ravel() if by_channel or slopes.size == 1 else None
