"""Unique names for new values and nodes."""

import onnx_ir as ir

from requant.graph.nodes import name_of, nodes_of


class _Namespace:
    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._last_suffix: dict[str, int] = {}

    def __call__(self, hint: str) -> str:
        name = hint
        while name in self.taken:
            self._last_suffix[hint] = self._last_suffix.get(hint, 1) + 1
            name = f"{hint}_{self._last_suffix[hint]}"
        self.taken.add(name)
        return name


class Names:
    """Hands out names that the model has never used, so that a name never comes to mean something else."""

    def __init__(self, model: ir.Model) -> None:
        self.value, self.node = _Namespace(), _Namespace()
        self.value.taken.update(values_by_name(model))
        for node in nodes_of(model):
            self.node.taken.add(name_of(node))
            if hidden := node.meta.get("quantize_names"):  # a pair gives these back when it is split
                self.node.taken.add(hidden[0])
                self.value.taken.add(hidden[1])


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    values = [value for node in nodes_of(model) for value in node.outputs]
    for graph in model.graphs():
        values += [*graph.inputs, *graph.initializers.values()]
    return {value.name: value for value in values if value.name}


def name_values(model: ir.Model) -> None:
    """Sibling bodies may use the same names, as in a merged decoder. Give each value its own, outer ones first."""
    graphs = list(model.graphs())
    if len(graphs) == 1:
        return
    namespace, seen = _Namespace(), set[str]()
    namespace.taken.update(values_by_name(model))
    for graph in graphs:
        made = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *made]):
            if value.name in seen:
                value.name = namespace(name_of(value))
            elif value.name:
                seen.add(value.name)


def name_nodes(model: ir.Model) -> None:
    """Give every node a name of its own, since findings and rewrites refer to nodes by name."""
    namespace, unnamed = _Namespace(), []
    for node in nodes_of(model):
        if node.name and node.name not in namespace.taken:
            namespace(node.name)
        else:
            unnamed.append(node)
    for node in unnamed:
        node.name = namespace(node.name or f"{node.op_type}_{name_of(node.outputs[0]) if node.outputs else ''}")
