"""Nodes that cannot be written. Translation goes on past each, so that one error can name them all."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from requant.backends.tflite.layout import View
from requant.backends.tflite.model import FLOAT, Operator, Tensor
from requant.backends.tflite.translation import Translation
from requant.decoders.input_uses import WAVES
from requant.graph.lifted import PAIR
from requant.graph.nodes import is_float, name_of, needs, op_of
from requant.passes.simplify.rotary import ASK_FOR_TABLES
from requant.support.errors import InputError

_GRIDS = "`--samples FILE` measures missing scales"
_ELSEWHERE = "cut the model before that node or replace it; `--target tflite` has more operators, and floats"


class Refusals:
    def __init__(self, t: Translation) -> None:
        self._t = t
        self._errors: dict[Operator, InputError] = {}
        self._shapeless: set[ir.Value] = set()

    def hides(self, node: ir.Node) -> bool:
        """Whether it reads a result of which not even the rank is known, and so cannot be tried."""
        return not self._shapeless.isdisjoint(node.inputs)

    def stand_in(self, node: ir.Node, error: InputError | None) -> None:
        """Give the node results, made by an operator that no file can hold."""
        t = self._t
        sources: list[Tensor | None] = [t.views[value].tensor for value in needs(node) if value in t.views]
        t.model.operators.append(operator := Operator("", sources, [], node=name_of(node), op=op_of(node)))
        self._errors |= {} if error is None else {operator: error}
        for value in node.outputs:
            known = value.shape is not None and isinstance(value.type, ir.TensorType)
            dtype = FLOAT if not known or value.dtype is None or is_float(value) else value.dtype.numpy()
            operator.outputs.append(Tensor(name_of(value), dtype, t.shape_of(value) if known else ()))
            t.views[value] = View.of(operator.outputs[-1])
            self._shapeless |= set() if known else {value}

    def raise_for(self, outputs: Iterable[ir.Value]) -> None:
        """An error counts only when an output depends on it: the arithmetic of shapes often ends unread."""
        needed = replace(self._t.model, outputs=[self._t.view(value).tensor for value in outputs])
        needed.prune()
        errors = [(op, error) for op in needed.operators if (error := self._errors.get(op) or self._beyond(op))]
        if errors:
            raise all_at_once(errors)

    def raise_for_missing_kernels(self) -> None:
        """Once no operator has a substitute left."""
        t = self._t
        missing = [operator for operator in t.model.operators if not t.dialect.takes(operator)]
        if missing:
            raise all_at_once([(op, self._error(op, f"it has no {op.sources[0].dtype} {op.kind}")) for op in missing])

    def _beyond(self, operator: Operator) -> InputError | None:
        """For a consumer with no floats."""
        t, floats = self._t, any(x.is_float for x in (*operator.sources, *operator.outputs))
        if not t.dialect.integer_only or not operator.kind or operator.kind in ("QUANTIZE", "DEQUANTIZE", "CAST"):
            return None
        if floats:
            remedy = _GRIDS if t.job.samples is None else _ELSEWHERE
            if operator.op in WAVES and t.job.editor.options.max_positions is None:
                remedy = ASK_FOR_TABLES
            return self._error(operator, "it would run in float, for want of a scale or of an integer kernel", remedy)
        unknown = operator.kind not in (*(t.dialect.operators or ()), "TILE")
        return self._error(operator, f"it has no {operator.kind}") if unknown else None

    def _error(self, operator: Operator, cause: str, remedy: str = _ELSEWHERE) -> InputError:
        self._t.node, self._t.op = operator.node, operator.op
        return self._t.unsupported(cause, remedy)


def all_at_once(errors: Sequence[tuple[Operator, InputError]]) -> InputError:
    """A line for each op and cause, at its first node."""
    groups: dict[tuple[str, str], dict[str, InputError]] = defaultdict(dict)
    firsts = {operator.node: (operator.op, error) for operator, error in reversed(errors)}
    # A pair runs in float because of the node before it.
    for node in dict.fromkeys([op.node for op, _ in errors if op.op != PAIR] or firsts):
        op, error = firsts[node]
        groups[op, error.message.rpartition(": ")[2]][node] = error
    lines = [
        first.message + f" (and {len(others)} more like it)" * bool(others)
        for first, *others in (group.values() for group in groups.values())
    ]
    remedies = dict.fromkeys(error.remedy for _, error in errors)
    return InputError("\n".join(lines), "; ".join(remedies))
