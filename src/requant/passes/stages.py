"""How far a graph has come. A pass says which stages it needs, which it must precede, and which it gives."""

import enum
from dataclasses import dataclass


class Stage(enum.Flag):
    NONE = 0
    SIMPLIFIED = enum.auto()
    """Every grid that follows from the model itself is a pair."""
    COMPLETED = enum.auto()
    """The function that the result computes is settled. No lossy pass may follow."""
    LAYERS_DECIDED = enum.auto()
    """The ledger says which layers run on integers."""
    PAIRS_SPLIT = enum.auto()
    """Each pair is a Quantize and a Dequantize, so that codes are tensors."""
    CODES_MOVED = enum.auto()
    """Data movement between pairs runs on the codes."""
    MATRICES_WRITTEN = enum.auto()
    """Integer matrix products are the runtime's own ops."""
    LOWERED = enum.auto()
    """The graph is plain ONNX again."""


@dataclass
class Progress:
    reached: Stage = Stage.NONE
