"""A session of the reference that also sees the shapes of tensors, and the way that each If goes."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from requant.execution.segments import can_cross
from requant.execution.session import Feed
from requant.execution.stepper import reference_session
from requant.frontend.lift import RAW_OPS
from requant.frontend.normalize import OLDEST_OPSET
from requant.graph.edit import Edit
from requant.graph.interface import fed_inputs
from requant.graph.names import values_by_name
from requant.graph.nodes import attribute, name_of, needs, nodes_of, op_of, operand, rank, static_shape
from requant.grid import Array
from requant.ops import Trait, has_trait
from requant.ops.geometry import Window
from requant.support.errors import RunError


class Watcher:
    def __init__(self, runnable: ir.Model, inferred: ir.Model) -> None:
        self._inferred, self._count = inferred, len(inferred.graph.outputs)
        probe = runnable.clone()
        edit, known = Edit(probe), values_by_name(probe)
        self._pools = [node for node in inferred.graph if not node.domain and node.op_type.endswith("Pool")]
        self._pools = [
            node for node in self._pools if attribute(node, "kernel_shape") and static_shape(operand(node)) is None
        ]
        self._joins = [node for node in inferred.graph if op_of(node) == "Concat" and _may_disagree(node)]
        joined = (value for node in self._joins for value in needs(node))
        watched = dict.fromkeys([*_claims(inferred), *map(operand, self._pools), *joined])
        self._watched = [value for value in watched if value.name in known]
        self._ifs = [node for node in inferred.graph if op_of(node) == "If" and operand(node).name in known]
        self.untaken = {(node, way) for node in self._ifs for way in (True, False)}
        self.disproved: dict[str, None] = {}
        """The names of the nodes whose inferred shapes a run contradicted."""
        extra = [edit.at().Shape(known[name_of(value)]) for value in self._watched]
        extra += [edit.at().Identity(known[name_of(operand(node))]) for node in self._ifs]
        if extra:
            probe.opset_imports.setdefault("", OLDEST_OPSET)
        # First, so that a run in segments reads each tensor's shape when it is made.
        probe.graph.outputs[:] = [*extra, *probe.graph.outputs]
        self._session = reference_session(probe)

    def __call__(self, feed: Feed, *, given: bool = False) -> list[Array]:
        """A feed that the user has not `given` is refused where ONNX leaves its result undefined."""
        arrays = self._session(feed)
        shapes = dict(zip(self._watched, arrays, strict=False))
        for node in () if given else self._pools:
            window, sizes = Window.of(node), shapes.get(operand(node), np.zeros(0))[2:]
            if not all(window.fits(axis, size) for axis, size in enumerate(sizes)):
                raise RunError(f"The window of {node.op_type} `{node.name}` is larger than its input.")
        for node in () if given else self._joins:
            # ONNX Runtime does not check an empty operand, and leaves its place in the result unwritten.
            axis, operands = attribute(node, "axis"), [shapes[value] for value in needs(node) if value in shapes]
            unwritten = any(shape[axis] and not shape.all() for shape in operands)
            if unwritten and len({tuple(np.delete(shape, axis)) for shape in operands}) > 1:
                raise RunError(f"The operands of Concat `{node.name}` differ in their shapes.")
        conditions = arrays[len(self._watched) : -self._count]
        if given or all(array.size for array in feed.values()) or any(map(np.size, arrays[-self._count :])):
            self.untaken -= {(node, bool(np.all(way))) for node, way in zip(self._ifs, conditions, strict=True)}
            self._check_shapes(feed, shapes)
        return arrays[-self._count :]

    def unseen_branches(self) -> Iterator[str]:
        for node, way in sorted(self.untaken, key=lambda item: (name_of(item[0]), item[1])):
            yield f"the {'then' if way else 'else'} branch of If `{node.name}`"
        if inner := [node for node in nodes_of(self._inferred, "If") if node not in self._ifs]:
            yield f"perhaps a branch of If `{inner[0].name}`, or of another that lies in a body"

    def _check_shapes(self, feed: Feed, shapes: Mapping[ir.Value, Array]) -> None:
        inputs = fed_inputs(self._inferred)
        bound = {s: n for value in inputs for s, n in zip(value.shape or (), feed[name_of(value)].shape, strict=False)}
        if _breaks_a_formula(bound):
            return
        wrong: set[ir.Value] = set()
        for value, shape in shapes.items():
            claimed = [size if isinstance(size, int) else bound.get(size) for size in value.shape or ()]
            if value.shape is None:
                continue
            if len(claimed) != len(shape) or any(c not in (None, n) for c, n in zip(claimed, shape, strict=True)):
                wrong.add(value)
        # A wrong shape makes those after it wrong.
        for node in self._inferred.graph if wrong else ():
            if not wrong.isdisjoint(needs(node)):
                wrong.update(node.outputs)
            elif not wrong.isdisjoint(node.outputs):
                self.disproved[name_of(node)] = None


def _may_disagree(concat: ir.Node) -> bool:
    operands = needs(concat)
    return any(static_shape(value) is None for value in operands) and all(rank(value) != 1 for value in operands)


def _breaks_a_formula(bound: Mapping[int | ir.SymbolicDim, int]) -> bool:
    """A mask of "past + sequence" slots may run at another length too, but no inferred shape speaks of that."""
    symbols = {size: n for size, n in bound.items() if isinstance(size, ir.SymbolicDim) and size.value}
    plain = {str(size): n for size, n in symbols.items() if str(size).isidentifier()}
    for size, n in symbols.items():
        with contextlib.suppress(ValueError):  # any text may name a size
            if str(size) not in plain and isinstance(meant := size.evaluate(plain), int) and meant != n:
                return True
    return False


def _claims(model: ir.Model) -> Iterator[ir.Value]:
    """The activations whose shapes are not plainly those of an input."""
    varying = set(fed_inputs(model))
    for node in model.graph:
        if sources := [value for value in needs(node) if value in varying]:
            varying.update(node.outputs)
            plain = op_of(node) in RAW_OPS or (len(sources) == 1 and has_trait(node, Trait.ELEMENTWISE))
            yield from (
                v for v in node.outputs if not plain and v.name and v.shape is not None and v.type and can_cross(v)
            )
