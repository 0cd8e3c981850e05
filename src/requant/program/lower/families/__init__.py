"""The translator of each ONNX op, in a file per family."""

from requant.program.lower.families import (
    arithmetic,
    convolution,
    indexing,
    matrix,
    movement,
    normalization,
    pairs,
    pointwise,
    pooling,
    ranking,
    reduction,
    resize,
    scatter,
)
from requant.program.lower.translation import Translator

_FAMILIES = (
    pairs,
    convolution,
    matrix,
    pooling,
    arithmetic,
    pointwise,
    reduction,
    normalization,
    movement,
    indexing,
    scatter,
    ranking,
    resize,
)
TRANSLATORS: dict[str, Translator] = {op: function for family in _FAMILIES for op, function in family.TABLE.items()}
