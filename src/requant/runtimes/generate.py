"""Inputs for verifying a model when the user gives none."""

import math

import numpy as np
import onnx_ir as ir

from requant.errors import RunError
from requant.graph.constants import array_of
from requant.graph.interface import fed_inputs
from requant.graph.nodes import attribute, dims, name_of, operand, optional_operand, readers
from requant.grid import Array, Interval, storage_of
from requant.ops import Kind, rule_of
from requant.runtimes.session import Feed

_SEARCH_LIMIT = 32
_MOST_ELEMENTS = 2**27


def generate_feeds(model: ir.Model, count: int = 2, size: int = 32) -> list[Feed]:
    """Seeded inputs that span each input's grid. Symbolic dimensions become `size`, and a leading one 1."""
    rng = np.random.default_rng(0)
    sizes: dict[str, int] = {}
    for value in fed_inputs(model):
        if value.shape is None or value.dtype is None or not isinstance(value.type, ir.TensorType):
            message = f"No input can be generated for `{value.name}`, which declares no tensor shape."
            raise RunError(message, "give real inputs with `--samples`, or a shape with `--input-shape`")
        for axis, symbol in enumerate(value.shape):
            if not isinstance(symbol, int) and symbol.value is not None:
                sizes.setdefault(symbol.value, size if axis else 1)

    def shape(value: ir.Value) -> list[int]:
        declared = enumerate(value.shape or ())
        return [d if isinstance(d, int) else sizes.get(d.value or "", size if axis else 1) for axis, d in declared]

    inputs = fed_inputs(model)
    if sum(math.prod(shape(value)) for value in inputs) > _MOST_ELEMENTS:
        raise RunError("Its inputs are too large to generate.", "give real inputs with `--samples`, or smaller sizes")
    return [{name_of(value): _generate(value, shape(value), rng, turn) for value in inputs} for turn in range(count)]


def _generate(value: ir.Value, shape: list[int], rng: np.random.Generator, turn: int) -> Array:
    assert value.dtype is not None
    dtype = value.dtype.numpy()
    if dtype.kind == "O":
        return np.full(shape, "text", object)
    span = _expected_range(value)
    if dtype.kind in "biu":
        # Integers that nothing explains are masks or counts, for which 1 is the safe value.
        return np.asarray(rng.integers(int(span.low), int(span.high) + 1, shape) if span else np.ones(shape)).astype(
            dtype
        )
    if span is None:
        return np.asarray(rng.normal(size=shape)).astype(dtype)
    middle, half = (span.low + span.high) / 2, (span.high - span.low) / 2
    return np.asarray(middle + half * (rng.uniform(-1, 1, shape) if turn % 2 else rng.normal(0, 0.25, shape))).astype(
        dtype
    )


def _expected_range(value: ir.Value) -> Interval | None:
    """What the first grid or table that the value reaches takes."""
    storage = None if value.dtype is None else storage_of(value.dtype.numpy())
    if storage is not None and storage.bits <= 16:
        return Interval(storage.lowest, storage.highest)
    frontier = [value]
    for current in frontier:
        for node in readers(current):
            if node.op_type == "QuantizeLinear" and (span := _grid_range(node)) is not None:
                return span
            if node.op_type == "Gather" and node.inputs[1] is current:
                sizes = dims(operand(node))
                rows = sizes[attribute(node, "axis", 0)] if sizes else None
                return Interval(0, rows - 1) if rows else Interval(0, 0)
            moves = rule_of(node).kind in (Kind.MOVE, Kind.JOIN) or node.op_type == "Cast"
            if moves and len(frontier) < _SEARCH_LIMIT:
                frontier.append(node.outputs[0])
    return None


def _grid_range(node: ir.Node) -> Interval | None:
    scale, zero = array_of(node.inputs[1]), array_of(optional_operand(node, 2))
    storage = storage_of(np.uint8 if zero is None else zero.dtype)
    if scale is None or storage is None:
        return None
    centre = 0 if zero is None else zero.astype(np.float64).mean()
    low, high = sorted(
        (code - centre) * float(np.median(scale.astype(np.float64))) for code in (storage.lowest, storage.highest)
    )
    return Interval(low, high) if np.isfinite([low, high]).all() and low < high else None
