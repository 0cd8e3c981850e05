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
        self.node.taken.update(map(name_of, nodes_of(model)))


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    values = [value for node in nodes_of(model) for value in node.outputs]
    for graph in model.graphs():
        values += [*graph.inputs, *graph.initializers.values()]
    return {value.name: value for value in values if value.name}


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
