"""Where a tensor's grid comes from, or what keeps one from it."""

import difflib
import re
from collections.abc import Iterator

import onnx_ir as ir

from requant.analysis.unquantized import describe_unquantized
from requant.backends.registry import find_format, load_backend, pass_manager
from requant.frontend.load import ModelSource, blaming_invalid
from requant.frontend.opening import open_model
from requant.graph.constants import is_constant
from requant.graph.lifted import PAIR, QUANTIZE, grid_of, node_grid, origin_of
from requant.graph.names import values_by_name
from requant.graph.nodes import is_float, name_of, nodes_of, op_of, operand, produced_by, readers
from requant.inspection.dry_run import lifted_copy
from requant.inspection.examine import inspect
from requant.ops import rule_of
from requant.ops.qoperators import CONVERSIONS
from requant.passes.order import SIMPLIFY
from requant.report.layout import ELLIPSIS, printable, wrap
from requant.report.text import diagnostic
from requant.support.errors import InputError

_MOST_HOPS = 40
_SOURCES = {
    "derived": "derived: it covers all of the range that the Q/DQ pairs after {via} can see",
    "calibrated": "measured on the samples",
    "table": "taken from the table of scales",
    "proved": "derived: it covers every position and every length",
    "mask": "derived: it reaches so low that a masked slot gets no attention",
    "cache": "shared with the output that is fed back to this cache or state",
    "target": "required by the target",
}


def explain(source: ModelSource, name: str, target: str = "ort-cpu") -> list[str]:
    """Lines for a terminal. A name that is both a tensor's and a node's is explained as both."""
    model = open_model(source)
    values, nodes = values_by_name(model), {name_of(node): node for node in nodes_of(model)}
    name = _resolve(name, [*values, *nodes])
    with blaming_invalid(source):
        tracer = _Tracer(model, target)
    lines: list[str] = []
    if name in nodes:
        node = nodes[name]
        lines += _node(source, node, target)
        data = node.inputs[:1] if node.op_type in CONVERSIONS else node.inputs
        for role, operands in (("input", data), ("output", node.outputs)):
            for value in dict.fromkeys(v for v in operands if v is not None and _is_data(v)):
                lines += ["", *tracer.tensor(value, role)]
    if name in values and (name not in nodes or values[name] not in nodes[name].outputs):
        lines += [""] * bool(lines) + list(tracer.tensor(values[name], "tensor"))
    return lines


def _is_data(value: ir.Value) -> bool:
    return bool(value.name) and (is_float(value) or any(n.op_type in CONVERSIONS for n in value.consumers()))


def _resolve(name: str, known: list[str]) -> str:
    """A name may be given as the terminal showed it: escaped, and without its middle."""
    if name in known:
        return name
    pattern = re.compile(".*".join(map(re.escape, name.split(ELLIPSIS))))
    matches = sorted({candidate for candidate in known if pattern.fullmatch(printable(candidate))})
    if len(matches) == 1:
        return matches[0]
    problem = f"{len(matches)} tensors and nodes match `{name}`" if matches else f"no tensor or node is named `{name}`"
    near = matches or difflib.get_close_matches(name, known, n=3) or [other for other in known if name in other]
    guesses = " or ".join(f"`{other}`" for other in dict.fromkeys(near[:3]))
    raise InputError(problem, f"did you mean {guesses}?" if near else "`requant inspect MODEL --json` lists the nodes")


def _node(source: ModelSource, node: ir.Node, target: str) -> Iterator[str]:
    report = inspect(source, target, profile=False)
    assert report.before is not None
    status = next((status for status in report.before.nodes if status.name == node.name), None)
    how = (
        "converts between floats and quantized values"
        if node.op_type in CONVERSIONS
        else "does not compute on activations"
    )
    if status is not None:
        where = {"integer": "on integers", "float": "in float", "convert": "as a conversion"}[status.arithmetic]
        how = f"runs {where} in {report.target}" + (f", as {status.kernel}" if status.kernel else "")
        how += f" ({status.cause})" if status.cause else ""
    yield from wrap(f"{node.op_type} `{node.name}` {how}", rest="  ")
    for finding in report.findings:
        if finding.node == node.name:
            yield from ["", *diagnostic(finding)]


class _Tracer:
    """Answers from the graph as it is once every grid that follows from the model is written out."""

    def __init__(self, model: ir.Model, target: str) -> None:
        job = lifted_copy(model, backend := load_backend(target))
        self._stated = values_by_name(job.model.clone())
        pass_manager(job, backend, find_format("qdq")).run(SIMPLIFY)
        self._values = values_by_name(job.model)
        self._ops = {name_of(node): node.op_type for node in nodes_of(model)}
        self._rewrites = job.editor.report.rewrites

    def tensor(self, value: ir.Value, role: str) -> Iterator[str]:
        node = value.producer()
        made = f"from {node.op_type} `{node.name}`" if node else "a constant" if value.is_initializer() else "an input"
        kind = "" if value.dtype is None else f"{value.dtype.name.lower()} "
        shape = "" if value.shape is None else f"[{', '.join(map(str, value.shape))}]"
        yield from wrap(f"{role} `{value.name}`: {kind}{shape}, {made}", rest="    ")
        story = list(self._story(value))
        width = max((len(label) for label, _ in story), default=0) + 2
        for label, text in story:
            yield from wrap(text, f"  {label:{width}}")

    def _story(self, value: ir.Value) -> Iterator[tuple[str, str]]:
        name, node = name_of(value), value.producer()
        undone = next((n for n in value.consumers() if n.op_type in CONVERSIONS and n.inputs[0] is value), None)
        if undone is not None and (not is_float(value) or name not in self._values):
            yield from self._story(undone.outputs[0])
        elif node is not None and node.op_type == "Identity" and name not in self._values:
            yield from self._story(operand(node))
        elif not is_float(value):
            yield "not quantized", "it holds no floats, and no DQ reads it"
        elif name in self._values:
            yield from self._grids(self._values[name])
        else:
            if name in self._stated and (grid := grid_of(self._stated[name])) is not None:
                yield from (("quantized", str(grid)), ("path", "stated by the model"))
                return
            near = {name_of(each) for each in (node, *value.consumers()) if each is not None}
            rewrites = ", ".join(dict.fromkeys(rewrite.name for rewrite in self._rewrites if rewrite.node in near))
            after = [reader.outputs[0] for reader in readers(value)]
            fate = f"merges it into `{after[0].name}`" if len(after) == 1 else "has no need of it"
            yield "folded", f"`requant optimize` {fate}" + (f" ({rewrites})" if rewrites else "")
            if len(after) == 1:
                yield from self._story(after[0])

    def _grids(self, value: ir.Value) -> Iterator[tuple[str, str]]:
        own = produced_by(value, PAIR)
        pairs = [own] if own else [node for node in readers(value) if op_of(node) in (PAIR, QUANTIZE)]
        if own is None and (grid := grid_of(value)) is not None:
            yield from (("quantized", str(grid)), ("path", "stated by the model, which holds the quantized values"))
            return
        for pair in pairs:
            low, high = node_grid(pair).bounds
            yield "quantized", f"{node_grid(pair)} ({low:.4g} to {high:.4g})"
            for position, hop in enumerate(self._path(pair)):
                yield "" if position else "path", hop
        unrounded = [node for node in readers(value) if op_of(node) not in (PAIR, QUANTIZE)]
        if own is None and pairs and unrounded:
            yield "but", f"{unrounded[0].op_type} `{unrounded[0].name}` reads it unrounded"
        elif not pairs and is_constant(value):
            yield "not quantized", "it is a float constant; for a layer's weights, `--allow weights` rounds it"
        elif not pairs:
            yield from self._blockers(value, unrounded)

    def _path(self, pair: ir.Node) -> Iterator[str]:
        for _ in range(_MOST_HOPS):
            origin = origin_of(pair)
            via = f"{self._ops.get(origin.via, 'the node')} `{origin.via}`"
            if origin.how == "stated":
                yield f"stated by the model, at `{pair.name}`"
                return
            if origin.how not in ("forward", "backward"):
                yield _SOURCES.get(origin.how, origin.how).format(via=via)
                return
            yield f"{origin.how} through {via}" + (", within a step" if origin.approximate else "")
            source = self._values.get(origin.tensor) or self._stated.get(origin.tensor)
            if (earlier := produced_by(source, PAIR)) is None:
                yield f"from `{origin.tensor}`"
                return
            pair = earlier
        yield "and further"

    def _blockers(self, value: ir.Value, after: list[ir.Node]) -> Iterator[tuple[str, str]]:
        yield "not quantized", "no scale is stated, and none follows from the model"
        for position in range(_MOST_HOPS):
            unquantized, node = describe_unquantized(value), value.producer()
            yield (
                "" if position else "before",
                f"`{unquantized.blocked_by}`: {unquantized.reason}" if node else unquantized.reason,
            )
            if node is None or not rule_of(node).carries_grids:
                break
            sources = (v for _, v in rule_of(node).data_inputs(node) if is_float(v) and not is_constant(v))
            if (earlier := next((v for v in sources if grid_of(v) is None), None)) is None:
                break
            value = earlier
        for position, node in enumerate(after[:3]):
            reason = (
                "passes no scale back from its output" if rule_of(node).carries_grids else "needs the unrounded values"
            )
            yield "" if position else "after", f"`{node.name}`: {node.op_type} {reason}"
        yield "help", "`--samples FILE --allow calibrate` measures a scale, and `--scales FILE` gives one"
