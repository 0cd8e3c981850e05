"""From a legal program to a table of steps, with the place of every tensor."""

from dataclasses import dataclass

from requant.backends.native.plan.facts import Facts
from requant.backends.native.plan.groups import group_operators
from requant.backends.native.plan.kernels import steps_of
from requant.backends.native.plan.layers import PackedWeights
from requant.backends.native.plan.memory import ALIGNMENT, aligned, assign_offsets, largest
from requant.backends.native.plan.places import Places
from requant.backends.native.plan.steps import Base, Step, Style
from requant.program.builder import FIX_SIZES
from requant.program.ir import Operator, Program
from requant.program.sizes import NeedsFixedSize, Size, larger
from requant.support.errors import Unsupported


@dataclass(frozen=True)
class Plan:
    program: Program
    steps: list[Step]
    scratch_at: Size
    """The end of the tensors in the workspace, where the calling thread's scratch memory starts."""
    scratch_bytes: Size
    packed_bytes: int

    @property
    def workspace_bytes(self) -> Size:
        """Where sizes are free, the table comes on top."""
        return larger(self.scratch_at + self.scratch_bytes, ALIGNMENT)


def make_plan(program: Program, style: Style) -> Plan:
    groups = group_operators(program, style)
    places, facts, packed = Places(program, groups, style), Facts(program), PackedWeights()
    steps, unfit = list[Step](), list[Operator]()
    for group in groups:
        try:
            steps += steps_of(group, places, facts, packed, style)
        except NeedsFixedSize:
            unfit.append(group.first)
    if unfit:
        cause = (
            f"{unfit[0].node_type} `{unfit[0].node}` cannot be written as native code: it needs sizes that are symbolic"
        )
        raise Unsupported([cause], FIX_SIZES, [operator.node for operator in unfit])
    uses = [[x.buffer for x in step.operands if x.buffer and x.base is Base.WORKSPACE] for step in steps]
    size = assign_offsets(uses, reuse=style.fused)
    # Tuned kernels read up to a vector past the end of a tensor.
    scratch = largest([step.scratch + step.scratch_bytes for step in steps]) + 2 * ALIGNMENT * style.tuned
    return Plan(program, steps, size, aligned(scratch), packed.finish())
