"""Which layers run on integers. It is decided here, and written to the report once."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from requant.analysis.support import Cause
from requant.graph.editor import Editor
from requant.graph.nodes import name_of, op_of
from requant.kernels.layer import LAYER_OPS, Layer
from requant.record import LayerStatus


@dataclass
class LayerLedger:
    """Layers go by their names, which outlast rewrites."""

    pinned: dict[str, Cause] = field(default_factory=dict)
    """Those that a pass had to leave in float."""
    guarded: set[str] = field(default_factory=set)
    """Those that cannot saturate, by a proof or by a rewrite."""
    decided: dict[str, tuple[str, Cause | None]] = field(default_factory=dict)
    """Each layer's op, and what keeps it in float."""
    float_scaling: dict[ir.Node, bool] = field(default_factory=dict)
    """The nodes that scale a layer's integer sums in float, each with whether it is the layer's last."""

    def pin(self, layer: Layer, code: str, note: str) -> None:
        self.pinned.setdefault(layer.name, Cause(code, note))

    def decide(self, layer: Layer, cause: Cause | None) -> None:
        self.decided[layer.name] = layer.op, cause

    def is_integer(self, node: ir.Node) -> bool:
        return self.decided.get(name_of(node)) == (op_of(node), None)

    def is_float(self, name: str) -> bool:
        """Whether the layer was decided to stay in float. One that no pass has seen may still run on integers."""
        return name in self.decided and self.decided[name][1] is not None

    def revise(self, integer: Collection[str], otherwise: Cause) -> None:
        """A writer that chooses the kernels itself has the last word."""
        for name, (op, cause) in self.decided.items():
            if op in LAYER_OPS:
                self.decided[name] = op, None if name in integer else cause or otherwise

    def write(self, editor: Editor) -> None:
        for name, (op, cause) in self.decided.items():
            editor.report.layers.append(LayerStatus(name, op, cause is None, cause.code if cause else ""))
            if cause is not None:
                editor.find(cause.finding(op, name))
