"""Pair the states of a streaming model with the outputs that are fed back to them. `Roles` is the way to ask."""

import difflib
from collections import deque
from collections.abc import Collection, Container, Iterator, Mapping, Sequence

import onnx_ir as ir

from requant.decoders.attention import CONVERSIONS, is_product, moves_values
from requant.decoders.caches import recurrent_states
from requant.graph.interface import fed_inputs
from requant.graph.nodes import SIZE_OPS, bodies, dims, is_float, name_of, needs, op_of, operand
from requant.graph.shapes import DECLARED_SHAPE
from requant.ops import rule_of
from requant.support.errors import InputError, unknown_name

StateNames = Mapping[str, str]
"""From an input to the output that is fed back to it. An empty name says that the input is not a state."""
_PLACE, _DECLARED = "fed_by", "declared_state"
"""Keys of an input's `meta`: its output's index (None if it is not a state), and whether `--state` named it."""
_LAYER_LENGTH = 1000
"""A path through a layer counts as longer than any path without one."""


def declare_states(model: ir.Model, names: StateNames | None, *, skip_unknown: bool = False) -> None:
    """Note `--state` on the model's inputs, where its copies keep it."""
    inputs = {name_of(value): value for value in fed_inputs(model)}
    outputs = {name_of(value): place for place, value in enumerate(model.graph.outputs)}
    for taken, given in (names or {}).items():
        if skip_unknown and (taken not in inputs or given not in {"", *outputs}):
            continue
        if taken not in inputs:
            raise unknown_name("input", taken, inputs)
        if given and given not in outputs:
            raise unknown_name("output", given, outputs)
        if given and not _can_hold(state := inputs[taken], output := model.graph.outputs[outputs[given]]):
            sides = (f"`{value.name}` is {value.dtype}{value.shape or ''}" for value in (output, state))
            message = "the output {}, and cannot be fed back, as the input {}".format(*sides)
            raise InputError(message, "`--state INPUT=OUTPUT` names an input and an output of one type and shape")
        inputs[taken].meta.update({_PLACE: outputs.get(given), _DECLARED: bool(given)})
    if inputs and all(map(is_declared, inputs.values())):
        raise InputError("`--state` leaves the model no input for the frames", "give it only for what is fed back")


def is_declared(value: ir.Value) -> bool:
    return bool(value.meta.get(_DECLARED))


def fix_states(model: ir.Model, states: Mapping[ir.Value, int]) -> None:
    """Make these the states of the model and of its copies, however they are rewritten."""
    for value in fed_inputs(model):
        value.meta[_PLACE] = states.get(value)


def find_states(
    graph: ir.Graph, inputs: Sequence[ir.Value], others: Collection[ir.Value], activations: Container[ir.Value]
) -> dict[ir.Value, int]:
    """Each state, with the index of its output. `others` are the inputs and outputs that have another role."""
    found = {value: place for value in inputs if (place := value.meta.get(_PLACE)) is not None}
    free = [value for value in inputs if _PLACE not in value.meta]
    found |= {value: place for value, place in recurrent_states(graph, free).items() if place not in found.values()}
    data = [value for value in inputs if value not in others and value not in found]
    candidates = [value for value in data if value in free and is_float(value) and _has_fixed_size(value)]
    if len(data) < 2 or not any(_is_alike(value, output) for value in candidates for output in graph.outputs):
        return found
    distances = [_distances(output) for output in graph.outputs]
    pairs = [
        (distances[place][value], -_likeness(value, output), -order, place)
        for place, output in enumerate(graph.outputs)
        for order, value in enumerate(candidates if output not in others else ())
        if _is_alike(value, output) and value in distances[place] and _is_inner(graph, place, distances, activations)
    ]
    for *_, order, place in sorted(pairs):
        value = candidates[-order]
        frames = (each for each in data if each is not value and each not in found and each in distances[place])
        if value not in found and place not in found.values() and any(map(_carries_data, frames)):
            found[value] = place
    return found


def likely_output(graph: ir.Graph, value: ir.Value) -> ir.Value | None:
    """An output that could be fed back to this input, for advice where the graph does not show that it is."""
    fitting = (output for output in graph.outputs if _can_hold(value, output) and value in _distances(output))
    return max(fitting, key=lambda output: _likeness(value, output), default=None)


def state_loop(state: ir.Value, output: ir.Value) -> set[ir.Value]:
    """The tensors that carry a state from its input to its output with no layer in between. What rounding does to
    them stays in the state, and adds up from frame to frame."""
    before = [value for value, distance in _distances(output).items() if distance < _LAYER_LENGTH]
    loop, pending = {state, output}, [state]
    for value in pending:
        later = (each for node in value.consumers() if not is_product(node) for each in node.outputs)
        pending += (new := [each for each in later if each in before and each not in loop])
        loop.update(new)
    return loop


def _is_inner(
    graph: ir.Graph, place: int, distances: Sequence[Mapping[ir.Value, int]], activations: Container[ir.Value]
) -> bool:
    """Whether another output is computed from what this one holds. A state is such a value, and a cleaned frame, which
    also has the shape of an input, is not."""
    own = _held_values(graph.outputs[place], activations)
    made = {each for value in own if (node := value.producer()) for each in node.outputs if each in activations}
    return any(other.get(value) for at, other in enumerate(distances) if at != place for value in made)


def _held_values(output: ir.Value, activations: Container[ir.Value]) -> set[ir.Value]:
    """An output, and the values that are moved into it."""
    held, pending = {output}, [output]
    for value in pending:
        if (node := value.producer()) is None:
            continue
        sources = [each for each in _sources(value) if each in activations]
        # Exporters add a zero that is made of an unused input, so that the input stays.
        if moves_values(node) or op_of(node) == "If" or (op_of(node) == "Add" and len(sources) == 1):
            pending += (new := [each for each in sources if each not in held])
            held.update(new)
    return held


def _sources(value: ir.Value) -> Iterator[ir.Value]:
    """The values whose contents this one is computed from."""
    if (node := value.producer()) is None or op_of(node) in SIZE_OPS:
        return
    if op_of(node) == "If":
        yield from (body.outputs[value.index() or 0] for body in bodies(node))
    elif node.op_type in CONVERSIONS:
        yield operand(node)
    elif moves_values(node) and op_of(node) != "Gather":
        yield from (each for _, each in rule_of(node).data_inputs(node))
    else:
        yield from needs(node)


def _distances(output: ir.Value) -> dict[ir.Value, int]:
    """For all that an output is computed from, the length of the shortest path to it. Moves have no length."""
    found, pending = {output: 0}, deque([output])
    while pending:
        if (node := (value := pending.popleft()).producer()) is None:
            continue
        length = found[value] + (_LAYER_LENGTH if is_product(node) else not (moves_values(node) or op_of(node) == "If"))
        for source in _sources(value):
            if length < found.get(source, length + 1):
                found[source] = length
                pending.append(source)
    return found


def _carries_data(value: ir.Value) -> bool:
    """A scalar is a setting, such as a sample rate."""
    return value.dtype != ir.DataType.BOOL and dims(value) != []


def _has_fixed_size(value: ir.Value) -> bool:
    """One size of several may be symbolic, as a batch is."""
    return (sizes := dims(value)) is not None and sizes.count(None) < min(2, len(sizes))


def _is_alike(state: ir.Value, output: ir.Value) -> bool:
    return _sizes(output) is not None and _can_hold(state, output)


def _can_hold(state: ir.Value, output: ir.Value) -> bool:
    old, new = dims(state), _sizes(output)
    if None not in (state.dtype, output.dtype) and state.dtype != output.dtype:
        return False
    if old is None or new is None:
        return True
    return len(old) == len(new) and all(None in (a, b) or a == b for a, b in zip(old, new, strict=True))


def _sizes(output: ir.Value) -> list[int | None] | None:
    """The inferred sizes, or else those that the file declares."""
    shape = output.meta.get(DECLARED_SHAPE) if output.shape is None else output.shape
    return None if shape is None else [size if isinstance(size, int) and size >= 0 else None for size in shape]


def _likeness(state: ir.Value, output: ir.Value) -> float:
    return difflib.SequenceMatcher(None, name_of(state), name_of(output)).ratio()
