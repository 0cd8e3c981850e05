"""Nodes that cannot be lowered. Lowering goes on past each, so that one error can name them all."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from requant.decoders.input_uses import WAVES
from requant.graph.lifted import PAIR
from requant.graph.nodes import is_float, name_of, needs, op_of
from requant.passes.simplify.rotary import ASK_FOR_TABLES
from requant.program.builder import Refusal
from requant.program.ir import FLOAT, Operator, Tensor
from requant.program.layout import View
from requant.program.lower.translation import Translation
from requant.program.ops import Kind, sizes_in
from requant.program.sizes import symbols_in
from requant.support.errors import InputError, Unsupported

_CONVERSIONS = (Kind.QUANTIZE, Kind.DEQUANTIZE, Kind.CAST, Kind.UNSUPPORTED)
_SIZED_BY_DATA = (Kind.NON_ZERO, Kind.NON_MAX_SUPPRESSION)


class Refusals:
    def __init__(self, t: Translation) -> None:
        self._t = t
        self._errors: dict[Operator, InputError] = {}
        self._shapeless: set[ir.Value] = set()
        self._known = frozenset[str]()
        """The symbols that the inputs give, and those for which an error is on its way."""

    def hides(self, node: ir.Node) -> bool:
        """Whether it reads a result of which not even the rank is known, and so cannot be tried."""
        return not self._shapeless.isdisjoint(node.inputs)

    def stand_in(self, node: ir.Node, error: InputError | None) -> None:
        """Give the node results, made by an operator that no back end has."""
        t = self._t
        sources = [t.views[value].tensor for value in needs(node) if value in t.views]
        t.program.operators.append(operator := Operator(sources, [], Kind.UNSUPPORTED, name_of(node), op_of(node)))
        if error is not None:
            self._errors[operator] = error
        for value in node.outputs:
            known = value.shape is not None and isinstance(value.type, ir.TensorType)
            dtype = FLOAT if not known or value.dtype is None or is_float(value) else value.dtype.numpy()
            operator.outputs.append(Tensor(name_of(value), dtype, t.declared_shape(value) if known else ()))
            t.views[value] = View.of(operator.outputs[-1])
            t.adopt_shape(value)
            if not known:
                self._shapeless.add(value)

    def raise_for(self, outputs: Iterable[ir.Value]) -> None:
        """An error counts only when an output depends on it: the arithmetic of shapes often ends unread."""
        needed = replace(self._t.program, outputs=[self._t.view(value).tensor for value in outputs])
        needed.prune()
        self._known = symbols_in(size for x in needed.inputs for size in x.shape)
        sized = [(op, self._needs_sizes(op)) for op in needed.operators]
        found = ((op, self._errors.get(op) or self._needs_floats(op) or error) for op, error in sized)
        errors = [(op, error) for op, error in found if error]
        if errors:
            raise all_at_once(errors)

    def raise_for_missing_kernels(self) -> None:
        """Call it after the back end has put other operators in the place of those that it lacks."""
        capabilities, errors = self._t.capabilities, []
        for operator in self._t.program.operators:
            if not capabilities.takes(operator):
                cause = f"it has no {operator.inputs[0].dtype} {capabilities.name_of(operator.kind)}"
                errors.append((operator, self._error(operator, cause)))
        if errors:
            raise all_at_once(errors)

    def _needs_floats(self, operator: Operator) -> InputError | None:
        """For a back end that has none, the error if the operator needs them or is unknown there."""
        t, floats = self._t, any(x.is_float for x in (*operator.inputs, *operator.outputs))
        if t.capabilities.operators is None or operator.kind in _CONVERSIONS:
            return None
        if floats:
            remedy = "`--samples FILE` measures missing scales" if t.job.samples is None else ""
            if operator.node_type in WAVES and t.job.editor.options.max_positions is None:
                remedy = ASK_FOR_TABLES
            return self._error(operator, "it would run in float, for want of a scale or of an integer kernel", remedy)
        unknown = operator.kind not in (*t.capabilities.operators, Kind.TILE)
        return self._error(operator, f"it has no {t.capabilities.name_of(operator.kind)}") if unknown else None

    def _needs_sizes(self, operator: Operator) -> InputError | None:
        """For a back end that computes sizes ahead, the error if the operator is the first with one that it cannot."""
        new = symbols_in([*sizes_in(operator.op), *(size for x in operator.outputs for size in x.shape)]) - self._known
        self._known |= new
        if not self._t.capabilities.size_formulas or operator.kind == Kind.UNSUPPORTED:
            return None
        if not new and (operator.kind not in _SIZED_BY_DATA or all(x.is_constant for x in operator.inputs)):
            return None
        return self._error(
            operator, "the size of its result depends on the data", self._t.capabilities.unsupported_help
        )

    def _error(self, operator: Operator, cause: str, remedy: str = "") -> InputError:
        self._t.node, self._t.node_type = operator.node, operator.node_type
        return self._t.unsupported(cause, remedy or self._t.capabilities.no_kernel_help)


def all_at_once(errors: Sequence[tuple[Operator, InputError]]) -> Unsupported:
    """One cause for each op type and reason, at its first node."""
    groups: dict[tuple[str, object], list[InputError]] = defaultdict(list)
    firsts = {operator.node: (operator.node_type, error) for operator, error in reversed(errors)}
    # A pair runs in float because of the node before it.
    for node in dict.fromkeys([operator.node for operator, _ in errors if operator.node_type != PAIR] or firsts):
        node_type, error = firsts[node]
        groups[node_type, error.reason if isinstance(error, Refusal) else error].append(error)
    causes = [
        f"{first.message} (and {len(others)} more like it)" if others else first.message
        for first, *others in groups.values()
    ]
    return Unsupported(causes, "; ".join(dict.fromkeys(error.remedy for _, error in errors)), list(firsts))
