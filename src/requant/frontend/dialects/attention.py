"""The attention ops in standard ops. Inside, tensors have batch, heads, sequence and the features of a head."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from requant.frontend.dialects.cache_codes import CacheCodes
from requant.frontend.dialects.fused import normalized
from requant.frontend.dialects.operators import biased, dequantized
from requant.frontend.dialects.reader import (
    Reader,
    Unreadable,
    inputs,
    known,
    length,
    require_defaults,
    results,
    size_at,
)
from requant.frontend.dialects.rotary import join_heads, positions_from, rotated, split_heads
from requant.graph.builder import Builder, Input
from requant.graph.nodes import CONTRIB, attribute, operand, rank
from requant.graph.opset import opset_of
from requant.grid import Array

_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64


def _attend(
    at: Builder,
    node: ir.Node,
    heads: Sequence[ir.Value],
    size: int,
    biases: Sequence[ir.Value | None],
    sink: Input = None,
) -> ir.Value:
    """`heads` are the queries, keys and values. A `sink` is one more score for each head, which weighs no value."""
    query, key, value = heads
    count = attribute(node, "q_num_heads") or attribute(node, "num_heads") or size_at(operand(node), 1)
    shared = attribute(node, "kv_num_heads") or (count if node.domain else size_at(operand(node, 1), 1))
    if 1 < shared < count:
        key, value = (at.Gather(each, np.arange(count) // (count // shared), axis=1) for each in (key, value))
    scores = at.MatMul(query, at.Transpose(key, perm=[0, 1, 3, 2]))
    scores = at.Mul(scores, attribute(node, "scale") or 1 / math.sqrt(size))
    if cap := attribute(node, "softcap"):
        scores = at.Mul(at.Tanh(at.Div(scores, cap)), cap)
    for bias in biases:
        scores = biased(at, scores, bias)
    if sink is None:
        return at.MatMul(at.Softmax(scores, axis=-1), value)
    column = at.Expand(at.Reshape(sink, [-1, 1, 1]), at.Shape(at.Slice(scores, [0], [1], [3])))
    return at.MatMul(at.Slice(at.Softmax(at.Concat(scores, column, axis=3), axis=-1), [0], [-1], [3]), value)


def _penalty(at: Builder, seen: ir.Value, like: ir.Value, fill: float | None = None) -> ir.Value:
    """What to add to the scores: nothing where a key is `seen`, and elsewhere `fill` or the lowest number."""
    lowest = _lowest(like)
    filled = np.asarray(max(fill or -math.inf, float(lowest)), lowest.dtype)
    return at.Where(seen, np.zeros_like(lowest), filled, dtype=like.dtype)


def _lowest(like: ir.Value) -> Array:
    real = known(like.dtype, "its types are unknown").numpy()
    return np.asarray(ml_dtypes.finfo(real).min, real)  # type: ignore[no-untyped-call]


def _columns(at: Builder, key: ir.Value) -> ir.Value:
    return at.Range(0, length(at, key, 2), 1)


def _causal(at: Builder, query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value:
    rows = at.Transpose(positions_from(at, 0 if past is None else length(at, past, 2), query, 2))
    return _penalty(at, at.Not(at.Greater(_columns(at, key), rows, dtype=_BOOL)), query)


def _padding(at: Builder, node: ir.Node, mask: ir.Value | None, key: ir.Value) -> ir.Value | None:
    """From flags for each key, or from where each sequence ends and perhaps where it starts."""
    if mask is None:
        return None
    if (count := known(rank(mask), "the rank of its mask is unknown")) > 3:
        raise Unreadable("its mask has four dimensions")
    if count > 1:
        seen = at.Unsqueeze(at.Greater(mask, 0, dtype=_BOOL), [1, 2][: 4 - count])
    else:
        batch, columns = at.Slice(at.Shape(key), [0], [1]), _columns(at, key)
        # Only a mask of twice the batch holds starts. A longer one goes on with offsets, which change no score.
        has_starts = at.cast(at.Equal(at.Shape(mask), at.Mul(batch, 2), dtype=_BOOL), _INT64)
        given = at.Slice(mask, [0], at.Add(batch, at.Mul(batch, has_starts)))
        limits = at.cast(at.Concat(given, at.Mul(given, 0), axis=0), _INT64)
        ends, starts = (
            at.Unsqueeze(at.Slice(limits, at.Mul(batch, n), at.Mul(batch, n + 1)), [1, 2, 3]) for n in (0, 1)
        )
        seen = at.And(at.Less(columns, ends, dtype=_BOOL), at.Not(at.Less(columns, starts, dtype=_BOOL)))
    return _penalty(at, seen, key, attribute(node, "mask_filter_value", -10000.0))


def _after(at: Builder, past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None else at.Concat(past, new, axis=2)


def _pieces(at: Builder, x: ir.Value, widths: Sequence[int]) -> list[ir.Value]:
    ends = np.cumsum(widths).tolist()
    return [at.Slice(x, [end - width], [end], [-1]) for end, width in zip(ends, widths, strict=True)]


def _self_attention(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Attention and QAttention project their input themselves, and stack the keys and values of their cache."""
    require_defaults(node, do_rotary=0, past_present_share_buffer=0)
    x, weight, heads, extra = operand(node), operand(node, 1), attribute(node, "num_heads"), None
    widths = list(attribute(node, "qkv_hidden_sizes") or [size_at(weight, 1) // 3] * 3)
    if node.op_type == "QAttention":
        _, _, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = inputs(node, 9)
        x, weight = dequantized(at, x, x_scale, x_zero), dequantized(at, weight, weight_scale, weight_zero)
    else:
        _, _, bias, mask, past, extra = inputs(node, 6)
    pieces = _pieces(at, biased(at, at.MatMul(x, weight), bias), widths)
    query, key, value = (split_heads(at, each, heads, n // heads) for each, n in zip(pieces, widths, strict=True))
    old_key, old_value = (past and at.Gather(past, np.int64(index)) for index in (0, 1))
    key, value = _after(at, old_key, key), _after(at, old_value, value)
    causal = _causal(at, query, key, old_key) if attribute(node, "unidirectional") else None
    result = _attend(at, node, (query, key, value), widths[0] // heads, [extra, _padding(at, node, mask, key), causal])
    present = at.Concat(at.Unsqueeze(key, [0]), at.Unsqueeze(value, [0]), axis=0)
    return results(node, join_heads(at, result, widths[2]), present)


def _multi_head(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    *given, bias, mask, extra, old_key, old_value = inputs(node, 8)
    heads, given_three = attribute(node, "num_heads"), [known(each, "its inputs are packed") for each in given]
    # Keys and values of four dimensions are projected and split already.
    split = [known(rank(each), "the rank of an input is unknown") == 4 for each in given_three]
    widths = [size_at(each, -1) * (heads if done else 1) for each, done in zip(given_three, split, strict=True)]
    biases: Sequence[ir.Value | None] = [None] * 3 if bias is None else _pieces(at, bias, widths)
    query, key, value = (
        each if done else split_heads(at, biased(at, each, own), heads, width // heads)
        for each, own, width, done in zip(given_three, biases, widths, split, strict=True)
    )
    key, value = _after(at, old_key, key), _after(at, old_value, value)
    causal = _causal(at, query, key, old_key) if attribute(node, "unidirectional") else None
    if causal is not None:  # a single query sees every key
        causal = at.Mul(causal, at.cast(at.Greater(length(at, query, 2), 1, dtype=_BOOL), causal.dtype))
    result = _attend(at, node, (query, key, value), widths[0] // heads, [extra, _padding(at, node, mask, key), causal])
    return results(node, join_heads(at, result, widths[2]), key, value)


def _standard(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    require_defaults(node, left_window_size=-1, right_window_size=-1)
    *_, mask, old_key, old_value = inputs(node, 6)
    heads, flat = [operand(node, index) for index in range(3)], known(rank(operand(node)), "a rank is unknown") == 3
    counts = [attribute(node, f"{role}_num_heads") if flat else 1 for role in ("q", "kv", "kv")]
    sizes = [size_at(each, -1) // count for each, count in zip(heads, counts, strict=True)]
    if flat:
        heads = [split_heads(at, *each) for each in zip(heads, counts, sizes, strict=True)]
    query, key, value = heads[0], _after(at, old_key, heads[1]), _after(at, old_value, heads[2])
    causal = _causal(at, query, key, old_key) if attribute(node, "is_causal") else None
    bias = mask and _lengthened(at, _penalty(at, mask, query) if mask.dtype == _BOOL else mask, key, mask)
    result = _attend(at, node, (query, key, value), sizes[0], [causal, bias])
    if mask is not None and bias is not None:
        seen = at.Greater(bias, _lowest(bias) if mask.dtype == _BOOL else -math.inf, dtype=_BOOL)
        seen = seen if causal is None else at.And(seen, at.Equal(causal, 0, dtype=_BOOL))
        # A query that may see no key gives zeros.
        sees = at.Greater(at.reduce("ReduceMax", at.Cast(seen, to=ir.DataType.INT32), [-1]), 0, dtype=_BOOL)
        result = at.Where(sees, result, np.zeros_like(_lowest(query)), dtype=query.dtype)
    return results(node, join_heads(at, result, counts[0] * sizes[2]) if flat else result, key, value)


def _lengthened(at: Builder, bias: ir.Value, key: ir.Value, mask: ir.Value) -> ir.Value:
    """From opset 24 on, a mask may end before the keys do, and hides the rest."""
    if opset_of(at.edit.model) < 24:
        return bias
    return at.Pad(bias, at.Concat([0], _missing_keys(at, key, mask), axis=0), _lowest(bias), [-1])


def _missing_keys(at: Builder, key: ir.Value, mask: ir.Value) -> ir.Value:
    return at.Unsqueeze(at.Sub(length(at, key, 2), length(at, mask, -1)), [0])


def _group_query(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Each sequence of the batch has its own length, and its new keys go right after its own past."""
    require_defaults(node, sliding_window_cache=0, causal=1)
    _, key, value, old_key, old_value, last, total, cos, sin, positions, extra, sink, _, _, *gains = inputs(node, 16)
    counts, query = [attribute(node, "num_heads"), *[attribute(node, "kv_num_heads")] * 2], operand(node)
    size = size_at(query, -1) // (sum(counts) if key is None else counts[0])
    caches = [CacheCodes.of(at, node, side, size) for side in (0, 1)]
    flat = [query, key, value] if key and value else _pieces(at, query, [count * size for count in counts])
    heads = [split_heads(at, each, count, size) for each, count in zip(flat, counts, strict=True)]
    for index, gain in enumerate(gains):
        epsilon = attribute(node, f"{'qk'[index]}_norm_epsilon") or attribute(node, "qk_norm_epsilon", 1e-6)
        heads[index] = (
            heads[index] if gain is None else normalized(at, heads[index], gain, None, epsilon, centred=False)
        )
    new, slots = length(at, query, 1), at.Reshape(at.cast(known(total, "it has no length"), _INT64), [])
    ends = at.Reshape(at.Add(at.cast(known(last, "it has no lengths"), _INT64), 1), [-1, 1])
    # In a first prompt, a short sequence is padded at its end, and has no past.
    starts = at.Mul(at.Sub(ends, new), at.cast(at.Less(new, slots, dtype=_BOOL), _INT64))
    places = positions_from(at, starts, query, 1)
    if attribute(node, "do_rotary"):
        half, interleaved = size_at(known(cos, "it has no angles"), -1), bool(attribute(node, "rotary_interleaved"))
        if positions is not None:  # in a first prompt, the kernel counts on from the very first of them
            counted = at.Add(places, at.Gather(at.Reshape(positions, [-1]), np.int64(0)))
            positions = at.Where(at.Less(new, slots, dtype=_BOOL), positions, counted, dtype=_INT64)
        angles = [at.Gather(table, positions or places) for table in (cos, sin)]
        heads[:2] = (rotated(at, each, size, angles[0], angles[1], half, interleaved) for each in heads[:2])
    if old_key is not None and old_value is not None:
        columns = at.Range(0, at.Max(slots, length(at, old_key, 2)), 1)
        heads[1:] = (
            _written(at, cache.real(old), cache.real(cache.stored(each)), starts, columns)
            for cache, old, each in zip(caches, (old_key, old_value), heads[1:], strict=True)
        )
    rows, columns = at.Unsqueeze(at.Min(places, at.Sub(ends, 1)), [1, 3]), _columns(at, heads[1])
    hidden = at.Greater(columns, rows, dtype=_BOOL)
    if (window := attribute(node, "local_window_size", -1)) >= 0:
        hidden = at.Or(hidden, at.Less(columns, at.Sub(rows, window - 1), dtype=_BOOL))
    if sink is None and attribute(node, "smooth_softmax", 0) == 1:
        sink = at.edit.constant(np.zeros(1, known(query.dtype, "its types are unknown").numpy()), f"{node.name}_sink")
    if extra is not None:  # it covers the total length, which a preallocated cache exceeds
        extra = at.Pad(extra, at.Concat([0] * 7, _missing_keys(at, heads[1], extra), axis=0))
    result = _attend(at, node, heads, size, [extra, _penalty(at, at.Not(hidden), query)], sink)
    return results(node, join_heads(at, result, counts[0] * size), *map(CacheCodes.stored, caches, heads[1:]))


def _written(at: Builder, past: ir.Value, new: ir.Value, starts: ir.Value, columns: ir.Value) -> ir.Value:
    """A cache with these `columns`: each sequence's past up to its start, the new entries, and zeros."""
    entries = at.Pad(at.Concat(past, new, axis=2), [0] * 6 + [1, 0])
    later = at.Min(at.Add(at.Sub(columns, starts), length(at, past, 2)), at.Sub(length(at, entries, 2), 1))
    sources = at.Where(at.Less(columns, starts, dtype=_BOOL), columns, later, dtype=_INT64)
    shape = at.Shape(at.Slice(entries, [0], [1], [2]))
    return at.GatherElements(entries, at.Expand(at.Unsqueeze(sources, [1, 3]), shape), axis=2)


ATTENTION: dict[str, Reader] = {
    "Attention": _standard,
    f"{CONTRIB}.Attention": _self_attention,
    f"{CONTRIB}.QAttention": _self_attention,
    f"{CONTRIB}.MultiHeadAttention": _multi_head,
    f"{CONTRIB}.GroupQueryAttention": _group_query,
}
