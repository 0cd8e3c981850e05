"""What the rule table can say about an op. Mathematics only: limits of kernels belong to targets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Flag, StrEnum, auto

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import optional_operand
from requant.grid import Array, Grid, Interval
from requant.ops.intervals import Image, Operands, Spans


class Kind(StrEnum):
    MOVE = "move"
    """Each output element is an element of the one data input, or a literal."""
    JOIN = "join"
    """The same, from several data inputs."""
    SELECT = "select"
    """The same, chosen by comparing values."""
    SCALE = "scale"
    """y = a*x + b, with constant a and b."""
    CONTRACT = "contract"
    """Products of two inputs, perhaps summed."""
    SUM = "sum"
    NORMALIZE = "normalize"
    OPAQUE = "opaque"


class Scaling(StrEnum):
    """What multiplying data inputs by 2^k does to the output."""

    LINEAR = "linear"
    """Scale every data input and literal alike, and the output scales with them."""
    PRODUCT = "product"
    """The exponents of the first two inputs add."""
    QUOTIENT = "quotient"
    INVARIANT = "invariant"
    """Nothing, once epsilon is adjusted."""
    NONE = "none"


class Trait(Flag):
    """What holds of an op whichever of its rows applies."""

    NONE = 0
    ELEMENTWISE = auto()
    """Each output element follows from the input elements at its place, so a lookup table can stand for the op."""
    GENTLE = auto()
    """Elementwise, continuous and of slow growth, as activation functions are."""
    DISCONTINUOUS = auto()
    """The least rounding of an input can change the result by a whole unit."""
    DECISION = auto()
    """It ranks or picks values, so the least noise can give another answer."""
    COMPARES = auto()
    """Its result stays the same if all inputs are multiplied by one factor."""
    FOLDABLE = auto()
    """Every runtime gives the same bits, so on constants it can be done ahead of time."""
    FIXED_POINT = auto()
    """It sums or multiplies in a way that integers can, with a multiplier and a shift."""
    POWERS = auto()
    """It takes powers inside, where no factor can reach them."""
    FILLS = auto()
    """It writes a fill beside the elements that it moves."""
    IMAGE = auto()
    """It takes its axes as batch, channels and space."""
    RANDOM = auto()
    RECURRENT = auto()


@dataclass(frozen=True)
class Link:
    """Ties an input axis to an output axis: position `sources[n]` of one lands on `targets[n]` of the other.
    Without them, each position stays where it is."""

    source_axis: int
    target_axis: int
    sources: Array | None = None
    targets: Array | None = None

    def reversed(self) -> Link:
        return Link(self.target_axis, self.source_axis, self.targets, self.sources)


Links = Callable[[ir.Node, int, int], Sequence[Link]]
"""From a node, an input index and an output index, to how their dimensions map."""


def _same_grid(grid: Grid) -> Grid | None:
    return grid


@dataclass(frozen=True)
class Rule:
    kind: Kind
    scaling: Scaling = Scaling.NONE
    data: tuple[int, ...] | None = (0,)
    """The inputs that carry values, as opposed to shapes, indices and masks. None means all."""
    links: Links = lambda node, source, target: ()
    when: Callable[[ir.Node], bool] = lambda node: True
    """An op may have several rows. The first whose condition holds applies."""
    condition: str = ""
    """`when`, in words."""
    literals: tuple[int, ...] = ()
    """Optional scalar inputs that the op may write to its output, such as a pad value."""
    gain: float | None = None
    """The most that the output moves when one data input moves by 1."""
    image: Image | None = None
    """Bounds of the output, given bounds of the data inputs."""
    preimage: Callable[[ir.Node, Interval], Interval] | None = None
    """The input range that matters, given the output range that does."""
    forward: Callable[[Grid], Grid | None] = _same_grid
    backward: Callable[[Grid], Grid | None] = _same_grid
    traits: Trait = Trait.NONE

    @property
    def commutes(self) -> bool:
        """Whether rounding the inputs to a grid is the same as rounding the output to it."""
        return self.kind in (Kind.MOVE, Kind.JOIN, Kind.SELECT)

    @property
    def carries_grids(self) -> bool:
        return self.commutes or self.kind == Kind.SCALE

    def bounds(self, node: ir.Node, span_of: Spans, *, likely: bool = False) -> Interval:
        """The `image` of the inputs' spans. A `likely` one guesses where nothing can be proved."""
        if self.image is None:
            return Interval()
        with np.errstate(all="ignore"):
            span = self.image(node, Operands(node, self.data, span_of, likely))
        return span if span.low <= span.high else Interval()  # NaN, from infinities that cancel

    def data_inputs(self, node: ir.Node) -> list[tuple[int, ir.Value]]:
        present = [(index, value) for index, value in enumerate(node.inputs) if value is not None]
        return [(index, value) for index, value in present if self.data is None or index in self.data]

    def data_outputs(self, node: ir.Node) -> Sequence[ir.Value]:
        return node.outputs if node.op_type == "Split" else node.outputs[:1]

    def literal_values(self, node: ir.Node) -> list[float] | None:
        """The literals that the node is given, or None if one is computed at run time."""
        given = [values_of(value) for at in self.literals if (value := optional_operand(node, at)) is not None]
        if any(array is None or array.size != 1 for array in given):
            return None
        return [float(array.item()) for array in given if array is not None]


OPAQUE = Rule(Kind.OPAQUE, data=None)
ACTIVATION = Trait.ELEMENTWISE | Trait.GENTLE
Table = dict[str, tuple[Rule, ...]]


def rows(ops: str, *rules: Rule, traits: Trait = Trait.NONE) -> Table:
    """With no rules, nothing is known of the ops but their traits."""
    return dict.fromkeys(ops.split(), tuple(replace(rule, traits=traits) for rule in rules or [OPAQUE]))
