"""Facts and demands across the border of a body. For a loop's state they are proved by induction over the trips."""

from collections.abc import Iterator

import onnx_ir as ir

from requant.analysis.demands import Demand, demand_on
from requant.analysis.facts import Fact, usable_grid
from requant.graph.constants import array_of, read
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import attribute, dims, op_of, readers
from requant.grid import Grid
from requant.ops import rule_of
from requant.ops.carry import carry
from requant.ops.control import BodyEdge, Port


def passed_fact(edge: BodyEdge, result: ir.Value) -> Fact | None:
    """The grid on which all that enters the edge lies."""
    roots = list(_roots([port.value for port in edge.ports], assumed=edge.results))
    gridded = [(value, grid) for value in roots if (grid := usable_grid(value))]
    if not gridded or len({grid for _, grid in gridded}) > 1:
        return None
    source, grid = gridded[0]
    if grid.per_tensor:
        others = [value for value in roots if usable_grid(value) is None]
        return Fact(grid, source) if all(_is_constant_on(value, grid) for value in others) else None
    if any(usable_grid(port.value) is None for port in edge.ports):
        return None
    carried = carry([(grid, edge.links(port)) for port in edge.ports], dims(result), gaps=False)
    return None if carried is None else Fact(carried, source)


def passed_demand(edge: BodyEdge, port: Port) -> Demand | None:
    """The grid through which alone all that leaves the edge is seen."""
    seen = [value for value in edge.results if readers(value) or value.is_graph_output()]
    demands = [demand for value in seen if (demand := demand_on(value))]
    if not demands or len({demand.grid for demand in demands}) > 1:
        return None
    grid = demands[0].grid
    if not all(demand_on(value) or _only_returns(value, grid, edge) for value in seen):
        return None
    links = [link.reversed() for link in edge.links(port)]
    carried = carry([(grid, links)], dims(port.value), gaps=False)
    return None if carried is None else Demand(carried, demands[0].pair)


def _passes_grids(node: ir.Node) -> bool:
    """Whether the node writes only elements of its inputs, and zeros."""
    rule = rule_of(node)
    return rule.commutes and op_of(node) != "Abs" and rule.literal_values(node) in ([], [0.0])


def _roots(values: list[ir.Value], assumed: tuple[ir.Value, ...]) -> Iterator[ir.Value]:
    """Where the elements of these values come from, but for the `assumed`."""
    pending, seen = list(dict.fromkeys(values)), {*values}
    for value in pending:
        node = value.producer()
        if value in assumed:
            continue
        if node is None or not _passes_grids(node):
            yield value
            continue
        sources = [s for s in dict.fromkeys(s for _, s in rule_of(node).data_inputs(node)) if s not in seen]
        seen.update(sources)
        pending += sources


def _is_constant_on(value: ir.Value, grid: Grid) -> bool:
    if (node := value.producer()) is not None and op_of(node) == "ConstantOfShape":
        fill = attribute(node, "value")
        return fill is None or grid.holds(read(fill))
    return (array := array_of(value)) is not None and grid.holds(array)


def _only_returns(state: ir.Value, grid: Grid, edge: BodyEdge) -> bool:
    """Whether a loop's state is only moved about, into pairs on this grid and into its own next value."""
    if not grid.per_tensor or len(edge.results) < 2 or state is not edge.results[0]:
        return False
    pending, seen = [state], {state}
    for value in pending:
        graph = value.graph
        assert graph is not None
        if any(out is value and Port(graph, at) not in edge.ports for at, out in enumerate(graph.outputs)):
            return False
        for node in readers(value):
            rule = rule_of(node)
            if op_of(node) == PAIR and node_grid(node) == grid:
                continue
            as_data = sum(source is value for _, source in rule.data_inputs(node))
            if not rule.commutes or op_of(node) == "Abs" or as_data != node.inputs.count(value):
                return False
            fresh = [output for output in rule.data_outputs(node) if output not in seen]
            seen.update(fresh)
            pending += fresh
    return True
