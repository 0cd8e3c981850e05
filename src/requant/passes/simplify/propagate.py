"""Write out the grids that follow from the stated ones.

One sweep in running order turns facts into pairs, and one against it does so for demands. Each new pair remembers
the hop that it came by. A tensor that has a grid keeps it.
"""

import onnx_ir as ir

from requant.analysis.control_flow import passed_demand, passed_fact
from requant.analysis.demands import Demand, demand_on, moved_demand, scaled_demand, wider_demand
from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.facts import Fact, constant_on, joined_fact, moved_fact, scaled_fact
from requant.analysis.ranges import Ranges
from requant.graph.constants import Stored, tensor_of
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, Origin, grid_of, origin_of
from requant.graph.lower import opset_for
from requant.graph.nodes import bodies, is_float, name_of, op_of, operand, produced_by, producer_of, readers
from requant.graph.opset import opset_of
from requant.grid import Grid
from requant.kernels.layer import LAYER_OPS, Layer
from requant.ops import Kind, Rule, affine_of, picks_by_element, rule_of
from requant.ops.control import body_edges
from requant.passes.job import Job
from requant.passes.simplify.pairs import simplify_pairs

_SEARCH_DEPTH = 8


def propagate(job: Job) -> None:
    """Exact hops go first, so that no tensor takes a rounded grid where an exact one would have reached it."""
    if job.target.complete == "none":
        return
    for exact_only in (True, False):
        sweep = _Sweep(job, exact_only)
        sweep.run()
        outputs = list(job.model.graph.outputs)
        simplify_pairs(job)
        # Where two outputs turned out to be one tensor, the second is now a copy, which has no grid yet.
        if not sweep.postponed and all(value in outputs or grid_of(value) for value in job.model.graph.outputs):
            return


class _Sweep:
    def __init__(self, job: Job, exact_only: bool) -> None:
        self.job, self.exact_only = job, exact_only
        self.postponed = False
        self._ranges: Ranges | None = None

    def run(self) -> None:
        self._forward_over(self.job.model.graph)
        self._backward_over(self.job.model.graph)

    def _forward_over(self, graph: ir.Graph) -> None:
        for node in _steps(graph):
            if not bodies(node):
                self._forward(node)
                continue
            self._forward_across(node)
            for body in bodies(node):
                self._forward_over(body)
            self._forward_across(node)

    def _backward_over(self, graph: ir.Graph) -> None:
        for node in reversed(_steps(graph)):
            if not bodies(node):
                self._backward(node)
                continue
            self._backward_across(node)
            for body in bodies(node):
                self._backward_over(body)
            self._backward_across(node)

    def _forward_across(self, node: ir.Node) -> None:
        for edge in body_edges(node):
            # All facts come first: a pair on a loop's state would hide the induction from its final value.
            results = [value for value in edge.results if _wants_fact(value)]
            for result, fact in [(value, passed_fact(edge, value)) for value in results]:
                if fact is not None and self.job.target.takes_activation(fact.grid):
                    self._state(node, result, fact)

    def _backward_across(self, node: ir.Node) -> None:
        for edge in body_edges(node):
            ports = [port for port in edge.ports if grid_of(port.value) is None]
            for (owner, position), demand in [(port, passed_demand(edge, port)) for port in ports]:
                if owner is node:
                    self._meet(node, position, demand)
                elif isinstance(owner, ir.Graph) and owner.outputs[position].graph is owner:
                    self._meet_in_body(node, owner, position, demand)

    def _meet_in_body(self, node: ir.Node, body: ir.Graph, position: int, demand: Demand | None) -> None:
        if demand is not None and self.job.target.takes_activation(demand.grid):
            edit = self.job.editor.exact("grid-backward", node)
            body.outputs[position] = edit.pair(body.outputs[position], demand.grid, _backward_origin(node, demand))

    def _forward(self, node: ir.Node) -> None:
        if not any(map(grid_of, node.inputs)):
            return
        if op_of(node) == "Identity" and _can_be_output_of(operand(node), node.graph):
            self.job.editor.respell().replace(node.outputs[0], operand(node))
            return
        rule = rule_of(node)
        for position, output in enumerate(rule.data_outputs(node)):
            if not _wants_fact(output):
                continue
            fact = None
            if rule.commutes:
                fact = moved_fact(node, rule, position)
                if fact is None and self.job.target.complete == "all":
                    fact = joined_fact(node, rule)
            elif rule.kind == Kind.SCALE and (self.job.target.complete == "all" or _feeds_layer(output)):
                self._ranges = self._ranges or Ranges(self.job.model)
                fact = scaled_fact(node, self._ranges, self.job.target)
            if fact is not None and self.job.target.takes_activation(fact.grid):
                self._state(node, output, fact)

    def _state(self, node: ir.Node, output: ir.Value, fact: Fact) -> None:
        # An output moves only for a target that wants a grid on it.
        output_slack = fact.grid.step if self.job.target.complete == "all" else 0.0
        if fact.error and fact.error > downstream_tolerance(output, output_slack=output_slack).slack:
            return
        if (edit := self._begin(fact.exact, "grid-forward", node)) is None:
            return
        approximate = bool(fact.error) or origin_of(producer_of(fact.source)).approximate
        origin = Origin("forward", name_of(node), name_of(fact.source), approximate)
        edit.pair_for_all(output, fact.grid, origin)
        rule = rule_of(node)
        for index, _ in rule.data_inputs(node) if rule.commutes else ():
            if (constant := constant_on(fact.grid, node, index)) is not None:
                edit.set_constant(node, index, constant)

    def _backward(self, node: ir.Node) -> None:
        if not any(map(demand_on, node.outputs)):
            return
        rule, affine = rule_of(node), affine_of(node)
        if affine is not None:
            source = operand(node, affine.source)
            wanted = not _awaits_bias(source) if self.job.target.complete == "all" else _follows_conv(source)
            if grid_of(source) is None and wanted:
                self._meet(node, affine.source, scaled_demand(node, self.job.target))
        elif rule.commutes:
            for index, value in rule.data_inputs(node):
                if grid_of(value) is None and is_float(value):
                    self._backward_to(node, rule, index)

    def _backward_to(self, node: ir.Node, rule: Rule, index: int) -> None:
        target, after = self.job.target, demand_on(node.outputs[0])
        demand = moved_demand(node, rule, index)
        if demand is not None or after is None or target.complete != "all":
            self._meet(node, index, demand)
        elif picks_by_element(node) and target.takes_activation(after.grid):
            if (constant := constant_on(after.grid, node, index)) is not None:
                edit = self.job.editor.exact("grid-backward", node)
                edit.set_constant(node, index, constant)
        elif self.job.support.takes_any_grid and (wider := wider_demand(node)) is not None:
            # In a newer opset, other ops may run on other kernels, and give other bits.
            too_new = self.job.editor.options.exact and opset_for(wider.grid) > opset_of(self.job.model)
            self._meet(node, index, None if too_new else wider)

    def _meet(self, node: ir.Node, index: int, demand: Demand | None) -> None:
        if demand is None or not self.job.target.takes_activation(demand.grid):
            return
        if edit := self._begin(demand.exact, "grid-backward", node):
            _round_input(edit, node, index, demand.grid, _backward_origin(node, demand))

    def _begin(self, exact: bool, name: str, node: ir.Node) -> Edit | None:
        if not exact and self.exact_only:
            self.postponed = True
            return None
        return self.job.editor.exact_if(exact, name, node)


def _steps(graph: ir.Graph) -> list[ir.Node]:
    return [n for n in graph if bodies(n) or (n.outputs and is_float(n.outputs[0]) and op_of(n) != PAIR)]


def _can_be_output_of(value: ir.Value, graph: ir.Graph | None) -> bool:
    return value.graph is graph and not value.is_graph_output()


def _wants_fact(value: ir.Value) -> bool:
    """Pairs would round it anyway, and a body's input cannot be replaced among its outputs."""
    is_result = value.is_graph_output() and value.producer() is not None
    return is_result or any(op_of(reader) != PAIR for reader in readers(value))


def _backward_origin(node: ir.Node, demand: Demand) -> Origin:
    approximate = demand.approximate or origin_of(demand.pair).approximate
    return Origin("backward", name_of(node), name_of(demand.pair.outputs[0]), approximate)


def _round_input(edit: Edit, node: ir.Node, index: int, grid: Grid, origin: Origin) -> None:
    """Only this edge is rounded: other readers of the value keep what they had."""
    value = operand(node, index)
    if (tensor := tensor_of(value)) is not None:
        edit.set_constant(node, index, Stored.rounding(tensor, grid))
    else:
        edit.set_input(node, index, edit.pair(value, grid, origin))


def _feeds_layer(value: ir.Value, depth: int = _SEARCH_DEPTH) -> bool:
    return any(
        all(other is value or grid_of(other) for other in node.inputs[:2])
        if op_of(node) in LAYER_OPS
        else depth > 0 and rule_of(node).carries_grids and _feeds_layer(node.outputs[0], depth - 1)
        for node in readers(value)
    )


def _awaits_bias(value: ir.Value) -> bool:
    """A MatMul and the Add of its bias are one layer, with the accumulator between them."""
    node = produced_by(value, "MatMul")
    return node is not None and Layer(node).output is not value


def _follows_conv(value: ir.Value, depth: int = _SEARCH_DEPTH) -> bool:
    node = value.producer()
    if node is None or op_of(node) == "Conv":
        return node is not None and grid_of(node.inputs[1]) is not None
    inputs = rule_of(node).data_inputs(node) if depth > 0 and rule_of(node).carries_grids else []
    return any(_follows_conv(source, depth - 1) for _, source in inputs)
