"""Pair the outputs that a caller feeds back with their inputs. `Roles` is the way to ask."""

import difflib
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from requant.decoders.attention import CONVERSIONS, FUSED, is_attended, moves_values
from requant.graph.nodes import bodies, dims, is_float, name_of, op_of, operand, optional_operand, rank, readers
from requant.ops import Trait, has_trait

_WRITING = {"ScatterND": 2, "ScatterElements": 2, "TensorScatter": 1}
"""Ops that write rows into a tensor, and the input that holds those rows."""
_STATE_SLOTS = {1: 5, 2: 6}
"""For each final state among a recurrent op's outputs, the input that is its initial state."""


class Cache(NamedTuple):
    past: ir.Value
    place: int
    """Of its present among the outputs."""
    grows: bool
    """False for the keys and values of an encoder, which keep their length."""


def find_caches(graph: ir.Graph, inputs: Sequence[ir.Value], activations: Container[ir.Value]) -> list[Cache]:
    pasts = [value for value in inputs if (rank(value) or 0) >= 3]
    found: dict[ir.Value, Cache] = {}
    for place, present in enumerate(graph.outputs if pasts else ()):
        for past in _extended_inputs(present, activations):
            if past in pasts and can_be_fed(present, past):
                found.setdefault(past, Cache(past, place, True))
                break
    if found:
        unpaired = [past for past in pasts if past not in found and is_attended(past, activations)]
        found |= {cache.past: cache for cache in _constant_caches(graph, unpaired, found, activations)}
    return sorted(found.values(), key=lambda cache: cache.place)


def appending_nodes(past: ir.Value) -> list[ir.Node]:
    return [node for copy in _converted(past) for node in readers(copy) if op_of(node) == "Concat"]


def _extended_inputs(present: ir.Value, activations: Container[ir.Value]) -> Iterator[ir.Value]:
    """The tensors that this output continues: it is one of them with new rows, or it is those new rows alone."""
    for made in _in_any_branch(present):
        node = made.producer()
        if node is not None and (fused := FUSED.get(op_of(node))) is not None:
            slots = (at for at, output in fused.caches.items() if output == made.index())
            yield from (_source(past) for at in slots if (past := optional_operand(node, at)) is not None)
        elif node is not None and (join := _past_and_rows(node)) is not None:
            fixed_length = op_of(node) == "Concat" and None not in (dims(join[0]) or ())[1:]
            if (join[1].producer() is not None and not fixed_length) or is_attended(node.outputs[0], activations):
                yield join[0]
        for reader in (reader for copy in _converted(made) for reader in readers(copy)):
            if (join := _past_and_rows(reader)) and join[1] is made and is_attended(reader.outputs[0], activations):
                yield join[0]


def _past_and_rows(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """For a node that appends rows to a float tensor, or writes them into it."""
    op = op_of(node)
    if op not in _WRITING and (op != "Concat" or len(node.inputs) != 2):
        return None
    past, rows = _source(operand(node)), _source(operand(node, _WRITING.get(op, 1)))
    return (past, rows) if is_float(past) else None


def _constant_caches(
    graph: ir.Graph, pasts: list[ir.Value], growing: dict[ir.Value, Cache], activations: Container[ir.Value]
) -> Iterator[Cache]:
    """A merged decoder computes an encoder's keys in one branch, and takes them as an input in the other. No edge joins
    the two, so the most similar name chooses among the outputs that fit, and then their order."""
    taken = {cache.place for cache in growing.values()}
    free = {
        place: output
        for place, output in enumerate(graph.outputs)
        if place not in taken and any(is_attended(made, activations) for made in _in_any_branch(output))
    }
    for past in pasts:
        fitting = [place for place, output in free.items() if can_be_fed(output, past)]
        if fitting:
            place = max(fitting, key=lambda at: difflib.SequenceMatcher(None, name_of(past), name_of(free[at])).ratio())
            del free[place]
            yield Cache(past, place, False)


def recurrent_states(graph: ir.Graph, inputs: Sequence[ir.Value]) -> dict[ir.Value, int]:
    """Each input that is a recurrent layer's initial state, with the place of the output that is its final state."""
    found: dict[ir.Value, int] = {}
    for place, output in enumerate(graph.outputs):
        for made in _moved_sources(output):
            node, slot = made.producer(), _STATE_SLOTS.get(made.index() or 0)
            initial = optional_operand(node, slot) if node and slot and has_trait(node, Trait.RECURRENT) else None
            for source in _moved_sources(initial) if initial is not None else ():
                if source in inputs and can_be_fed(output, source):
                    found.setdefault(source, place)
    return found


def _moved_sources(value: ir.Value) -> Iterator[ir.Value]:
    for made in _in_any_branch(value):
        if (node := made.producer()) is not None and moves_values(node):
            sources = node.inputs if op_of(node) == "Concat" else node.inputs[:1]
            yield from (source for each in sources if each is not None for source in _moved_sources(each))
        else:
            yield made


def _in_any_branch(value: ir.Value) -> Iterator[ir.Value]:
    """Where a value comes from, in each branch of the Ifs that give it."""
    value = _source(value)
    if (node := value.producer()) is not None and op_of(node) == "If":
        for body in bodies(node):
            yield from _in_any_branch(body.outputs[value.index() or 0])
    else:
        yield value


def _source(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and (node.op_type in CONVERSIONS or op_of(node) == "Slice"):
        value = operand(node)
    return value


def _converted(value: ir.Value) -> list[ir.Value]:
    copies = [value]
    for copy in copies:
        copies += [node.outputs[0] for node in readers(copy) if node.op_type in CONVERSIONS]
    return copies


def can_be_fed(present: ir.Value, past: ir.Value) -> bool:
    """Only the number of rows may differ."""
    new, old = dims(present), dims(past)
    if present.dtype not in (None, past.dtype) or new is None or old is None:
        return present.dtype in (None, past.dtype)
    return len(new) == len(old) and sum(None not in (a, b) and a != b for a, b in zip(new, old, strict=True)) <= 1
