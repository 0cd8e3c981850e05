"""What the planner decides and the conversion carries out."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir


@dataclass(frozen=True)
class Step:
    """How one node runs."""

    half: bool
    inputs: dict[int, int] = field(default_factory=dict)
    """The exponent at which it reads each float input; 0 for those not listed."""
    output: int = 0
    reason: str = ""
    """Why it is not in float16. Empty where its inputs are float32 anyway, so that it adds no Cast."""


Plan = dict[ir.Node, Step]
