"""What each input of a model is for: tokens, a mask, positions, lengths, a cache or another fed-back state.

A role follows from what the graph does with the input, so renaming an input changes nothing. A name counts only where
the graph gives no evidence. The model may be lifted or not.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from requant.decoders.attention import FUSED, factors_of, is_product, keys_of
from requant.decoders.caches import Cache, find_caches
from requant.decoders.input_uses import Use, Uses, uses_of
from requant.decoders.states import find_states
from requant.graph.interface import fed_inputs
from requant.graph.nodes import SIZE_OPS, is_float, name_of, needs, nodes_of, op_of, rank

WIDE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_MOST_TOKEN_TYPES = 4
"""A table with more rows than this, beside that of the tokens, has one for each position."""


class TokenInputs(NamedTuple):
    """The names of the inputs that a metric needs."""

    ids: str = ""
    mask: str = ""


class Roles:
    """The roles of a model's inputs. Each is found when it is first asked for, and holds only until the graph is
    changed."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._inputs = model, fed_inputs(model)
        self._known: dict[ir.Value, Uses] = {}

    @cached_property
    def caches(self) -> list[Cache]:
        """The keys and values that a decoder takes as its past, and gives as its present."""
        return find_caches(self._model.graph, self._inputs, self._activations) if len(self._inputs) > 1 else []

    @cached_property
    def states(self) -> dict[ir.Value, int]:
        """What a streaming model carries from frame to frame, each with the place of the output that is fed back."""
        if len(self._inputs) < 2:
            return {}
        taken = {*(cache.past for cache in self.caches), *(self._model.graph.outputs[x.place] for x in self.caches)}
        taken |= {*self.additive_masks, *self.binary_masks, *self.counts}
        return find_states(self._model.graph, self._inputs, taken, self._activations)

    @cached_property
    def tokens(self) -> ir.Value | None:
        """The ids that pick from the largest table. With no table, the embeddings that a cache is computed from."""
        ids = [x for x in self._integers if self._uses(x).has(Use.LOOKUP) and (rank(x) or 2) > 1]
        if ids:
            own = [value for value in ids if len(ids) > 1 and self._has_rows_in_output(value)]
            return max(own or ids, key=lambda value: self._uses(value).table)
        taken = {*(cache.past for cache in self.caches), *self.additive_masks}
        presents = [self._model.graph.outputs[cache.place] for cache in self.caches if cache.grows]
        floats = [value for value in self._inputs if is_float(value) and value not in taken and (rank(value) or 0) > 1]
        return next((value for value in floats if presents and self._reached_from([value]).issuperset(presents)), None)

    @cached_property
    def additive_masks(self) -> list[ir.Value]:
        """Floats that are added to attention scores: near 0 where a slot is seen, and very negative where it is not."""
        floats = filter(is_float, self._inputs) if len(self._inputs) > 1 and self._has_attention else ()
        return [value for value in floats if self._uses(value).kinds == Use.BIAS]

    @cached_property
    def binary_masks(self) -> list[ir.Value]:
        """Ones where attention sees a slot, and zeros where it does not."""
        others = Use.LOOKUP | Use.POSITION | Use.BOUND | Use.FEATURE | Use.BIAS
        inputs = self._inputs if len(self._inputs) > 1 and self._has_attention else ()
        return [value for value in inputs if self._uses(value).has(Use.GATE) and not self._uses(value).has(others)]

    @cached_property
    def token_masks(self) -> list[ir.Value]:
        """The masks of the model's own tokens. One that hides the padding of an encoder's output is not among them."""
        own = self._reached_from([self.tokens]) if self.tokens else set()

        def is_own(mask: ir.Value) -> bool:
            keys = self._uses(mask).keys
            return not keys or not own or not own.isdisjoint(keys)

        gating = [*self.additive_masks, *self.binary_masks]
        counted = [value for value in self.pooling_masks if value not in gating]
        return [value for value in self._inputs if (value in gating and is_own(value)) or value in counted]

    @cached_property
    def pooling_masks(self) -> list[ir.Value]:
        """Integers for each token that are summed to a count, or that weigh the tokens in a mean."""
        others = Use.LOOKUP | Use.POSITION | Use.FEATURE
        summed = (x for x in self._integers if self._uses(x).has(Use.TOTAL) and not self._uses(x).has(others))
        return [x for x in summed if (rank(x) or 0) > 1 and (self._has_attention or self._uses(x).has(Use.WEIGHT))]

    @cached_property
    def positions(self) -> list[ir.Value]:
        """Integers that become rotary angles, place rows in a cache, or pick from a table of positions."""

        def is_position(value: ir.Value) -> bool:
            uses = self._uses(value)
            if uses.has(Use.POSITION) or not self._has_attention or value is self.tokens:
                return uses.has(Use.POSITION)
            return uses.table[1] > _MOST_TOKEN_TYPES or (uses.has(Use.BOUND) and self._has_one_for_each_token(value))

        return list(filter(is_position, self._integers))

    @cached_property
    def lengths(self) -> list[ir.Value]:
        """Integers, one for each row of a batch, that say how much of a sequence is real."""
        bounds = (x for x in self._integers if self._uses(x).has(Use.BOUND) and not self._uses(x).has(Use.LOOKUP))
        return [value for value in bounds if rank(value) in (0, 1)]

    @cached_property
    def counts(self) -> list[ir.Value]:
        """All the integers that may grow beyond anything that samples show."""
        divisors = [x for x in self._integers if self._uses(x).has(Use.DIVISOR) and not self._uses(x).has(Use.FEATURE)]
        return [*self.positions, *self.lengths, *self.pooling_masks, *divisors]

    @cached_property
    def cache_flags(self) -> list[ir.Value]:
        """Booleans that are true when there is a past, as Optimum's `use_cache_branch` is."""
        pasts = {cache.past for cache in self.caches}
        flags = [value for value in self._inputs if value.dtype == ir.DataType.BOOL]
        return [x for x in flags if any(op_of(n) == "If" and not pasts.isdisjoint(needs(n)) for n in x.consumers())]

    @cached_property
    def token_inputs(self) -> TokenInputs:
        """A .tflite file's graph is not read, and an input may go unused. Then only the names are left to go by."""
        mask = next((value for value in self.token_masks if value not in self.additive_masks), None)
        weights = (x for x in self._integers if self._uses(x).kinds == Use.WEIGHT and (rank(x) or 0) > 1)
        unused = [name_of(value) for value in self._integers if not value.uses()]
        ids = [name for name in unused if not re.search("mask|position|type|segment", name.lower())]
        masks = [name for name in unused if "mask" in name.lower()]
        return TokenInputs(_first(self.tokens, ids[-1:]), _first(mask or next(weights, None), masks))

    def _has_rows_in_output(self, ids: ir.Value) -> bool:
        """Whether they reach the first output around attention. An encoder's reach a decoder only through it."""
        reached = {ids}
        for node in nodes_of(self._model):
            attends = is_product(node) and self._activations.issuperset(factors_of(node))
            if not (attends or op_of(node) in (*SIZE_OPS, *FUSED) or reached.isdisjoint(needs(node))):
                reached.update(node.outputs)
        return not reached.isdisjoint(self._model.graph.outputs[:1])

    def _has_one_for_each_token(self, value: ir.Value) -> bool:
        if self.tokens is None or not self.tokens.shape or not value.shape or not self.caches:
            return False
        return bool(value.shape[-1] == self.tokens.shape[1])

    def _uses(self, value: ir.Value) -> Uses:
        if value not in self._known:
            self._known[value] = uses_of(value, self._activations)
        return self._known[value]

    @cached_property
    def _integers(self) -> list[ir.Value]:
        return [value for value in self._inputs if value.dtype in WIDE_INTEGERS]

    @cached_property
    def _has_attention(self) -> bool:
        nodes = nodes_of(self._model, "Softmax", "com.microsoft.QLinearSoftmax", *FUSED)
        return any(op_of(node) in FUSED or keys_of(node, self._activations) for node in nodes)

    @cached_property
    def _activations(self) -> set[ir.Value]:
        """What follows from float inputs, or from the rows that an input picks from a table."""
        varying = self._reached_from(self._inputs)
        lookups = nodes_of(self._model, "Gather", "com.microsoft.GatherBlockQuantized")
        rows = [node.outputs[0] for node in lookups if node.inputs[0] not in varying and node.inputs[1] in varying]
        sums = [node.outputs[0] for node in nodes_of(self._model) if is_product(node) or node.domain == "com.microsoft"]
        data = (value for value in self._inputs if value.dtype not in (*WIDE_INTEGERS, ir.DataType.BOOL))
        return self._reached_from([*data, *rows, *(value for value in sums if value in varying)])

    def _reached_from(self, sources: Iterable[ir.Value]) -> set[ir.Value]:
        """These values, and all that are computed from their contents."""
        reached = set(sources)
        for node in nodes_of(self._model):
            if op_of(node) not in SIZE_OPS and not reached.isdisjoint(needs(node)):
                reached.update(node.outputs)
        return reached


def _first(proved: ir.Value | None, named: list[str]) -> str:
    return name_of(proved) if proved is not None else "".join(named[:1])
