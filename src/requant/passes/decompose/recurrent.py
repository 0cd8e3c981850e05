"""Unroll an RNN, GRU or LSTM into matrix products and gates. The products are then layers like any others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import attribute, count_along, dims, is_read, op_of, operand, optional_operand, produced_by
from requant.passes.decompose.expansion import Expansion, Recipe, Results

State = ir.Value | None
"""Of the shape [1, batch, hidden]. None is zeros, which need no arithmetic and no size."""
_Function = Callable[[ir.Value], ir.Value]

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PLAIN = ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")
_PARAMETERS: dict[str, dict[str, float]] = {
    **{op: {} for op in _PLAIN},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
}
_BY_LOWERCASE = {op.lower(): op for op in _PARAMETERS}


def unrolled(node: ir.Node) -> Recipe | None:
    """For a fixed number of steps."""
    x, recurrence = operand(node), operand(node, 2)
    if x.shape is None or recurrence.shape is None or not recurrence.shape.is_static():
        return None
    steps = x.shape[attribute(node, "layout", 0)]
    known = all(name.lower() in _BY_LOWERCASE for name in attribute(node, "activations", ()))
    return partial(_unroll, node, steps) if isinstance(steps, int) and steps and known else None


def _unroll(node: ir.Node, steps: int, at: Expansion) -> Results:
    def by_time(value: ir.Value) -> ir.Value:
        return at.Transpose(value, perm=[1, 0, 2]) if attribute(node, "layout") else value

    x, direction = by_time(operand(node)), attribute(node, "direction", "forward")
    initial = [_unless_zero(optional_operand(node, index)) for index in ((5, 6) if op_of(node) == "LSTM" else (5,))]
    initial, masks = [value and by_time(value) for value in initial], _masks(at, node, steps)
    functions, count, sequences, finals = _functions(at, node), len(_USUAL[op_of(node)]), [], []
    for way in range(2 if direction == "bidirectional" else 1):
        cell = _Cell(at, node, way, functions[way * count : (way + 1) * count])
        inputs, outputs = cell.projected(x), {}
        states = [value and at.cut(value, 0, way, way + 1) for value in initial]
        for step in reversed(range(steps)) if way or direction == "reverse" else range(steps):
            after = cell.step(at.cut(inputs, 0, step, step + 1), *states)
            outputs[step] = _where(at, masks[step], after[0], None)
            states = [_where(at, masks[step], new, old) for new, old in zip(after, states, strict=True)]
        sequences.append([outputs[step] for step in range(steps)])
        finals.append([state for state in states if state is not None])
    whole = None
    if is_read(node.outputs[0]):
        whole = at.joined([at.Unsqueeze(at.joined(sequence, 0), [1]) for sequence in sequences], 1)
        whole = at.Transpose(whole, perm=[2, 0, 1, 3]) if attribute(node, "layout") else whole
    return [whole, *(by_time(at.joined(ways, 0)) for ways in zip(*finals, strict=True))]


def _unless_zero(value: ir.Value | None) -> State:
    array = values_of(value)
    return None if array is not None and not array.any() else value


def _masks(at: Expansion, node: ir.Node, steps: int) -> list[ir.Value | None]:
    """For each step, which sequences of the batch have it. None where all do."""
    lengths = optional_operand(node, 4)
    known = values_of(lengths)
    shortest = steps if lengths is None else 0 if known is None else int(known.min())
    column = None if shortest >= steps else at.Unsqueeze(lengths, [0, 2])
    return [None if step < shortest else at.Greater(column, step) for step in range(steps)]


def _where(at: Expansion, mask: ir.Value | None, new: ir.Value, old: State) -> ir.Value:
    return new if mask is None else at.Where(mask, new, old or at.number(0, new))


def _functions(at: Expansion, node: ir.Node) -> list[_Function]:
    """The activation functions. Those that have parameters take them from the attributes in turn."""
    given = {name: list(attribute(node, f"activation_{name}", ())) for name in ("alpha", "beta")}

    def apply(op: str, parameters: dict[str, float], x: ir.Value) -> ir.Value:
        if op == "Affine":
            return at.Add(at.Mul(x, parameters["alpha"]), parameters["beta"])
        if op == "ScaledTanh":
            return at.Mul(at.Tanh(at.Mul(x, parameters["beta"])), parameters["alpha"])
        return at[op](x, **parameters)

    ops = [_BY_LOWERCASE[name.lower()] for name in attribute(node, "activations", _USUAL[op_of(node)] * 2)]
    return [
        partial(apply, op, {key: given[key].pop(0) if given[key] else usual for key, usual in _PARAMETERS[op].items()})
        for op in ops
    ]


@dataclass(frozen=True)
class _Cell:
    """One direction of a node."""

    at: Expansion
    node: ir.Node
    way: int
    functions: list[_Function]
    matrices: dict[tuple[int, int, int], ir.Value] = field(default_factory=dict)

    @property
    def hidden(self) -> int:
        return int(count_along(operand(self.node, 2), [2]))

    @property
    def gates(self) -> int:
        return {"RNN": 1, "GRU": 3, "LSTM": 4}[op_of(self.node)]

    @property
    def resets_late(self) -> bool:
        return bool(attribute(self.node, "linear_before_reset"))

    def part(self, x: ir.Value, gate: int, count: int = 1, axis: int = 2) -> ir.Value:
        return self.at.cut(x, axis, gate * self.hidden, (gate + count) * self.hidden)

    def rows(self, index: int, gate: int, count: int = 1) -> ir.Value | None:
        """The rows of W, R, B or P that belong to some gates."""
        value = _unless_zero(optional_operand(self.node, index)) if index > 2 else operand(self.node, index)
        reshape, height = produced_by(value, "Reshape"), self.gates * self.hidden
        if reshape is not None and value is not None and index < 3:
            # Scales that differ by direction and by row lie on one axis only while the directions are one matrix.
            ways, _, width = dims(value) or [None] * 3
            if ways and dims(operand(reshape)) == [ways * height, width]:
                return self.part(operand(reshape), self.way * self.gates + gate, count, axis=0)
        return value and self.part(self.at.Gather(value, np.int64(self.way)), gate, count, axis=0)

    def product(self, x: ir.Value, index: int, gate: int, count: int, bias: ir.Value | None = None) -> ir.Value:
        if (key := (index, gate, count)) not in self.matrices:
            self.matrices[key] = self.at.Transpose(self.rows(*key), perm=[1, 0])
        y = self.at.MatMul(x, self.matrices[key])
        return y if bias is None else self.at.Add(y, bias)

    def projected(self, x: ir.Value) -> ir.Value:
        """What the input adds to the gates at all steps, with every bias that no gate multiplies."""
        bias, early = self.rows(3, 0, self.gates), self.gates - self.resets_late
        if bias is not None:
            both = self.at.Add(self.part(bias, 0, early, axis=0), self.rows(3, self.gates, early))
            bias = self.at.joined([both, self.part(bias, early, axis=0)], 0) if self.resets_late else both
        return self.product(x, 1, 0, self.gates, bias)

    def gate(self, function: int, x: ir.Value, *more: State) -> ir.Value:
        for term in filter(None, more):
            x = self.at.Add(x, term)
        limit = attribute(self.node, "clip")
        return self.functions[function](x if limit is None else self.at.Clip(x, -limit, limit))

    def times(self, x: State, y: State) -> State:
        return x and y and self.at.Mul(x, y)

    def step(self, x: ir.Value, h: State, c: State = None) -> list[ir.Value]:
        if op_of(self.node) == "GRU":
            return [self._gru(x, h)]
        total = x if h is None else self.at.Add(x, self.product(h, 2, 0, self.gates))
        return [self.gate(0, total)] if op_of(self.node) == "RNN" else self._lstm(total, c)

    def _gru(self, x: ir.Value, h: State) -> ir.Value:
        at, gates = self.at, self.gate(0, self.part(x, 0, 2), h and self.product(h, 2, 0, 2))
        update, bias = self.part(gates, 0), self.rows(3, 5) if self.resets_late else None
        if self.resets_late:
            memory = bias if h is None else self.product(h, 2, 2, 1, bias)
            memory = memory and at.Mul(self.part(gates, 1), memory)
        else:
            memory = h and self.product(at.Mul(self.part(gates, 1), h), 2, 2, 1)
        candidate = self.gate(1, self.part(x, 2), memory)
        fresh = at.Mul(at.Sub(at.number(1, update), update), candidate)
        return fresh if h is None else at.Add(fresh, at.Mul(update, h))

    def _lstm(self, total: ir.Value, c: State) -> list[ir.Value]:
        """The gates come in the order input, output, forget, cell."""
        at, admit = self.at, self.gate(0, self.part(total, 0), self.times(c, c and self.rows(7, 0)))
        cell = at.Mul(admit, self.gate(1, self.part(total, 3)))
        if c is not None:
            if attribute(self.node, "input_forget"):
                keep = at.Sub(at.number(1, admit), admit)
            else:
                keep = self.gate(0, self.part(total, 2), self.times(c, self.rows(7, 2)))
            cell = at.Add(cell, at.Mul(keep, c))
        emit = self.gate(0, self.part(total, 1), self.times(cell, self.rows(7, 1)))
        return [at.Mul(emit, self.functions[2](cell)), cell]
