"""Place pairs for runtimes that quantize what layers read, and fuse what follows a layer into it."""

import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.facts import moved_fact
from requant.analysis.ranges import Ranges
from requant.graph.constants import is_constant
from requant.graph.editor import GridChange
from requant.graph.lifted import PAIR, Origin, grid_of, node_grid
from requant.graph.nodes import is_float, name_of, nodes_of, op_of, operand, produced_by, readers, sole_reader
from requant.kernels.layer import LAYER_OPS, Layer, layers_of
from requant.ops import rule_of
from requant.passes.job import Job
from requant.passes.legalize.edges import overhang, round_edge, target_origin


def reach_layer_inputs(job: Job) -> None:
    """Repeat a grid after the data movement that leads to a layer, where propagation is otherwise off."""
    if job.target.complete != "none" or not job.target.fused_skips:
        return
    wanted = {value for layer in layers_of(job.model) for value in (layer.input, layer.weight)}
    wanted.update(operand(node, index) for node, index in skips_of(job.model))
    for node in nodes_of(job.model, reverse=True):
        if rule_of(node).commutes and any(value in wanted for value in node.outputs):
            wanted.update(value for _, value in rule_of(node).data_inputs(node))
    for node in nodes_of(job.model):
        rule = rule_of(node)
        for position, value in enumerate(rule.data_outputs(node) if rule.commutes else ()):
            fact = moved_fact(node, rule, position) if value in wanted and is_float(value) else None
            if fact is not None and fact.exact and job.target.takes_activation(fact.grid):
                origin = Origin("forward", name_of(node), name_of(fact.source))
                job.editor.exact("grid-forward", node).pair_for_all(value, fact.grid, origin)


def skips_of(model: ir.Model) -> list[tuple[ir.Node, int]]:
    """Each Add that follows a quantized layer, with the input that goes around that layer."""
    skips, order = [], {node: position for position, node in enumerate(nodes_of(model))}
    for node in nodes_of(model, "Add"):
        if any(map(is_constant, node.inputs)) or node.inputs[0] is node.inputs[1]:
            continue
        layers = {index: layer for index in (0, 1) if (layer := _layer_before(operand(node, index)))}
        if layers:
            # Of two layers, the skip is the projection: its input is the older one.
            main = max(layers, key=lambda index: order.get(layers[index].input.producer() or node, 0))
            skips.append((node, 1 - main))
    return skips


def _layer_before(value: ir.Value) -> Layer | None:
    """The Conv whose result is read here alone, perhaps through a pair."""
    if (pair := produced_by(value, PAIR)) is not None and sole_reader(value) is not None:
        value = operand(pair)
    node = produced_by(value, "Conv") if sole_reader(value) is not None else None
    return Layer(node) if node is not None and all(map(grid_of, node.inputs[:2])) else None


def grid_skips(job: Job) -> None:
    """A float skip keeps the fused kernel's output in float. It takes the grid that the block's first layer reads."""
    if not job.target.fused_skips:
        return
    ranges = Ranges(job.model)
    for node, index in skips_of(job.model):
        value = operand(node, index)
        pairs = [reader for reader in readers(value) if op_of(reader) == PAIR and _feeds_layer(reader)]
        grids = [grid for grid in map(node_grid, pairs) if grid.per_tensor and job.target.takes_activation(grid)]
        if grid_of(value) is not None or not grids:
            continue
        grid = max(grids, key=lambda grid: grid.bounds[1] - grid.bounds[0])
        view = downstream_tolerance(node.outputs[0])
        # A grid that serves its layer as a Relu would cut off half of the skip.
        if ranges[value].low < 0 and grid.bounds[0] == 0:
            continue
        error = max(grid.step / 2, overhang(ranges[value], grid))
        if edit := job.editor.cheapest("grid-skip", node, grid, error=error, slack=view.slack, allow="merge-grids"):
            round_edge(edit, node, index, grid, target_origin(job, node, error))


def _feeds_layer(pair: ir.Node) -> bool:
    return any(op_of(reader) in LAYER_OPS for reader in readers(pair.outputs[0]))


def unround_sums(job: Job) -> None:
    """Drop a grid between a layer and its Add that the target would have to replace anyway."""
    for node, index in skips_of(job.model) if job.target.fused_skips else ():
        pair = produced_by(node.inputs[1 - index], PAIR)
        if pair is None or grid_of(node.inputs[index]) is None:
            continue
        grid = node_grid(pair)
        wanted = job.target.takes_activation(grid) or grid.storage.name in job.target.emulated_types
        if wanted or not all(grid.bounds):  # an end at zero is a Relu
            continue
        if edit := job.editor.lossy(
            "regrid", pair, GridChange(grid, wording=f"{{}}, so that `{name_of(node)}` fuses"), allow="regrid"
        ):
            edit.replace(pair.outputs[0], operand(pair))
