"""Rotary embeddings in standard ops, and the layout of heads that attention shares with them."""

import numpy as np
import onnx_ir as ir

from requant.frontend.dialects.reader import Reader, inputs, known, length, require_defaults, results, size_at
from requant.graph.builder import Builder
from requant.graph.nodes import CONTRIB, attribute, operand, rank


def split_heads(at: Builder, x: ir.Value, heads: int, size: int) -> ir.Value:
    """From batch, sequence and features to batch, heads, sequence and the features of a head."""
    return at.Transpose(at.Reshape(x, [0, 0, heads, size]), perm=[0, 2, 1, 3])


def join_heads(at: Builder, x: ir.Value, width: int) -> ir.Value:
    return at.Reshape(at.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, width])


def positions_from(at: Builder, start: ir.Value | int, x: ir.Value, axis: int) -> ir.Value:
    """A row that counts along an axis of `x`, or a row for each of a column of starts."""
    return at.Add(at.Unsqueeze(at.Range(0, length(at, x, axis), 1), [0]), start)


def rotated(
    at: Builder, x: ir.Value, size: int, cos: ir.Value, sin: ir.Value, half: int, interleaved: bool
) -> ir.Value:
    """`x` has its heads split. `cos` and `sin` have `half` angles for each batch and position."""
    cos, sin = (at.Unsqueeze(table, [1]) for table in (cos, sin))
    places = ([0, 1], [2 * half] * 2, 2) if interleaved else ([0, half], [half, 2 * half], 1)
    real, imaginary = (at.Slice(x, [start], [end], [3], [places[2]]) for start, end in zip(*places[:2], strict=True))
    parts = [at.Sub(at.Mul(real, cos), at.Mul(imaginary, sin)), at.Add(at.Mul(imaginary, cos), at.Mul(real, sin))]
    if interleaved:
        parts = [at.Gather(at.Concat(*parts, axis=3), np.arange(2 * half).reshape(2, half).T.ravel(), axis=3)]
    parts += [at.Slice(x, [2 * half], [size], [3])] if 2 * half < size else []
    return at.Concat(*parts, axis=3) if len(parts) > 1 else parts[0]


def _rotary(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    require_defaults(node, is_packed_batching=0, scale=1.0)
    x, first = operand(node), 2 if node.domain else 1
    cos, sin, positions = operand(node, first), operand(node, first + 1), inputs(node, 4)[1 if node.domain else 3]
    flat, width = known(rank(x), "the rank of its input is unknown") == 3, size_at(x, -1)
    half = attribute(node, "rotary_embedding_dim", 0) // 2 or size_at(cos, -1)
    size = width // (attribute(node, "num_heads") or width // (2 * half)) if flat else width
    if positions is not None:
        if known(rank(positions), "the rank of its positions is unknown") < 2:  # only the first is given
            positions = positions_from(at, positions, x, -2)
        cos, sin = (at.Gather(table, positions) for table in (cos, sin))
    if half < size_at(operand(node, first), -1):
        cos, sin = (at.Slice(table, [0], [half], [2]) for table in (cos, sin))
    x = split_heads(at, x, width // size, size) if flat else x
    result = rotated(at, x, size, cos, sin, half, bool(attribute(node, "interleaved")))
    return results(node, join_heads(at, result, width) if flat else result)


ROTARY: dict[str, Reader] = dict.fromkeys(("RotaryEmbedding", f"{CONTRIB}.RotaryEmbedding"), _rotary)
