"""A decoder's KV cache: the outputs that a caller feeds back as inputs."""

import re

import onnx_ir as ir

from requant.graph.nodes import dims, is_float, name_of, op_of, operand, optional_operand

_AGE = re.compile(r"past_key_values?|past|present|new|updated|next|(?<![a-z])(in|out)(put)?(?![a-z])|[\W_]")
_PASSING = frozenset(
    {"Pair", "Quantize", "Dequantize", "QuantizeLinear", "DequantizeLinear", "Identity", "Cast", "Slice"}
)
_WRITING = frozenset({"ScatterND", "ScatterElements", "TensorScatter"})


def cache_places(graph: ir.Graph) -> dict[ir.Value, int]:
    """For each past, the place of its present among the outputs."""
    return {past: list(graph.outputs).index(present) for past, present in cache_pairs(graph)}


def cache_pairs(graph: ir.Graph) -> list[tuple[ir.Value, ir.Value]]:
    """Each past input with its present output. Exporters name them alike, as `past_key_values.0.key` and
    `present.0.key`. Under other names, the output is the input with new rows appended or written into it."""
    inputs = [value for value in graph.inputs if not value.is_initializer() and len(dims(value) or ()) >= 3]
    named = {_stem(value): value for value in inputs if re.search("past|cache", name_of(value).lower())}
    pairs: dict[ir.Value, ir.Value] = {}
    for present in graph.outputs:
        past = named.get(_stem(present)) or _extended(present)
        if past is not None and past in inputs and _can_be_fed(present, past):
            pairs.setdefault(past, present)
    return list(pairs.items())


def _stem(value: ir.Value) -> str:
    return _AGE.sub("", name_of(value).lower())


def _extended(present: ir.Value) -> ir.Value | None:
    """The input that grows or is written to. Two inputs that are merely joined are no cache."""
    node = _source(present).producer()
    if node is None or op_of(node) not in {"Concat", *_WRITING} or len(node.inputs) > 2 + (op_of(node) in _WRITING):
        return None
    past, rows = _source(operand(node)), optional_operand(node, 2 if op_of(node).startswith("Scatter") else 1)
    fresh = rows is not None and _source(rows).producer() is not None
    return past if fresh and is_float(past) and (op_of(node) in _WRITING or None in (dims(past) or ())[1:]) else None


def _source(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and op_of(node) in _PASSING:
        value = operand(node)
    return value


def _can_be_fed(present: ir.Value, past: ir.Value) -> bool:
    """Only the number of rows may differ."""
    new, old = dims(present), dims(past)
    if present.dtype not in (None, past.dtype) or new is None or old is None:
        return present.dtype in (None, past.dtype)
    return len(new) == len(old) and sum(None not in (a, b) and a != b for a, b in zip(new, old, strict=True)) <= 1
