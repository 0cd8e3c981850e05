"""Reshape images with their channels last. Ranks must be known; sizes may be symbolic.

ONNX Runtime's integer convolutions keep channels last, so these Transposes cancel against its own.
"""

from collections.abc import Sequence

import onnx_ir as ir

from requant.graph.builder import Builder, Input
from requant.graph.edit import Edit
from requant.graph.nodes import is_float, nodes_of, operand, sizes_of, sole_reader


def transposed(at: Builder, value: ir.Value, order: Sequence[int]) -> ir.Value:
    return at.Transpose(value, shape=[sizes_of(value)[axis] for axis in order], perm=list(order))


def to_channels_last(at: Builder, value: ir.Value) -> ir.Value:
    return transposed(at, value, [0, *range(2, len(sizes_of(value))), 1])


def to_channels_first(at: Builder, value: ir.Value) -> ir.Value:
    last = len(sizes_of(value)) - 1
    return transposed(at, value, [0, last, *range(1, last)])


def with_tail(at: Builder, value: ir.Value, kept: int, tail: Sequence[int]) -> ir.Value:
    """Reshape all but the first `kept` axes."""
    return at.Reshape(
        value, [*[0] * kept, *tail], shape=[*sizes_of(value)[:kept], *(n if n > 0 else None for n in tail)]
    )


def stretched(at: Builder, value: ir.Value, like: ir.Value, factors: Sequence[int], channels: int) -> ir.Value:
    """Reshape to the channels-last shape of `like`, with its spatial sizes multiplied."""
    batch, *spatial, _ = sizes_of(like)
    spatial = [size and size * factor for size, factor in zip(spatial, factors, strict=True)]
    shape: Input = [0, *(size or -1 for size in spatial), channels]
    if None in spatial and [batch, *spatial].count(None) > 1:  # an empty batch leaves -1 undecided
        shape = at.Add(at.Mul(at.Shape(like), [1, *factors, 0]), [0] * (len(factors) + 1) + [channels])
    return at.Reshape(value, shape, shape=[batch, *spatial, channels])


def sink_clips(edit: Edit) -> None:
    """The runtime cancels no Transposes across a Clip of codes, so that waits until the pixels are reshaped."""
    for node in nodes_of(edit.model, "Clip"):
        result = last = value = node.outputs[0]
        passed = []
        if is_float(result) or sole_reader(result, "Transpose") is None:
            continue
        while (mover := sole_reader(value, "Transpose", "Reshape")) is not None:
            passed.append(value := mover.outputs[0])
            last = value if mover.op_type == "Reshape" else last
        if last is not result:
            limits, name, meaning = node.inputs[1:], last.name, last.meta.get("meaning")
            edit.replace(result, operand(node))
            for value in passed[: passed.index(last) + 1]:  # verification must not take them for what they were
                value.name = edit.names.value(f"{value.name}_unclipped")
                value.meta.pop("meaning", None)
            clipped = edit.interpose(last, edit.at().Clip(last, *limits, like=last))
            clipped.name = name
            if meaning is not None:
                clipped.meta["meaning"] = meaning
