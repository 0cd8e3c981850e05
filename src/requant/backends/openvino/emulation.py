"""Keep the meaning of pairs that the runtime strips."""

from requant.graph.lifted import PAIR, grid_of, node_grid
from requant.graph.nodes import name_of, nodes_of, operand
from requant.kernels.layer import layers_of
from requant.passes.job import Job


def protect_emulated_pairs(job: Job) -> None:
    """Losing such a pair's rounding is harmless, but its clamp may be the model's only Relu."""
    emulated = job.target.emulated_types
    for pair in nodes_of(job.model, PAIR) if emulated else ():
        grid, source = node_grid(pair), operand(pair)
        if grid.storage.name in emulated and grid.stable:
            edit = job.editor.exact("clamp-values", pair, f"the runtime drops the clamp of {grid.storage}")
            ends = grid.dequantize([grid.qmin, grid.qmax]) if grid.per_tensor else grid.scale.dtype.type(grid.bounds)
            edit.set_input(pair, 0, edit.at(pair).Clip(source, *ends, like=source))
            edit.set_grid(pair, grid.full if grid.per_tensor else grid)
            if (result := pair.outputs[0]).is_graph_output():
                # Verification runs an output's pair on its own, and one with no op beside it does not load.
                edit.replace_outputs(result, edit.at().Clip(result, *ends, like=result))
    for layer in layers_of(job.model, "Gemm", "MatMul") if emulated else ():
        grid_before, stored = grid_of(layer.input), layer.stored
        if stored is not None and grid_before is not None and grid_before.storage.name in emulated:
            # Before integer weights, it would round the stripped input to 8 bits on the fly.
            edit = job.editor.exact("dequantize-ahead", layer.node, "weights")
            edit.set_input(layer.node, 1, edit.constant(stored.as_floats(), name_of(layer.weight)))
            job.layers.pin(layer, "no-kernel", f"{job.target.name} has no integer kernel for its input ({grid_before})")
