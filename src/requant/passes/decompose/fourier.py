"""Fourier transforms, as products with a matrix of sines and cosines."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of, values_of
from requant.graph.nodes import attribute, dims, operand, optional_operand
from requant.grid import Array
from requant.passes.decompose.expansion import Expansion, Recipe, Results

_LONGEST = 4096
"""The matrix grows with the square of the length."""


def _basis(length: int, parts: int, *, one_sided: bool, inverse: bool = False) -> Array:
    """By frequency, part of the result, part of the signal, and time. The parts are the real and the imaginary one."""
    turns = np.outer(np.arange(length // 2 + 1 if one_sided else length), np.arange(length)) % length / length
    waves = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    by_part = np.stack([waves, 1j * waves][:parts], 1)
    return np.stack([by_part.real, by_part.imag], 1)


def short_time_transform(node: ir.Node) -> Recipe | None:
    """A strided Conv, whose weights hold the window."""
    x, step, given = operand(node), array_of(node.inputs[1]), optional_operand(node, 2)
    shape, length, window = dims(x) or [], array_of(optional_operand(node, 3)), values_of(given)
    window = np.ones(length.item()) if given is None and length is not None else window
    parts = shape[2] if len(shape) == 3 else 1
    if step is None or window is None or window.size > _LONGEST or not shape or not parts or x.dtype is None:
        return None
    real = x.dtype.numpy()

    def spell(at: Expansion) -> Results:
        basis = _basis(window.size, parts, one_sided=bool(attribute(node, "onesided", 1))) * window
        signal = at.Transpose(x, perm=[0, 2, 1]) if len(shape) == 3 else at.Unsqueeze(x, [1])
        y = at.Conv(signal, basis.reshape(-1, parts, window.size).astype(real), strides=[step.item()])
        return [at.Reshape(at.Transpose(y, perm=[0, 2, 1]), [0, 0, len(basis), 2])]

    return spell


def transform(node: ir.Node, opset: int) -> Recipe | None:
    x, shape = operand(node), dims(operand(node))
    one_sided, inverse = (bool(attribute(node, name)) for name in ("onesided", "inverse"))
    given = [optional_operand(node, index) for index in (1, 2)]
    if not shape or x.dtype is None or (one_sided and inverse) or any(v and array_of(v) is None for v in given):
        return None
    wanted, stated = map(array_of, given)
    axis = (attribute(node, "axis", 1 if opset < 20 else -2) if stated is None else stated.item()) % len(shape)
    size, parts, real = shape[axis], shape[-1], x.dtype.numpy()
    if not size or not parts or (length := size if wanted is None else wanted.item()) > _LONGEST:
        return None

    def spell(at: Expansion) -> Results:
        basis, used = _basis(length, parts, one_sided=one_sided, inverse=inverse), min(size, length)
        order = [*(each for each in range(len(shape) - 1) if each != axis), axis, len(shape) - 1]
        others, matrix = [0] * (len(shape) - 2), basis[..., :used].transpose(3, 2, 0, 1).reshape(used * parts, -1)
        rows = at.Reshape(at.transposed(at.cut(x, axis, 0, used), order), [*others, used * parts])
        y = at.Reshape(at.MatMul(rows, matrix.astype(real)), [*others, len(basis), 2])
        return [at.transposed(y, np.argsort(order).tolist())]

    return spell
