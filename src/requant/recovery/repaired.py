"""What `--repair` hands to the compilation."""

from dataclasses import dataclass

import onnx_ir as ir

from requant.record import Report


@dataclass
class Repaired:
    """With no `model`, nothing was changed."""

    report: Report
    model: ir.Model | None = None
    reference: ir.Model | None = None
    """The same weights with activations unrounded."""
    ruined: ir.Model | None = None
    """The model as it came."""
    exact_only: frozenset[str] = frozenset()
    """What now has no grid, and must not be given one again."""
