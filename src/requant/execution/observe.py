"""Watch tensors of a lifted model while it runs on samples."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from requant.execution.ort import load_reference
from requant.execution.session import Feed
from requant.graph.edit import Edit
from requant.graph.lower import lower
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.grid import Array


def observe(model: ir.Model, values: Iterable[ir.Value], feeds: Iterable[Feed]) -> Iterator[dict[str, Array]]:
    """The named values of the main graph, one sample at a time, with every grid in effect."""
    names = list(dict.fromkeys(map(name_of, values)))
    edit, known = Edit(probe := model.clone()), values_by_name(probe)
    edit.expose([known[name] for name in names])
    edit.defer_weights()
    lower(edit, contrib=True)
    run = load_reference(probe)
    for feed in feeds:
        yield dict(zip(names, run(feed), strict=True))
