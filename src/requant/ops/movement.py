"""Ops that move values about without computing with them."""

from dataclasses import replace
from functools import reduce

import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import attribute, optional_operand
from requant.grid import Interval
from requant.ops import dimensions
from requant.ops.intervals import Operands, average
from requant.ops.rule import Kind, Rule, Scaling, Table, Trait, rows


def _any_input(node: ir.Node, inputs: Operands) -> Interval:
    return reduce(Interval.hull, inputs)


def _input_or_fill(node: ir.Node, inputs: Operands) -> Interval:
    literals = _PAD.literal_values(node) if node.op_type == "Pad" else []
    if literals is None:
        return Interval()
    fill = literals[0] if literals else 0.0
    return inputs[0].hull(Interval(fill, fill))


def _is_inference(node: ir.Node) -> bool:
    training = optional_operand(node, 2)
    return training is None or ((mode := array_of(training)) is not None and not mode.any())


def _is_nearest(node: ir.Node) -> bool:
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return attribute(node, "mode", "nearest") == "nearest" and not crops


def _overwrites(node: ir.Node) -> bool:
    return bool(attribute(node, "reduction", "none") == "none")


MOVE = Rule(Kind.MOVE, Scaling.LINEAR, gain=1, image=_any_input, preimage=lambda node, window: window)
JOIN = replace(MOVE, kind=Kind.JOIN, data=None)
_PAD = replace(MOVE, links=dimensions.pad, literals=(2,), image=_input_or_fill)
_NEAREST = replace(MOVE, links=dimensions.resize, when=_is_nearest, condition="nearest, without cropping")
_INTERPOLATION = Rule(
    Kind.SUM,
    Scaling.LINEAR,
    when=lambda node: not attribute(node, "extrapolation_value"),
    condition="interpolating",
    image=average,
)

TABLE: Table = {
    **rows("Identity", replace(MOVE, links=dimensions.broadcast), traits=Trait.ELEMENTWISE),
    **rows("Expand", replace(MOVE, links=dimensions.broadcast), traits=Trait.FOLDABLE),
    **rows("Dropout", replace(MOVE, links=dimensions.broadcast, when=_is_inference, condition="not training")),
    **rows("Reshape Flatten", replace(MOVE, links=dimensions.reshape), traits=Trait.FOLDABLE),
    **rows("Squeeze Unsqueeze", replace(MOVE, links=dimensions.squeeze), traits=Trait.FOLDABLE),
    **rows("Transpose", replace(MOVE, links=dimensions.transpose), traits=Trait.FOLDABLE),
    **rows("Tile", replace(MOVE, links=dimensions.tile), traits=Trait.FOLDABLE),
    **rows("Slice", replace(MOVE, links=dimensions.slice_), traits=Trait.FOLDABLE),
    **rows("Split", replace(MOVE, links=dimensions.concat), traits=Trait.FOLDABLE),
    **rows("Gather", replace(MOVE, links=dimensions.gather), traits=Trait.FOLDABLE),
    **rows("GatherElements", replace(MOVE, links=dimensions.gather_elements)),
    **rows("GatherND", replace(MOVE, links=dimensions.gather_nd)),
    **rows("Compress ReverseSequence", MOVE),
    **rows("DepthToSpace SpaceToDepth", replace(MOVE, links=dimensions.depth_and_space), traits=Trait.IMAGE),
    **rows("Resize", _NEAREST, _INTERPOLATION),
    **rows("Pad", _PAD, traits=Trait.FILLS),
    **rows(
        "Trilu", replace(MOVE, links=dimensions.broadcast, image=_input_or_fill), traits=Trait.FILLS | Trait.FOLDABLE
    ),
    **rows("OneHot", replace(MOVE, data=(2,))),
    **rows("Concat", replace(JOIN, links=dimensions.concat), traits=Trait.FOLDABLE),
    **rows("Where", replace(JOIN, data=(1, 2), links=dimensions.broadcast), traits=Trait.FOLDABLE),
    **rows("ScatterElements ScatterND", replace(JOIN, data=(0, 2), when=_overwrites, condition="no reduction")),
}
