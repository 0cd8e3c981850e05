"""Remove pairs that do nothing, and clamps that a pair already does."""

from dataclasses import replace

import onnx_ir as ir

from requant.graph.lifted import PAIR, Origin, node_grid, origin_of
from requant.graph.nodes import SIZE_OPS, name_of, nodes_of, op_of, operand, produced_by, readers, sole_reader
from requant.grid import Grid
from requant.ops import clamp_limits
from requant.passes.job import Job


def simplify_pairs(job: Job) -> None:
    for pair in nodes_of(job.model, PAIR):
        while pair.graph is not None and (_absorb_clamp(job, pair) or _absorb_earlier_pair(job, pair)):
            pass
    for pair in nodes_of(job.model, PAIR):
        _merge_twins(job, pair)


def _absorb_clamp(job: Job, pair: ir.Node) -> bool:
    """A Relu or Clip before a pair is a narrower range of codes. Often it is no narrower than the storage."""
    clamp, grid = operand(pair).producer(), node_grid(pair)
    limits = None if clamp is None else clamp_limits(clamp)
    if clamp is None or limits is None or not grid.stable or not grid.per_tensor:
        return False
    narrowed = grid.but(codes=(int(grid.quantize(limits.low)), int(grid.quantize(limits.high))))
    may_narrow = job.target.narrow_ranges and grid.storage.bits <= 8
    # While the clamp has other readers, taking it from one would fork the tensor before it.
    alone = not clamp.outputs[0].is_graph_output() and all(op_of(n) == PAIR for n in readers(clamp.outputs[0]))
    if not alone or (narrowed != grid and not may_narrow):
        return False
    edit = job.editor.exact("absorb-clamp", clamp)
    edit.set_grid(pair, narrowed)
    edit.set_input(pair, 0, operand(clamp))
    return True


def _absorb_earlier_pair(job: Job, pair: ir.Node) -> bool:
    """Two pairs in a row are one only if they round to the same points."""
    earlier = produced_by(operand(pair), PAIR)
    if earlier is None:
        return False
    first, second = node_grid(earlier), node_grid(pair)
    shift = _code_shift(first, second)
    if shift is None:
        return False
    low, high = first.qmin + shift, first.qmax + shift
    if second.qmin <= low and high <= second.qmax and (shift == 0 or sole_reader(earlier.outputs[0]) is None):
        edit = job.editor.exact("merge-pairs", pair)
        earlier.meta["origin"] = _merged_origin(earlier, pair)
        edit.replace(pair.outputs[0], earlier.outputs[0])
        return True
    if sole_reader(earlier.outputs[0]) is None:
        return False
    merged = second.but(codes=tuple(min(max(code, second.qmin), second.qmax) for code in (low, high)))
    if merged.narrowed and merged != second and not job.target.narrow_ranges:
        return False
    edit = job.editor.exact("merge-pairs", earlier)
    pair.meta["origin"] = _merged_origin(earlier, pair)
    edit.set_grid(pair, merged)
    edit.set_input(pair, 0, operand(earlier))
    return True


def _merged_origin(first: ir.Node, second: ir.Node) -> Origin:
    a, b = origin_of(first), origin_of(second)
    return replace(b if b.how == "stated" else a, approximate=a.approximate or b.approximate)


def _code_shift(first: Grid, second: Grid) -> int | None:
    """What to add to a code of the first grid to get the second's for the same value, if one number does."""
    if not (first.stable and second.stable) or first.storage.bits != second.storage.bits:
        return None
    if first.full == second.full:
        return 0
    same_step = first.per_tensor and second.per_tensor and first.scale == second.scale
    return int(second.zero_point - first.zero_point) if same_step else None


def _merge_twins(job: Job, pair: ir.Node) -> None:
    source, result = operand(pair), pair.outputs[0]
    siblings = [node for node in source.consumers() if node is not pair and node.graph is pair.graph]
    twins = [node for node in siblings if op_of(node) == PAIR and node_grid(node) == node_grid(pair)]
    for twin in twins:
        pair.meta["origin"] = _merged_origin(pair, twin)
        job.editor.exact("merge-pairs", twin, f"a twin of `{name_of(pair)}`").replace(twin.outputs[0], result)
    # A Shape of the unrounded value would keep its producer from fusing.
    measures = [node for node in siblings if op_of(node) in SIZE_OPS]
    if measures and sole_reader(source) is pair and source.producer() is not None:
        edit = job.editor.respell()
        edit.move_after_input(pair)
        for node in measures:
            edit.set_input(node, 0, result)
