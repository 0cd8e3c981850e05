"""Write a spelled-out RMSNorm as the NPU's one op.

Squares need twice the bits of what is squared, so no grid holds the steps between. The kernel keeps them wide."""

import math

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant, scalar_of, stored_of, values_of
from requant.graph.editor import GridChange
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import attribute, op_of, operand, sole_reader, static_shape
from requant.ops.geometry import reduced_axes
from requant.ops.patterns import DecomposedNorm, decomposed_norms
from requant.passes.job import Job

_MOST_AXES = 4


def fuse_norms(job: Job) -> None:
    for norm in filter(_fits, decomposed_norms(job.model)):
        if not norm.whole or (edit := job.editor.bounded("fuse-norm", norm.final, "RMSNormalization")) is None:
            continue
        shape, last = static_shape(norm.source), norm.final
        assert shape is not None and norm.source.dtype is not None
        # A sum of squares, or any multiple of their mean, leaves a factor.
        means = norm.weight * shape[-1]
        factor = 1.0 if math.isclose(means, 1) else means**-0.5
        gain: ir.Value | np.ndarray = np.full(shape[-1], factor, norm.source.dtype.numpy())
        if (product := sole_reader(last.outputs[0], "Mul")) is not None:
            other = operand(product, int(product.inputs[0] is last.outputs[0]))
            row = is_constant(other) and (static_shape(other) or ())[-1:] == shape[-1:]
            if row and static_shape(other) == shape[-1:] and factor == 1:
                gain, last = other, product
            elif row and stored_of(other) is None and static_shape(product.outputs[0]) == shape:
                values = np.asarray(values_of(other))
                gain, last = (gain * values.ravel(), product) if values.size == shape[-1] else (gain, last)
        build = edit.at(last, like=last.outputs[0])
        edit.rebuild(last, build.RMSNormalization(norm.source, gain, axis=-1, epsilon=norm.epsilon * factor**2))


def unround_statistics(job: Job) -> None:
    """Drop the pairs that a quantizer put on the steps of a norm, so that it can be fused."""
    for norm in filter(_fits, decomposed_norms(job.model)):
        for node, _ in norm.statistics:
            while (pair := sole_reader(node.outputs[0], PAIR)) is not None:
                detail = GridChange(node_grid(pair), wording="{}, so that the norm is one op")
                if (edit := job.editor.lossy("regrid", pair, detail, allow="regrid")) is None:
                    break
                edit.replace(pair.outputs[0], node.outputs[0])


def _fits(norm: DecomposedNorm) -> bool:
    """Whether it is the whole formula along the last axis, pairs aside."""
    shape, (reduce, _) = static_shape(norm.source), norm.statistics[1]
    if not shape or len(shape) > _MOST_AXES or static_shape(norm.final.outputs[0]) != shape:
        return False
    along_rows = [axis % len(shape) for axis in reduced_axes(reduce) or ()] == [len(shape) - 1]
    complete = norm.final is not norm.statistics[-1][0] and not any(_is_floor(*step) for step in norm.statistics)
    return along_rows and complete and bool(attribute(reduce, "keepdims", 1)) and norm.source.dtype == ir.DataType.FLOAT


def _is_floor(node: ir.Node, degree: int) -> bool:
    """Anything but an epsilon under the root that keeps the divisor from zero."""
    if op_of(node) != "Add":
        return op_of(node) in ("Max", "Clip")
    return degree != 2 or not any(number is not None and number >= 0 for number in map(scalar_of, node.inputs))
