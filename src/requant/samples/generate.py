"""Values for a model's inputs, where the user gives none."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import attribute, dims, operand, optional_operand, readers
from requant.grid import Array, Interval, storage_of
from requant.ops import Kind, Trait, has_trait, rule_of

_SEARCH_LIMIT = 32
TABLE_AXES = {"Gather": "axis", "GatherBlockQuantized": "gather_axis"}


def generate(value: ir.Value, shape: list[int], rng: np.random.Generator, *, flat: bool) -> Array:
    """Values that span the input's grid: evenly if `flat`, and else as a bell. Masks, flags and counts are ones."""
    assert value.dtype is not None
    dtype = value.dtype.numpy()
    if dtype.kind == "O":
        return np.asarray(rng.integers(0, 4, shape)).astype(str).astype(object)  # a model may cast text to numbers
    span = expected_range(value)
    if dtype.kind in "biu":
        integers = rng.integers(int(span.low), int(span.high) + 1, shape) if span else np.ones(shape)
        return np.asarray(integers).astype(dtype)
    if span is None:
        return np.asarray(rng.normal(size=shape)).astype(dtype)
    middle, half = (span.low + span.high) / 2, (span.high - span.low) / 2
    return np.asarray(middle + half * (rng.uniform(-1, 1, shape) if flat else rng.normal(0, 0.25, shape))).astype(dtype)


def is_switch(value: ir.Value) -> bool:
    """A flag or a mask: booleans, or wide integers that are cast or compared, and index nothing."""
    if value.dtype is None or not value.dtype.is_integer():
        return value.dtype == ir.DataType.BOOL
    ends = [node for _, node in reached(value)]
    return expected_range(value) is None and any(
        node.op_type == "Cast" or has_trait(node, Trait.COMPARES) for node in ends
    )


def compared_with(value: ir.Value) -> list[float]:
    """The numbers that an input is tested against."""
    tests = (node for _, node in reached(value) if has_trait(node, Trait.COMPARES))
    tensors = (ir.convenience.get_const_tensor(other) for node in tests for other in filter(None, node.inputs))
    return [float(tensor.numpy().item()) for tensor in tensors if tensor is not None and tensor.size == 1]


def expected_range(value: ir.Value) -> Interval | None:
    """The span that is noted on the value, or else what the first grid or table that it reaches takes."""
    if isinstance(span := value.meta.get("span"), Interval):
        return span
    storage = None if value.dtype is None else storage_of(value.dtype.numpy())
    if storage is not None and storage.bits <= 16:
        return Interval(storage.lowest, storage.highest)
    for current, node in reached(value):
        if node.op_type == "QuantizeLinear" and (span := grid_range(node)) is not None:
            return span
        if node.op_type in TABLE_AXES and node.inputs[1] is current:
            sizes = dims(operand(node))
            rows = sizes[attribute(node, TABLE_AXES[node.op_type], 0)] if sizes else None
            return Interval(0, rows - 1) if rows else Interval(0, 0)
    return None


def reached(value: ir.Value) -> Iterator[tuple[ir.Value, ir.Node]]:
    """The readers of a value and of its moved copies, nearest first, each with what it reads."""
    frontier = [value]
    for current in frontier:
        for node in readers(current):
            yield current, node
            rule = rule_of(node)
            moves = rule.kind in (Kind.MOVE, Kind.JOIN) and any(v is current for _, v in rule.data_inputs(node))
            if (moves or node.op_type == "Cast") and len(frontier) < _SEARCH_LIMIT:
                frontier.append(node.outputs[0])


def grid_range(node: ir.Node) -> Interval | None:
    scale, zero = array_of(node.inputs[1]), array_of(optional_operand(node, 2))
    storage = storage_of(np.uint8 if zero is None else zero.dtype)
    if scale is None or storage is None:
        return None
    centre = 0 if zero is None else zero.astype(np.float64).mean()
    low, high = sorted(
        (code - centre) * float(np.median(scale.astype(np.float64))) for code in (storage.lowest, storage.highest)
    )
    return Interval(low, high) if np.isfinite([low, high]).all() and low < high else None
