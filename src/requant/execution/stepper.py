"""Run a model just far enough to hand out the tensors that are asked for."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from requant.execution.ort import load_reference
from requant.execution.segments import plan
from requant.execution.session import Feed, Loader, Session
from requant.graph.constants import array_of
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.graph.save import weight_bytes
from requant.grid import Array

_WHOLE_MODEL_LIMIT = 256 << 20
"""Bytes of weights."""


class Stepper:
    """`requests` names a tensor once for each time that it will be taken. It is dropped after the last."""

    def __init__(self, model: ir.Model, load: Loader, feeds: Sequence[Feed], requests: Iterable[str]) -> None:
        self._model, self._load, self._count = model, load, len(feeds)
        self._pending = Counter(requests)
        values = values_by_name(model)
        segments = plan(model, [values[name] for name in self._pending])
        self._held = {name: [feed[name] for feed in feeds] for name in feeds[0]}
        for name in self._pending:
            if (constant := array_of(values[name])) is not None:
                self._held[name] = [constant] * len(feeds)
        self._pending.update(name_of(value) for segment in segments for value in segment.inputs)
        self._segments = iter(segments)

    def take(self, name: str) -> list[Array]:
        """The tensor, for each feed."""
        while name not in self._held:
            self._advance()
        self._pending[name] -= 1
        return self._held[name] if self._pending[name] else self._held.pop(name)

    def _advance(self) -> None:
        segment = next(self._segments)
        outputs = segment.run(self._model, self._load, self._count, [self.take(name_of(v)) for v in segment.inputs])
        self._held.update(zip(map(name_of, segment.outputs), outputs, strict=True))


def reference_session(model: ir.Model) -> Session:
    """A large model runs in segments: whole, the runtime may dequantize every weight before it uses the first."""
    load, names = load_reference, [name_of(value) for value in model.graph.outputs]
    if weight_bytes(model) <= _WHOLE_MODEL_LIMIT:
        return load(model)

    def run(feed: Feed) -> list[Array]:
        stepper = Stepper(model, load, [feed], names)
        return [stepper.take(name)[0] for name in names]

    return run
