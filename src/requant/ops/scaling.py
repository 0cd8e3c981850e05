"""Ops that compute y = a*x + b with constant a and b, each a scalar or a vector along one axis."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant, values_of
from requant.graph.nodes import attribute, dims, is_float, op_of, operand, rank
from requant.grid import Array, Interval
from requant.ops import arithmetic, dimensions
from requant.ops.intervals import Operands
from requant.ops.rule import Kind, Rule, Table


@dataclass(frozen=True)
class Affine:
    source: int
    """The index of x among the node's inputs."""
    factor: Array
    offset: Array
    axis: int | None = None

    @property
    def exact(self) -> bool:
        """Whether it only flips signs and shifts exponents, and so rounds nothing."""
        return not self.offset.any() and bool((np.abs(np.frexp(self.factor)[0]) == 0.5).all())

    def apply(self, span: Interval) -> Interval:
        with np.errstate(invalid="ignore"):
            ends = np.array([np.where(self.factor == 0, 0, end * self.factor) + self.offset for end in span])
        return Interval(float(ends.min()), float(ends.max()))

    def inverse(self) -> Affine | None:
        return replace(self, factor=1 / self.factor, offset=-self.offset / self.factor) if self.factor.all() else None


def affine_of(node: ir.Node) -> Affine | None:
    """The node as a scale op that keeps its input's shape, if it is one."""
    op = op_of(node)
    if op not in TABLE or not is_float(node.outputs[0]):
        return None
    if op == "Neg":
        return Affine(0, np.array(-1.0), np.array(0.0))
    with np.errstate(all="ignore"):
        affine = _batch_norm(node) if op == "BatchNormalization" else _with_constant(node)
    return affine if affine and np.isfinite(affine.factor).all() and np.isfinite(affine.offset).all() else None


def _batch_norm(node: ir.Node) -> Affine | None:
    arrays = [values_of(value) for value in node.inputs[1:]]
    if len(node.outputs) > 1 or attribute(node, "training_mode") or any(array is None for array in arrays):
        return None
    gamma, beta, mean, variance = (np.asarray(array, np.float64) for array in arrays)
    factor = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return Affine(0, factor, beta - mean * factor, 1)


def _with_constant(node: ir.Node) -> Affine | None:
    constant_at = [index for index in (0, 1) if is_constant(node.inputs[index])]
    if len(constant_at) != 1 or (node.op_type == "Div" and constant_at == [0]):
        return None
    source = 1 - constant_at[0]
    shape, sizes = dims(operand(node, 1 - source)), dims(operand(node, source))
    if shape is None or len(shape) > (rank(operand(node, source)) or 0):
        return None
    varying = [axis - len(shape) for axis, size in enumerate(shape) if size != 1]
    if len(varying) > 1 or (varying and (sizes is None or sizes[varying[0]] != shape[varying[0]])):
        return None
    constant = np.asarray(values_of(node.inputs[1 - source]), np.float64).reshape(-1 if varying else ())
    ones, zeros = np.ones_like(constant), np.zeros_like(constant)
    factor, offset = {
        "Mul": (constant, zeros),
        "Div": (ones / constant, zeros),
        "Add": (ones, constant),
        "Sub": (-ones, constant) if source else (ones, -constant),
    }[node.op_type]
    return Affine(source, np.asarray(factor), np.asarray(offset), len(sizes or ()) + varying[0] if varying else None)


def _image(node: ir.Node, inputs: Operands) -> Interval:
    affine = affine_of(node)
    return Interval() if affine is None else affine.apply(inputs[affine.source])


def _preimage(node: ir.Node, window: Interval) -> Interval:
    inverse = affine.inverse() if (affine := affine_of(node)) else None
    return Interval() if inverse is None else inverse.apply(window)


def _rows(general: Rule) -> tuple[Rule, ...]:
    scale = replace(general, kind=Kind.SCALE, links=dimensions.broadcast, image=_image, preimage=_preimage)
    return replace(scale, when=lambda node: affine_of(node) is not None, condition="one varying input"), general


TABLE: Table = {op: _rows(rule) for op, (rule,) in arithmetic.WITHOUT_CONSTANTS.items()}


SCALE_OPS = tuple(TABLE)
