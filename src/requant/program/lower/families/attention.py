"""Attention as one operator, which reads its heads where they lie and never stores all of its scores."""

from dataclasses import replace

import onnx_ir as ir

from requant.graph.constants import scalar_of
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import name_of, op_of, operand
from requant.grid import INT32, UINT8, Grid
from requant.ops.attention import shared_heads
from requant.ops.scores import DecomposedAttention, decomposed_attention
from requant.program.ir import FLOAT, Tensor
from requant.program.layout import Order, View
from requant.program.lower.translation import Translation
from requant.program.ops import MOST_MASKS, MOST_SCORE_STEPS, Attention, Kind, ScoreStep
from requant.program.sizes import broadcast_size, is_fixed

_LONGEST_HEAD = INT32.highest // 255**2


def translate_attention(t: Translation, last: ir.Node) -> bool:
    if (found := decomposed_attention(last)) is None:
        return False
    (keys, key_factor), (values, value_factor) = _heads(t, operand(found.product, 1)), _heads(t, operand(last, 1))
    queries, (steps, masks) = t.view(operand(found.product)), _score_steps(t, found)
    rank = queries.rank
    if rank not in (3, 4) or {keys.rank, values.rank} != {rank} or any(mask.rank > rank for mask in masks):
        return False
    q, k, v, *masks = (_with_heads(view.widened(rank)) for view in (queries, keys, values, *masks))
    k = k.transposed((0, 1, 3, 2))
    if len(masks) > MOST_MASKS or len(steps) >= MOST_SCORE_STEPS or not _fit(q, k, v, masks):
        return False
    batch = broadcast_size(q.shape[0], broadcast_size(k.shape[0], v.shape[0]))
    t.require_equal(k.shape[2], v.shape[2])
    for view in (q, k, v):
        t.require_broadcast(view.shape[0], batch)
    for mask in masks:
        for size, full in zip(mask.shape, (batch, *q.shape[1:3], k.shape[2]), strict=True):
            t.require_broadcast(size, full)
    on_codes = _bytes(t, q) and _bytes(t, k) and q.shape[3] <= _LONGEST_HEAD
    # The weights of a row sum to 1, and rounding at most doubles each.
    sums_fit = found.rounding and _counts(found.rounding) <= 255 and 2 / found.rounding.step * 255 < INT32.highest
    grids = [_bytes(t, view) if fits else None for view, fits in ((q, on_codes), (k, on_codes), (v, sums_fit))]
    placed = [_rows(t, view, grid) for view, grid in zip((q, k, v), grids, strict=True)]
    steps = [ScoreStep(factor=key_factor)] * (key_factor != 1) + steps
    op = Attention(
        tuple(order for _, order in placed),
        tuple(steps),
        found.rounding,
        found.guards_empty_rows,
        name_of(found.product),
    )
    inputs = [*(x for x, _ in placed), *(t.place(mask) for mask in masks)]
    y = t.add(op, inputs, (batch, q.shape[2], q.shape[1], v.shape[3]), FLOAT)
    y = y if value_factor == 1 else t.binary(Kind.MUL, y, value_factor)
    t.give(last, y, (0, 2, 1, 3) if rank == 4 else (0, 1, None, 2))
    return True


def _heads(t: Translation, value: ir.Value) -> tuple[View, float]:
    """Keys or values with each shared head once, and a factor that they still lack."""
    if (found := shared_heads(value)) is None:
        return t.view(value), 1.0
    view, factor = t.view(found.source), 1.0
    x = view.tensor
    for step in found.steps:
        if op_of(step) in ("Mul", "Div"):
            factor *= _factor(step)
        elif op_of(step) == PAIR and (grid := t.carrier(node_grid(step))) and not grid.narrowed:
            x, factor = t.on_grid(x if factor == 1 else t.binary(Kind.MUL, t.on_grid(x, None), factor), grid), 1.0
        else:
            return t.view(value), 1.0
    return (view.transposed((0, 1, 3, 2)) if found.transposed else view).holding(x), factor


def _factor(node: ir.Node) -> float:
    number = next(number for value in node.inputs[::-1] if (number := scalar_of(value)) is not None)
    return number if op_of(node) == "Mul" else 1 / number if number else float("inf")


def _score_steps(t: Translation, found: DecomposedAttention) -> tuple[list[ScoreStep], list[View]]:
    steps, masks = list[ScoreStep](), list[View]()
    for node, at in found.steps:
        if op_of(node) == PAIR:
            steps.append(ScoreStep(rounding=node_grid(node)))
        elif op_of(node) in ("Mul", "Div"):
            steps.append(ScoreStep(factor=_factor(node)))
        elif op_of(node) == "Add":
            steps.append(ScoreStep(mask=len(masks)))
            masks.append(t.operand(node.inputs[1 - at], None))
        elif op_of(node) == "Where":
            steps.append(ScoreStep(mask=len(masks), fill=scalar_of(node.inputs[3 - at]), kept=at == 1))
            masks.append(t.view(operand(node)))
    return steps, masks


def _with_heads(view: View) -> View:
    if view.rank == 4:
        return view
    return replace(view, shape=(view.shape[0], 1, *view.shape[1:]), axes=(view.axes[0], (), *view.axes[1:]))


def _fit(q: View, k: View, v: View, masks: list[View]) -> bool:
    fixed = [view.shape[axis] for view in (q, k, v) for axis in (1, 3)]
    if not is_fixed(fixed) or 0 in fixed or q.shape[3] != k.shape[3] or k.shape[1] != v.shape[1]:
        return False
    scores = (*q.shape[:3], k.shape[2])
    enlarges = any(
        full == 1 != size and is_fixed([size]) for m in masks for size, full in zip(m.shape, scores, strict=True)
    )
    return int(q.shape[1]) % int(k.shape[1]) == 0 and not enlarges


def _counts(grid: Grid) -> int:
    return grid.qmax - int(grid.zero_point)


def _bytes(t: Translation, view: View) -> Grid | None:
    grid = view.tensor.grid and t.carrier(view.tensor.grid)
    return grid.full if grid and grid.storage == UINT8 else None


def _rows(t: Translation, view: View, grid: Grid | None) -> tuple[Tensor, Order]:
    """The operand with the features of a head side by side, and its other axes as they lie."""
    order = (*(axis for axis in view.order if axis != 3), 3)
    return t.on_grid(t.place(view, order), grid), order
