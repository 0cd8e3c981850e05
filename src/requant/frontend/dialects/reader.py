"""What the readers of all dialects share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import onnx_ir as ir

from requant.graph.builder import Builder
from requant.graph.nodes import attribute, dims, is_read, optional_operand

T = TypeVar("T")

Reader = Callable[[Builder, ir.Node], Mapping[ir.Value, ir.Value]]
"""Spells a node in standard ops, and gives the values that take the place of old ones."""


class Unreadable(Exception):
    """A node has a feature that no reader spells in standard ops. The message names it."""


def known(item: T | None, reason: str) -> T:
    if item is None:
        raise Unreadable(reason)
    return item


def results(node: ir.Node, *values: ir.Value | None) -> dict[ir.Value, ir.Value]:
    """New values for a node's outputs, in their order. None may be missing that is read."""
    given = dict(zip(node.outputs, values, strict=False))
    used = [(at, old) for at, old in enumerate(node.outputs) if is_read(old)]
    return {old: known(given.get(old), f"its output {at} is read") for at, old in used}


def inputs(node: ir.Node, count: int) -> list[ir.Value | None]:
    """The first `count`, of a node that has no others."""
    for index in range(count, len(node.inputs)):
        if node.inputs[index] is not None:
            raise Unreadable(f"it has an input {index}")
    return [optional_operand(node, index) for index in range(count)]


def require_defaults(node: ir.Node, **defaults: Any) -> None:
    for name, default in defaults.items():
        if (value := attribute(node, name, default)) != default:
            raise Unreadable(f"its `{name}` is {value}")


def size_at(value: ir.Value, axis: int) -> int:
    sizes = dims(value)
    return known(sizes[axis] if sizes else None, f"a size of `{value.name}` is not fixed")


def length(at: Builder, value: ir.Value, axis: int) -> ir.Value:
    """A size as a scalar, at run time."""
    return at.Gather(at.Shape(value), axis)
