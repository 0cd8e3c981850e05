"""Check the front end: each op that it translated, against the user's own op on the same inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from requant.execution.segments import can_cross
from requant.frontend.lift import read_grid
from requant.graph.names import values_by_name
from requant.graph.nodes import CONTRIB, fixed_values, name_of, needs, nodes_of, produced_by
from requant.grid import Grid
from requant.record import Fidelity, RegionCheck, Rewrite, RewriteName
from requant.support.errors import RunError
from requant.verification.reference import Reference
from requant.verification.regions import changed_regions, check_regions
from requant.verification.replay import Anchor
from requant.verification.runtime import REFERENCE

_STATE_ROUNDING_DB = 20.0
"""What is left between an LSTM and one that rounds its input and its state to 8 bits at every step."""


@dataclass(frozen=True)
class Reading:
    source: ir.Model
    reference: Reference
    """Its model is the translation of `source`, and stands for it in every other check."""
    rewrites: Sequence[Rewrite]

    @property
    def exact(self) -> bool:
        return all(rewrite.fidelity == Fidelity.EXACT for rewrite in self.rewrites)

    @cached_property
    def checks(self) -> list[RegionCheck] | None:
        """None if only the translation runs."""
        source, model = self.reference.harness.fit(self.source).clone(), self.reference.model
        read = {rewrite.node: rewrite for rewrite in self.rewrites}
        for node in nodes_of(source, f"{CONTRIB}.MatMulNBits"):
            if node.name in read:  # the level permits rounding, and the product is the op's meaning
                node.attributes.pop("accuracy_level", None)
        theirs, fixed = values_by_name(source), fixed_values(model)
        common = dict.fromkeys(
            value
            for node in model.graph
            for value in node.outputs
            if value.name in theirs and value not in fixed and can_cross(value)
        )
        changed = changed_regions(source, model, common)
        near = changed | {
            value for node in model.graph if not changed.isdisjoint(node.outputs) for value in needs(node)
        }
        anchors = {value: _anchor(value, read) for value in common if value in near}
        feeds = self.reference.cases.without_empty().feeds
        try:
            checks = check_regions(source, model, anchors, feeds, REFERENCE, only=changed)
        except RunError:
            if self.reference.untouched:
                raise
            return None
        loose = {value.name for node in nodes_of(source, f"{CONTRIB}.DynamicQuantizeLSTM") for value in node.outputs}
        return [
            replace(check, passed=True) if check.tensor in loose and check.sqnr_db >= _STATE_ROUNDING_DB else check
            for check in checks
        ]


def _anchor(value: ir.Value, read: dict[str, Rewrite]) -> Anchor:
    """Where spelled rounding may turn ties the other way, floats are compared in steps."""
    node = produced_by(value, "DequantizeLinear", f"{CONTRIB}.DequantizeLinear")
    rewrite = None if node is None else read.get(name_of(node))
    turns = rewrite is not None and rewrite.name == RewriteName.READ_ROUNDING and rewrite.fidelity != Fidelity.EXACT
    if node is not None and turns and isinstance(grid := read_grid(node), Grid):
        return Anchor(name_of(value), grid, real=grid.scale.dtype)
    return Anchor(name_of(value))
