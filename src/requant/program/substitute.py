"""Write operators of a program in others that give the same result."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from requant.program.builder import Builder, Refusal
from requant.program.ir import Operator, Tensor
from requant.program.lower.refusals import all_at_once
from requant.program.ops import Kind
from requant.program.sizes import NeedsFixedSize

T = TypeVar("T")
Substitute = Callable[[Builder, Operator], Tensor | list[Tensor] | None]
"""Writes other operators and gives their results, or gives None to keep the operator."""


def substitute_all(t: Builder, substitutes: Mapping[Kind, Substitute]) -> None:
    """The new operators are substituted in their turn."""
    pending, kept, errors = t.program.operators[::-1], [], []
    while pending:
        operator, others = pending.pop(), None
        try:
            others = substituted(t, operator, substitutes[operator.kind]) if operator.kind in substitutes else None
        except (NeedsFixedSize, Refusal) as error:
            errors.append((operator, error if isinstance(error, Refusal) else t.needs_sizes()))
        if others is None:
            kept.append(operator)
        else:
            pending += others[::-1]
    if errors:
        raise all_at_once(errors)
    t.program.operators = kept
    t.program.prune()


def substituted(t: Builder, operator: Operator, substitute: Substitute) -> list[Operator] | None:
    """The operators that `substitute` writes, ending in this one's results. The caller sets the model's list again."""
    t.program.operators = []
    t.node, t.node_type, t.hint = operator.node, operator.node_type, operator.outputs[0].name
    t.forget()
    if (made := substitute(t, operator)) is None:
        return None
    for result, output in zip(made if isinstance(made, list) else [made], operator.outputs, strict=True):
        if isinstance(made, list) or not t.program.operators or t.program.operators[-1].outputs != [result]:
            t.copy(result, result.shape)
        t.program.operators[-1].outputs = [output]
    return t.program.operators


def op_as(operator: Operator, kind: type[T]) -> T:
    assert isinstance(operator.op, kind)
    return operator.op
