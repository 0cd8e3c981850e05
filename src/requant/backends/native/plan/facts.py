"""What the program proves about its tensors, and lets a kernel take a faster way."""

from requant.backends.native.plan.groups import PRODUCTS
from requant.program.ir import Program, Tensor
from requant.program.ops import KEEP_GRID, Kind

_SUMS = {*PRODUCTS, Kind.ATTENTION, Kind.FREE_PRODUCT, Kind.BLOCK_PRODUCT, Kind.STANDARDIZE}


class Facts:
    def __init__(self, program: Program) -> None:
        self.highest: dict[Tensor, int] = {}
        """The highest code of a tensor of bytes, where a table bounds it."""
        self.inexact: set[Tensor] = set()
        """The floats that follow from a layer's sums, and whose last bits are therefore not the reference's."""
        for operator in program.operators:
            result = operator.outputs[0]
            data = operator.inputs if operator.kind in (Kind.CONCAT, Kind.MAXIMUM) else operator.inputs[:1]
            if operator.kind == Kind.LOOK_UP:
                self.highest[result] = int(operator.inputs[1].data.view("u1").max())
            elif operator.kind in KEEP_GRID - {Kind.SELECT} and all(x in self.highest for x in data):
                self.highest[result] = max(self.highest[x] for x in data)
            if result.is_float and (operator.kind in _SUMS or not self.inexact.isdisjoint(operator.inputs)):
                self.inexact.add(result)
