"""Keep the meaning of pairs that the runtime strips, and of integer inputs and outputs that it cannot convert."""

from __future__ import annotations

from requant.backends.expand_qdq import legalize
from requant.frontend.inference import call_of
from requant.graph.constants import tensor_of
from requant.graph.editor import producer_of
from requant.graph.lower import parameters
from requant.graph.nodes import DEQUANTIZE, PAIR, QUANTIZE, grid_of, name_of, node_grid, nodes_of, operand
from requant.graph.opset import opset_of
from requant.ops.layers import layers_of
from requant.passes.job import Job


def protect_emulated_pairs(job: Job) -> None:
    """Losing such a pair's rounding is harmless, but its clamp may be the model's only Relu."""
    emulated = job.target.emulated_types
    for pair in nodes_of(job.model, PAIR) if emulated else ():
        grid, source = node_grid(pair), operand(pair)
        if grid.storage.name in emulated and grid.stable:
            edit = job.editor.exact("clamp-values", pair, f"the runtime drops the clamp of {grid.storage}")
            ends = grid.dequantize([grid.qmin, grid.qmax]) if grid.per_tensor else grid.scale.dtype.type(grid.bounds)
            limits = [edit.constant(end, f"{name_of(pair)}_limit") for end in ends]
            edit.set_input(pair, 0, edit.add("Clip", [source, *limits], before=pair, like=source))
            edit.set_grid(pair, grid.full if grid.per_tensor else grid)
    for layer in layers_of(job.model, "Gemm", "MatMul") if emulated else ():
        grid_before, stored = grid_of(layer.input), layer.stored
        if stored is not None and grid_before is not None and grid_before.storage.name in emulated:
            # Before integer weights, it would round the stripped input to 8 bits on the fly.
            edit = job.editor.exact("dequantize-ahead", layer.node, "weights")
            edit.set_input(layer.node, 1, edit.constant(stored.as_floats(), name_of(layer.weight)))
            layer.node.meta["in_float"] = f"{job.target.name} has no integer kernel for its input ({grid_before})"


def cast_boundaries(job: Job) -> None:
    """Inputs and outputs keep their types, so a lone Q or DQ that the target lacks becomes arithmetic."""
    target, edit, places = job.target, job.editor.respell(), set()
    for node in nodes_of(job.model, QUANTIZE, DEQUANTIZE) if target.cast_boundaries else ():
        grid, source, result = node_grid(node), operand(node), node.outputs[0]
        legal = grid.storage.name in target.activation_types and target.takes_activation(grid)
        if legal or tensor_of(source) is not None or grid.narrowed or grid.block_size:
            continue
        inputs, axis = [source, *parameters(edit, grid, name_of(result))], {"axis": grid.axis or 0}
        spelled = edit.add(f"{node.op_type}Linear", inputs, axis, before=node, like=result)
        edit.rebuild(node, spelled)
        places.add(call_of(producer_of(spelled), opset_of(job.model)).place)
    if places:
        legalize(job.editor, keeps=lambda call: call.place not in places)
