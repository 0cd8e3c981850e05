"""Choose each tensor's exponent, and the nodes that stay in float32.

Any choice that obeys an op's scaling rule is right, since the conversion multiplies wherever a reader wants
another exponent than it gets. The work here is to need few such Muls, by letting constants take the factors.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from requant.backends.float16.analysis.extents import SMALLEST_NORMAL
from requant.backends.float16.analysis.ops import is_float32, linear_inputs, scaling_of
from requant.backends.float16.analysis.types import float32_nodes, nodes_between_pairs
from requant.backends.float16.windows import FARTHEST, Groups, Window, Windows
from requant.graph.constants import is_constant
from requant.graph.lifted import DEQUANTIZE, PAIR, QUANTIZE, node_grid
from requant.graph.nodes import SIZE_OPS, nodes_of, op_of, operand
from requant.kernels.layer import LAYER_OPS
from requant.ops import Kind, Scaling, Trait, has_trait, rule_of
from requant.ops.patterns import DecomposedNorm, power_of

_UNSCALED = Window(0, 0)
Factors = list[tuple[int, float]]
"""A node's inputs by index, each with the power to which the result depends on it."""


class Planner:
    def __init__(self, model: ir.Model, windows: Windows) -> None:
        self._windows, self._groups = windows, Groups(windows)
        self._nodes = [node for node in nodes_of(model) if any(map(is_float32, (*node.inputs, *node.outputs)))]
        self._nodes = [node for node in self._nodes if not is_constant(node.outputs[0])]
        self._wide = self._unbounded_nodes() | float32_nodes(model) | dict.fromkeys(nodes_between_pairs(model), "")
        self._plan: Plan = {}
        self._exponents: dict[ir.Value, int] = {}
        """Of the tensors that are float16."""
        self._norms: dict[ir.Node, DecomposedNorm] = {}
        for norm in windows.extents.bounds.norms:
            nodes = [*(node for node, _ in norm.statistics), norm.final]
            if not windows[norm.source].empty and not any(node in self._wide for node in nodes):
                self._norms.update(dict.fromkeys(nodes, norm))

    def plan(self) -> Plan:
        free = [node for node in self._nodes if node not in self._norms and not self._is_wide(node)]
        self._group(free)
        for node in reversed(free):
            if factors := _factors(node):
                self._make_room(node, factors)
        for node in self._nodes:
            if node in self._plan:
                continue
            if node in self._norms:
                self._plan_norm(self._norms[node])
            else:
                self._record(node, self._step(node))
        return {node: self._plan[node] for node in self._nodes}

    def _unbounded_nodes(self) -> dict[ir.Node, str]:
        """The nodes whose values have no bound, each with the reason. A spelled-out norm plans its own statistics, and
        a pair can read float32."""
        extents, found = self._windows.extents, {}
        inner = {node.outputs[0] for norm in extents.bounds.norms for node, _ in norm.statistics}
        for node in self._nodes:
            values = [] if op_of(node) in (PAIR, *SIZE_OPS) else _tensors(node)
            if loose := [value for value in values if value not in inner and extents[value].unbounded]:
                found[node] = f"nothing bounds `{loose[0].name}`, so it may overflow float16"
        return found

    def _is_wide(self, node: ir.Node) -> bool:
        """Layers stay in float16 if their tensors have any bound."""
        if node not in self._wide and op_of(node) not in (*LAYER_OPS, *SIZE_OPS):
            unfit = next((value for value in _tensors(node) if self._windows[value].empty), None)
            if unfit is not None:
                extent = self._windows.extents[unfit]
                self._wide[node] = (
                    f"`{unfit.name}` can reach {extent.top:.3g} while errors of {extent.resolution:.2g} matter, "
                    "and no factor fits both"
                )
        return node in self._wide

    def _group(self, nodes: list[ir.Node]) -> None:
        """Wishes for single tensors come first, so that a group is cut where it meets one."""
        for norm in dict.fromkeys(self._norms.values()):
            self._groups.prefer(norm.source, self._windows.of_norm(norm))
            self._groups.prefer(norm.final.outputs[0], _UNSCALED)
        for node in nodes:
            for value in _unscaled(node):
                self._groups.prefer(value, _UNSCALED)
        for node in nodes:
            if scaling_of(node) == Scaling.LINEAR and not _factors(node):
                members = [*node.outputs, *(value for _, value in linear_inputs(node))]
                members = [value for value in members if is_float32(value) and not is_constant(value)]
                for value in members[1:]:
                    self._groups.join(members[0], value)

    def _make_room(self, node: ir.Node, factors: Factors) -> None:
        """If a product's constants cannot take its factor, ask an operand to come with the rest of it."""
        result = node.outputs[0]
        exponents = {index: self._wish(operand(node, index)) for index, _ in factors}
        constants = [index for index, _ in factors if is_constant(node.inputs[index])]
        for index in constants:
            window = self._windows.comfortable(operand(node, index))
            exponents[index] = _shifted(exponents, factors, index, window, self._groups[result])
        for index, _ in factors:
            value = operand(node, index)
            if self._groups[result].holds(_total(exponents, factors)):
                return
            if index not in constants and self._groups.leader(value) is not self._groups.leader(result):
                shifted = _shifted(exponents, factors, index, self._groups[value], self._groups[result])
                if self._groups[result].holds(_total({**exponents, index: shifted}, factors)):
                    exponents[index] = shifted
                    self._groups.prefer(value, Window(shifted, shifted))

    def _step(self, node: ir.Node) -> Step:
        op = op_of(node)
        if node in self._wide:
            return Step(False, reason=self._wide[node])
        reals = [value for value in node.inputs if value is not None and is_float32(value) and not is_constant(value)]
        # Until a value has been rounded, there is nothing to gain by rounding it for an op that only compares.
        compares = has_trait(node, Trait.DISCONTINUOUS) or op in ("Clip", "Identity", "Sin", "Cos")
        if (
            (compares or not is_float32(node.outputs[0]))
            and reals
            and not any(value in self._exponents for value in reals)
        ):
            return Step(False)
        if has_trait(node, Trait.COMPARES):
            return self._comparison(node, reals)
        if unfit := [value for value in _unscaled(node) if not self._fits_unscaled(value)]:
            extent = self._windows.extents[unfit[0]]
            size = "can reach" if self._windows[unfit[0]].low > 0 else "stays under"
            return Step(False, reason=f"`{unfit[0].name}` {size} {extent.top:.3g}, and no factor can cross a {op}")
        if op in (QUANTIZE, DEQUANTIZE):
            return self._codes(node)
        if factors := _factors(node):
            return self._product(node, factors)
        if scaling_of(node) == Scaling.LINEAR:
            return self._linear(node)
        return self._fused_norm(node) if scaling_of(node) == Scaling.INVARIANT else Step(True)

    def _comparison(self, node: ir.Node, reals: list[ir.Value]) -> Step:
        exponent = max(map(self._current, reals), default=0)
        windows = [self._windows[value] for value in node.inputs if value is not None]
        if len(windows) > 1 and not all(window.holds(exponent) for window in windows):
            return Step(False, reason="no factor fits both of the values that it compares")
        return Step(True, dict.fromkeys(range(len(node.inputs)), exponent))

    def _linear(self, node: ir.Node) -> Step:
        inputs, rule = linear_inputs(node), rule_of(node)
        # A small addend may underflow beside a large one, but no input may overflow. Limits saturate.
        held = [value for _, value in inputs if not (is_constant(value) and rule.kind == Kind.SELECT)]
        window = Window(max((self._windows[value].low for value in held), default=-FARTHEST))
        for value in rule.data_outputs(node):
            window = window.meet(self._windows[value])
        if window.empty:
            return Step(False, reason="its inputs are too large for the size of its result")
        exponent = self._wish(node.outputs[0])
        if not window.holds(exponent):  # a Mul must follow, so spare the one before
            exponent = window.nearest(self._current(inputs[0][1]))
        return Step(True, {index: exponent for index, _ in inputs}, exponent)

    def _product(self, node: ir.Node, factors: Factors) -> Step:
        result, layer = node.outputs[0], op_of(node) in LAYER_OPS
        exponents = {index: self._current(operand(node, index)) for index, _ in factors}
        constants = [index for index, _ in factors if is_constant(node.inputs[index])]
        wish, fits = self._wish(result), self._windows[result]
        for index in constants:  # they take any factor for free
            window = self._windows.comfortable(operand(node, index))
            exponents[index] = _shifted(exponents, factors, index, window, Window(wish, wish))
        for index in (*(index for index, _ in factors if index not in constants), *constants):
            if not fits.holds(total := _total(exponents, factors)) or total != round(total):
                window = self._windows[operand(node, index)]
                exponents[index] = _shifted(exponents, factors, index, window, self._windows.comfortable(result))
        total = _total(exponents, factors)
        if not layer and (not fits.holds(total) or total != round(total)):
            return Step(False, reason="no factor fits both its operands and its result")
        if total < fits.low:
            exponents[constants[0] if constants else 0] += fits.low - int(total)
        output = int(_total(exponents, factors))
        if power_of(node) == 2 and op_of(node) == "Mul":
            exponents[1] = exponents[0]
        return Step(True, {**exponents, 2: output} if layer else exponents, output)  # a bias follows the result

    def _fused_norm(self, node: ir.Node) -> Step:
        """Kernels take the statistics in float32. The conversion adjusts epsilon to the input's exponent."""
        result, parameters = node.outputs[0], [value for value in node.inputs[1:] if value is not None]
        window = self._windows[result].meet(Window(max((self._windows[v].low for v in parameters), default=0)))
        exponent = window.nearest(self._wish(result)) if all(map(is_constant, parameters)) else 0
        if window.empty or not window.holds(exponent):
            return Step(False, reason="no factor fits both its gain and its result")
        return Step(True, {0: self._current(operand(node)), 1: exponent, 2: exponent}, exponent)

    def _codes(self, node: ir.Node) -> Step:
        """The scale takes any factor that leaves it a normal float16."""
        grid, quantizes = node_grid(node), op_of(node) == QUANTIZE
        real = operand(node) if quantizes else node.outputs[0]
        scales = abs(grid.scale.astype(float))
        exponent = self._current(real)
        if scales.min() / 2**exponent < SMALLEST_NORMAL or scales.max() / 2**exponent > self._windows.limit:
            return Step(False, reason="its scale does not fit float16")
        return Step(True, {0: exponent}, 0 if quantizes else exponent)

    def _plan_norm(self, norm: DecomposedNorm) -> None:
        window, exponent = self._windows.of_norm(norm), self._current(norm.source)
        reason, result_fits = "", self._fits_unscaled(norm.final.outputs[0])
        if window.empty or not result_fits:
            top = self._windows.extents[norm.source].top
            reason = f"the squares of `{norm.source.name}`, which can reach {top:.3g}, span more than float16 does"
            if self._windows.extents[norm.source].source == "guess":
                reason = f"nothing bounds `{norm.source.name}`, so its squares may overflow"
        else:
            exponent = window.nearest(exponent)
        previous, power = norm.source, 1
        for node, degree in norm.statistics:
            tied = [at for at, value in enumerate(node.inputs) if value is previous or op_of(node) == "Add"]
            self._record(node, Step(not reason, dict.fromkeys(tied, power * exponent), degree * exponent, reason))
            previous, power = node.outputs[0], degree
        # A row of zeros has the root of epsilon for its size, which must not round to zero or invert to infinity.
        least = math.sqrt(max(norm.epsilon, self._windows.extents.least(norm.mean_square))) / 2**exponent
        root_fits = least >= SMALLEST_NORMAL and norm.growth == 1 and norm.epsilon / 4**exponent <= self._windows.limit
        half = not reason or (result_fits and root_fits)
        inputs = {at: exponent * (power if value is previous else 1) for at, value in enumerate(norm.final.inputs)}
        self._record(norm.final, Step(half, inputs, 0, "" if half else reason))

    def _record(self, node: ir.Node, step: Step) -> None:
        self._plan[node] = step
        for value in filter(is_float32, node.outputs if step.half else ()):
            self._exponents[value] = step.output
            self._groups.prefer(value, Window(step.output, step.output))

    def _wish(self, value: ir.Value) -> int:
        return (self._windows.comfortable(value) if is_constant(value) else self._groups[value]).nearest()

    def _current(self, value: ir.Value) -> int:
        """The exponent at which a reader gets the value without a Mul of its own."""
        return self._exponents[value] if value in self._exponents else self._wish(value)

    def _fits_unscaled(self, value: ir.Value) -> bool:
        window = self._windows[value]
        return window.low <= 0 and (window.high >= 0 or is_constant(value))


def _tensors(node: ir.Node) -> list[ir.Value]:
    return [v for v in (*node.inputs, *node.outputs) if v is not None and is_float32(v) and not is_constant(v)]


def _factors(node: ir.Node) -> Factors:
    """Empty unless the node multiplies powers of its inputs."""
    if not is_float32(node.outputs[0]):
        return []
    if (power := power_of(node)) is not None:
        return [(0, power)]
    return {Scaling.PRODUCT: [(0, 1.0), (1, 1.0)], Scaling.QUOTIENT: [(0, 1.0), (1, -1.0)]}.get(scaling_of(node), [])


def _unscaled(node: ir.Node) -> list[ir.Value]:
    """The float inputs and outputs of a node that can carry no factor."""
    scaling = scaling_of(node)
    if (
        _factors(node)
        or scaling == Scaling.INVARIANT
        or has_trait(node, Trait.COMPARES)
        or op_of(node) in (QUANTIZE, DEQUANTIZE)
    ):
        return []
    values = [*node.inputs, *node.outputs]
    if scaling == Scaling.LINEAR:
        scaled = {index for index, _ in linear_inputs(node)}
        values = [value for index, value in enumerate(node.inputs) if index not in scaled]
    return [value for value in values if value is not None and is_float32(value)]


def _total(exponents: dict[int, int], factors: Factors) -> float:
    return sum(exponents[index] * power for index, power in factors)


def _shifted(exponents: dict[int, int], factors: Factors, index: int, window: Window, goal: Window) -> int:
    """The exponent in `window` for one operand that brings the result nearest to `goal`, by the least change."""
    power, current = dict(factors)[index], exponents[index]
    rest = _total(exponents, factors) - power * current

    def cost(exponent: int) -> tuple[bool, float, int]:
        total = rest + power * exponent
        return total != round(total), max(goal.low - total, total - goal.high, 0), abs(exponent - current)

    if window.holds(current) and cost(current) == (False, 0, 0):
        return current
    return min(range(window.low, window.high + 1), key=cost, default=window.low)


@dataclass(frozen=True)
class Step:
    """How one node runs."""

    half: bool
    inputs: dict[int, int] = field(default_factory=dict)
    """The exponent at which it reads each float input; 0 for those not listed."""
    output: int = 0
    reason: str = ""
    """Why it is not in float16. Empty where that adds no Cast: its inputs are float32 anyway, or 8-bit pairs."""


Plan = dict[ir.Node, Step]
