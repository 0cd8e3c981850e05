"""Where several ways to write a region are all right, and only speed tells them apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir


class RegionKind(NamedTuple):
    """Regions of one op and size are tuned together: what is fastest for one is fastest for all."""

    tactic: str
    signature: str


@dataclass
class Choices:
    overrides: Mapping[RegionKind, str] = field(default_factory=dict)
    offered: dict[RegionKind, Sequence[str]] = field(default_factory=dict)
    places: dict[RegionKind, list[str]] = field(default_factory=dict)

    def choose(self, tactic: str, node: ir.Node, ways: Sequence[str]) -> str:
        """One of `ways`. The first is the one that is usually fastest, and is taken unless tuning found better."""
        shapes = [str(value.shape) for value in (*node.inputs[:2], node.outputs[0]) if value is not None]
        kind = RegionKind(tactic, f"{node.op_type} {' '.join(shapes)}")
        self.offered.setdefault(kind, ways)
        self.places.setdefault(kind, []).append(node.name or "")
        chosen = self.overrides.get(kind)
        return chosen if chosen is not None and chosen in ways else ways[0]

    def wants(self, tactic: str, node: ir.Node, *, usually: bool = True) -> bool:
        return self.choose(tactic, node, ("on", "off") if usually else ("off", "on")) == "on"
