"""From a legal program to a table of steps, with the place of every tensor."""

from dataclasses import dataclass

from requant.backends.native.plan.facts import Facts
from requant.backends.native.plan.groups import group_operators
from requant.backends.native.plan.kernels import steps_of
from requant.backends.native.plan.layers import PackedWeights
from requant.backends.native.plan.memory import ALIGNMENT, aligned, assign_offsets
from requant.backends.native.plan.places import Places
from requant.backends.native.plan.steps import Base, Step, Style
from requant.program.ir import Program


@dataclass(frozen=True)
class Plan:
    program: Program
    steps: list[Step]
    scratch_at: int
    """The end of the tensors in the workspace, where the calling thread's scratch memory starts."""
    scratch_bytes: int
    packed_bytes: int

    @property
    def workspace_bytes(self) -> int:
        return max(aligned(self.scratch_at + self.scratch_bytes), ALIGNMENT)


def make_plan(program: Program, style: Style) -> Plan:
    groups = group_operators(program, style)
    places, facts, packed = Places(program, groups, style), Facts(program), PackedWeights()
    steps = [step for group in groups for step in steps_of(group, places, facts, packed, style)]
    uses = [[x.buffer for x in step.operands if x.buffer and x.base is Base.WORKSPACE] for step in steps]
    size = assign_offsets(uses, reuse=style.fused)
    # Tuned kernels read up to a vector past the end of a tensor.
    scratch = max((step.scratch + step.scratch_bytes for step in steps), default=0) + 2 * ALIGNMENT * style.tuned
    return Plan(program, steps, size, aligned(scratch), packed.finish())
