"""What must be done to a model so that it runs, and the search for that."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from requant.execution.segments import can_cross
from requant.execution.session import Feed
from requant.frontend.inference import infer_operators
from requant.frontend.load import refuse_invalid
from requant.frontend.normalize import OLDEST_OPSET
from requant.graph.edit import Edit, copy_of
from requant.graph.interface import fed_inputs
from requant.graph.names import name_nodes, name_values
from requant.graph.nodes import bodies, is_read, name_of, nodes_of, op_of
from requant.graph.opset import upgrade
from requant.graph.shapes import infer_shapes
from requant.report.units import count
from requant.support.errors import InputError, RunError
from requant.verification.harness import kernels
from requant.verification.harness.failures import failing_node
from requant.verification.harness.kernels import Signature, Widening
from requant.verification.harness.loops import bound_loops, open_loops
from requant.verification.harness.ports import CONTAINER_OPSET, make_ports_plain, odd_ports
from requant.verification.harness.stand_ins import StandIn, is_tensor, likely_type
from requant.verification.variations import Variations

_TRIPS_GENERATED, _TRIPS_SAMPLED, _MOST_TRIPS = 64, 4096, 65_536
_MOST_SHAPE_GUESSES = 6
_MOST_FAILURES = 16
_MAP_OPS = tuple(f"ai.onnx.ml.{op}" for op in ("ZipMap", "DictVectorizer", "CastMap"))
"""They run, but a map is no array."""


@dataclass(frozen=True)
class Harness:
    trips: int | None = None
    """The bound for Loops that have none of their own."""
    loops: Sequence[str] = ()
    widened: Mapping[Signature, Widening] = field(default_factory=dict)
    stand_ins: Sequence[StandIn] = ()
    ir_version: int | None = None
    """An older one, if the runtime refuses the model's own."""

    @property
    def input_loads(self) -> bool:
        """Whether ONNX Runtime loads the input model without the harness. The result must then load too."""
        lacking = [each for each in self.stand_ins if op_of(each.node) not in _MAP_OPS]
        return not (lacking or self.widened or self.ir_version)

    @property
    def has_custom_ops(self) -> bool:
        """Whether the model needs a library of the user's to load."""
        return any(each.node.domain and op_of(each.node) not in _MAP_OPS for each in self.stand_ins)

    def make_loadable(self, edit: Edit) -> list[ir.Node]:
        """Compute in other types what ONNX Runtime has no kernel for, where that is safe. Gives those nodes."""
        edit.model.ir_version = self.ir_version or edit.model.ir_version
        widened = {}
        for node in nodes_of(edit.model) if self.widened else ():
            widening = self.widened.get(signature := kernels.signature(node))
            if widening is not None and kernels.keeps_values(widening, signature):
                widened[node] = widening
        for node, widening in widened.items():
            kernels.widen(edit, node, widening)
        return list(widened)

    def fit(self, model: ir.Model) -> ir.Model:
        """A copy that runs, or the model itself if that needs nothing."""
        if self == Harness() and not odd_ports(model):
            return model
        model = _inlined(model) if self.trips or self.widened or self.stand_ins else copy_of(model)
        containers = not all(map(is_tensor, odd_ports(model)))
        if containers or self.stand_ins:
            model.opset_imports.setdefault("", CONTAINER_OPSET)
            with contextlib.suppress(InputError):  # loading will tell if an op is missing
                upgrade(model, CONTAINER_OPSET if containers else OLDEST_OPSET)
        edit = Edit(model)
        if self.trips:
            bound_loops(edit, self.trips)
        if self.stand_ins:
            self._cut_out(edit)
        if self.widened:
            for node in nodes_of(model):
                if (widening := self.widened.get(kernels.signature(node))) is not None:
                    kernels.widen(edit, node, widening)
        make_ports_plain(edit)
        model.ir_version = self.ir_version or max(model.ir_version, 4)
        return model

    def remarks(self) -> Iterator[str]:
        if lacking := [each.node for each in self.stand_ins if op_of(each.node) not in _MAP_OPS]:
            more = f" and {count(len(lacking) - 1, 'other node')}" if len(lacking) > 1 else ""
            yield (
                f"ONNX Runtime cannot run {lacking[0].op_type} `{lacking[0].name}`{more}; the inputs were compared, "
                "and generated values stood in for the outputs"
            )
        if self.widened:
            ops = ", ".join(sorted({op for op, _ in self.widened}))
            yield f"ONNX Runtime lacks kernels for the types of {ops}, so wider types were used"
        if self.ir_version:
            yield f"ONNX Runtime is too old for the model's IR version, so it ran as version {self.ir_version}"

    def unexercised(self) -> Iterator[str]:
        return (f"any iteration of Loop `{name}` after the first {self.trips}" for name in self.loops)

    def _cut_out(self, edit: Edit) -> None:
        """Nodes pair up by name. Another tool's result may have other names, and then they pair up in order."""
        graph, named = edit.model.graph, {node.name: node for node in nodes_of(edit.model)}
        names = {each.node.name for each in self.stand_ins}
        pairs: dict[ir.Node, StandIn] = {}
        for each in self.stand_ins:
            others = (n for n in nodes_of(edit.model, op_of(each.node)) if n not in pairs and n.name not in names)
            if (node := named.get(each.node.name) or next(others, None)) is None:
                raise RunError(f"{each.node.op_type} `{each.node.name}` cannot be run, and the result lacks it.")
            pairs[node] = each
        for node, each in pairs.items():
            each.replace(edit, node)
        graph.outputs[:] = [value for value in graph.outputs if value.producer() not in pairs]
        for node in reversed(pairs):
            for value in node.outputs:
                edit.prune(value)
        for value in fed_inputs(edit.model):
            if not is_tensor(value) and not is_read(value):
                graph.inputs.remove(value)


def harnesses(model: ir.Model, *, sampled: bool) -> Iterator[Harness]:
    """To try in turn. The first leaves every node in place, and the runtime is asked about nodes only after that."""
    loops = tuple(map(name_of, open_loops(model)))
    bounds = [_TRIPS_SAMPLED if sampled else _TRIPS_GENERATED, _MOST_TRIPS] if loops else [None]
    plain = [Harness(trips, loops) for trips in bounds]
    yield plain[0]
    try:
        refuse_invalid(model)
    except InputError:  # its nodes fail for a fault of their own
        return
    widened, lacking = _without_kernels(model)
    version = kernels.loadable_ir_version(model.ir_version)
    older = version if version < model.ir_version else None
    adapted = [replace(each, widened=widened, ir_version=older) for each in plain]
    for harness, stand_ins in itertools.product(adapted, _shape_guesses(lacking)):
        if (harness := replace(harness, stand_ins=stand_ins)) != plain[0]:
            yield harness
    if not sampled:  # a node that fails on the user's samples more likely tells that those are wrong
        with contextlib.suppress(RunError):
            yield from _around_failures(model, adapted[0], lacking)


def fitted_feed(feed: Feed, original: ir.Model) -> Feed:
    """A sample for the plain ports. One for a sequence is its only element."""
    fitted = dict(feed)
    for value in (value for value in fed_inputs(original) if not can_cross(value)):
        array, kind = fitted.pop(name_of(value)), value.type
        kind = kind.elem_type if isinstance(kind, ir.OptionalType) else kind
        array = array if can_cross(ir.val("element", value.dtype)) else array.astype(np.float32)
        fitted[name_of(value)] = array[None] if isinstance(kind, ir.SequenceType) else array
    return fitted


def _inlined(model: ir.Model) -> ir.Model:
    """A copy whose nodes have the names that they get in a result."""
    model = copy_of(model)
    if model.functions:
        InlinePass()(model)
        name_nodes(model)
        infer_shapes(model)
        infer_operators(model)
    name_values(model)
    return model


def _without_kernels(model: ir.Model) -> tuple[dict[Signature, Widening], list[ir.Node]]:
    """How to widen the nodes that run in other types, and the nodes that run in none."""
    Edit(model := _inlined(model)).prune_all()
    widened: dict[Signature, Widening] = {}
    lacking: dict[ir.Node, None] = {}
    runs: dict[object, bool] = {}
    untyped = True
    while untyped:
        untyped = False
        for node in nodes_of(model):
            inputs = [value for value in node.inputs if value is not None]
            if node in lacking or (bodies(node) and not node.domain) or op_of(node) == "Constant":
                continue
            cut_off = any(value.producer() in lacking and not is_tensor(value) for value in inputs)
            if not cut_off and op_of(node) not in _MAP_OPS:
                if any(value.type is None for value in inputs):
                    continue
                if (key := (kernels.signature(node), *map(str, node.attributes.values()))) not in runs:
                    runs[key] = kernels.has_kernel(model, node)
                    if not runs[key] and (widening := kernels.widening_for(model, node)) is not None:
                        widened[kernels.signature(node)], runs[key] = widening, True
                if runs[key]:
                    continue
            lacking[node] = None
            for value in node.outputs:
                if value.type is None and is_read(value) and op_of(node) != _MAP_OPS[0]:
                    value.type, untyped = ir.TensorType(likely_type(model, value)), True
        if untyped:
            infer_shapes(model)
    return widened, [node for node in nodes_of(model) if node in lacking]


def _around_failures(model: ir.Model, harness: Harness, lacking: Sequence[ir.Node]) -> Iterator[Harness]:
    """Also cut out the nodes that load, and then fail on the likeliest input. A kernel may lack a mode or a rank, and
    an op may need values that no guess hits."""
    nodes, named = list(lacking), {node.name: node for node in _inlined(model).graph}
    for _ in range(_MOST_FAILURES):
        fitted = replace(harness, stand_ins=tuple(map(StandIn, nodes))).fit(model)
        if (name := failing_node(fitted, Variations(lambda feed: [], fitted).likeliest())) is None:
            guesses = _shape_guesses(nodes) if len(nodes) > len(lacking) else ()
            yield from (replace(harness, stand_ins=each) for each in guesses)
            return
        if name not in named or not all(map(is_tensor, filter(is_read, named[name].outputs))):
            return
        nodes.append(named.pop(name))


def _shape_guesses(nodes: Sequence[ir.Node]) -> Iterator[tuple[StandIn, ...]]:
    """Most ops keep the shape of their input. Failing that, one kind of op does not, or none does."""
    ops = list(dict.fromkeys(op_of(node) for node in nodes if StandIn(node).guesses_sizes))
    for free in dict.fromkeys([(), *((op,) for op in ops[:_MOST_SHAPE_GUESSES]), tuple(ops)]):
        yield tuple(StandIn(node, op_of(node) not in free) for node in nodes)
