"""The three nodes of a lifted graph. Each has one input, and its grid in an attribute.

`Pair` rounds floats to the grid, `Quantize` turns floats into codes, `Dequantize` turns codes into floats.
"""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from requant.graph.nodes import nodes_of, produced_by, sole_reader
from requant.grid import Grid

PAIR, QUANTIZE, DEQUANTIZE = "Pair", "Quantize", "Dequantize"


@dataclass(frozen=True)
class Origin:
    """Where a pair's grid came from. Following `tensor` from pair to pair leads back to a stated grid."""

    how: Literal["stated", "forward", "backward", "derived", "calibrated", "table", "target", "proved", "mask", "cache"]
    via: str = ""
    """The node that the grid crossed."""
    tensor: str = ""
    """The output of the pair that it was taken from."""
    approximate: bool = False
    """Whether the pair may move what follows it, by up to a step of the next stated grid."""


KEPT = "requant.kept"
"""The domain of nodes that no pass may touch. It hides what they are, until the graph is lowered."""
BARRIER = f"{KEPT}.Barrier"
"""It copies its input, and no pass and no runtime's optimizer sees through it."""


def keep(node: ir.Node) -> None:
    node.meta["kept"] = node.domain, node.op_type
    node.domain, node.op_type = KEPT, "Kept"


def is_kept(node: ir.Node) -> bool:
    return node.domain == KEPT


def release(model: ir.Model) -> None:
    for node in nodes_of(model, f"{KEPT}.Kept"):
        node.domain, node.op_type = node.meta["kept"]


FROM_MODEL = Origin("stated")


def node_grid(node: ir.Node) -> Grid:
    grid: Grid = node.attributes["grid"].value
    return grid


def origin_of(node: ir.Node) -> Origin:
    origin: Origin = node.meta.get("origin", FROM_MODEL)
    return origin


def grid_of(value: ir.Value | None) -> Grid | None:
    """The grid that a float value is known to lie on."""
    node = produced_by(value, PAIR, DEQUANTIZE)
    return None if node is None else node_grid(node)


def grid_after(value: ir.Value) -> Grid | None:
    """The grid of the one pair that sees a value."""
    node = sole_reader(value, PAIR, QUANTIZE)
    return None if node is None else node_grid(node)
