"""The parts of an output that have magnitudes of their own, as a detector's boxes and scores do."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.execution.session import Feed, run_all
from requant.execution.stepper import reference_session
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import is_constant, values_of
from requant.graph.edit import Edit
from requant.graph.lower import tidy
from requant.graph.nodes import is_float, name_of, op_of, operand, static_shape
from requant.grid import Array
from requant.ops import Kind, Trait, has_trait, rule_of
from requant.support.errors import RunError
from requant.verification.replay import Column

_MOST_PARTS = 64
_FAR_APART = 16.0
"""Constant factors with such a gap between them make two parts."""
_MOST_FACTORS = 8
"""More sizes than this were learnt, as a norm's gains are, and stand for no units."""


class Part(NamedTuple):
    name: str
    tensor: str
    """The tensor that it comes from."""


class Parts:
    """A copy of the model moves labels as the model moves values, and so tells each element's part."""

    def __init__(self, model: ir.Model, feeds: Sequence[Feed]) -> None:
        self.by_label: list[Part] = []
        self.labels: dict[int, Column] = {}
        """By the position of an output that has parts."""
        if not (joined := [at for at, value in enumerate(model.graph.outputs) if _has_parts(value)]):
            return
        self._edit = Edit(copy := model.clone())
        self._edit.expose([self._label(copy.graph.outputs[at]) for at in joined])
        tidy(copy)
        with contextlib.suppress(RunError):  # then each output is judged whole
            self.labels = dict(zip(joined, run_all(reference_session(copy), feeds), strict=True))

    def _label(self, value: ir.Value) -> ir.Value:
        node = value.producer()
        if node is None or not _has_parts(value) or len(self.by_label) > _MOST_PARTS:
            return self._filled(value, np.float32(self._new(value, name_of(value))))
        if not (sources := _sources(node)):
            large = _large_factors(node)
            assert large is not None
            labels = (self._new(value, f"{value.name} (the {size} factors)") for size in ("large", "small"))
            return self._filled(value, np.where(large, *labels).astype(np.float32))
        if rule_of(node).kind not in (Kind.MOVE, Kind.JOIN) and node.op_type != "ScatterND":
            return self._label(operand(node, sources[0]))
        inputs = [self._label(v) if at in sources and v else v for at, v in enumerate(node.inputs)]
        outputs = [ir.Value(name=self._edit.names.value("label")) for _ in node.outputs]
        node.prepend(ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=outputs))
        return outputs[node.outputs.index(value)]

    def _new(self, value: ir.Value, name: str) -> int:
        self.by_label.append(Part(name, name_of(value)))
        return len(self.by_label) - 1

    def _filled(self, like: ir.Value, labels: Array | np.generic) -> ir.Value:
        shape = static_shape(like)
        sizes = (
            self._edit.constant(np.array(shape, np.int64), "sizes")
            if shape is not None
            else self._edit.at().Shape(like)
        )
        output = ir.Value(name=self._edit.names.value("label"), type=ir.TensorType(ir.DataType.FLOAT))
        node = ir.node("Expand", [self._edit.constant(labels, "labels"), sizes], outputs=[output])
        self._edit.insert(node) if (maker := sizes.producer()) is None else maker.append(node)
        return output


def _has_parts(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and len(sources := _sources(node)) == 1:
        value = operand(node, sources[0])
    return node is not None and is_float(value) and (bool(sources) or _large_factors(node) is not None)


def _sources(node: ir.Node) -> list[int]:
    """The inputs whose elements keep their identity in the node's output."""
    op, rule = op_of(node), rule_of(node)
    if op == "ScatterND":
        return [0, 2]
    if op == "Concat" or (rule.kind == Kind.MOVE and not rule.literals):
        return [index for index, _ in rule.data_inputs(node)]
    varying = [at for at, value in enumerate(node.inputs) if value is not None and not is_constant(value)]
    one_to_one = op in RAW_OPS or op == "Cast" or has_trait(node, Trait.ELEMENTWISE)
    return varying if one_to_one and len(varying) == 1 and _large_factors(node) is None else []


def _large_factors(node: ir.Node) -> Array | None:
    factors = [values_of(value) for value in node.inputs] if op_of(node) in ("Mul", "Div") else []
    for array in (np.abs(each) for each in factors if each is not None and each.dtype.kind == "f"):
        sizes = np.unique(array[array > 0])
        if 1 < sizes.size <= _MOST_FACTORS and (gaps := sizes[1:] / sizes[:-1]).max() >= _FAR_APART:
            return np.asarray(array > sizes[gaps.argmax()])
    return None
