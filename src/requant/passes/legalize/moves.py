"""Move real values in the place of bare codes, for consumers whose data movement takes none."""

import onnx_ir as ir

from requant.graph.lifted import DEQUANTIZE, QUANTIZE, node_grid
from requant.graph.nodes import name_of, nodes_of, op_of, operand, producer_of, sole_reader
from requant.ops import Kind, Trait, has_trait, rule_of
from requant.passes.job import Job


def _only_moves(node: ir.Node | None) -> bool:
    if node is None or len(node.outputs) > 1:
        return False
    rule = rule_of(node)
    return op_of(node) == "MaxPool" or (
        rule.kind == Kind.MOVE and rule.data == (0,) and not has_trait(node, Trait.FILLS)
    )


def move_real_values(job: Job) -> None:
    """An input or a table is dequantized before it is transposed or gathered from, and an output quantized after."""
    pending = list(nodes_of(job.model, QUANTIZE, DEQUANTIZE))
    for node in pending:
        if node.graph is None or not ((grid := node_grid(node)).per_tensor and grid.stable):
            continue
        source, result = operand(node), node.outputs[0]
        move = source.producer() if op_of(node) == DEQUANTIZE else sole_reader(result)
        if move is None or not _only_moves(move) or move.graph is not node.graph:
            continue
        edit = job.editor.exact("move-values", move)
        real = edit.lifted(DEQUANTIZE, operand(move), grid, move) if op_of(node) == DEQUANTIZE else source
        at, hint = edit.at(move), f"{name_of(move.outputs[0])}_real"
        moved = at[move.op_type](
            real, *move.inputs[1:], name=hint, like=move.outputs[0], dtype=real.dtype, **move.attributes
        )
        if op_of(node) == DEQUANTIZE:
            pending.append(producer_of(real))
            edit.supersede(result, moved)
        else:
            pending.append(producer_of(codes := edit.lifted(QUANTIZE, moved, grid, move)))
            edit.supersede(move.outputs[0], codes)
