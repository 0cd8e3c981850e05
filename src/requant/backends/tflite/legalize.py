"""Make a program one that the format and its consumer take."""

from dataclasses import replace

import numpy as np

from requant.backends.tflite.substitutes import substitute_operators
from requant.backends.tflite.ties import round_ties_to_even
from requant.program.builder import Builder
from requant.program.ir import FLOAT, Operator, Tensor
from requant.program.lower.translation import Translation
from requant.program.lower.windows import Slide, is_same_or_none
from requant.program.ops import Conv, Kind, Pool
from requant.program.substitute import substituted

_LONGEST_PADDED_STRIDE = 3
"""On an Ethos-U."""


def legalize(t: Translation) -> None:
    operators, t.program.operators = t.program.operators, []
    padded = [substituted(t, each, _padded_apart) if isinstance(each.op, Conv | Pool) else None for each in operators]
    t.program.operators = [new for old, others in zip(operators, padded, strict=True) for new in others or [old]]
    round_ties_to_even(t)
    if t.capabilities.integer_only:
        substitute_operators(t)


def _padded_apart(t: Builder, operator: Operator) -> Tensor | None:
    """Kernels pad in two ways only, so any other padding becomes an operator of its own."""
    op, x, y = operator.op, operator.inputs[0], operator.outputs[0]
    assert isinstance(op, Conv | Pool)
    window, t.hint = op.window, operator.hint
    if window.pads is None or not np.any(window.pads) or op.kind == Kind.AVERAGE_POOL:
        return None
    kernel = op.size if isinstance(op, Pool) else t.fixed(operator.inputs[1].shape[1:3])
    fill = 0.0 if isinstance(op, Conv) else _lowest(x)
    if t.capabilities.for_npu and max(window.strides) > _LONGEST_PADDED_STRIDE:
        # Vela would merge a PAD into the window, and then crash.
        for axis, widths in enumerate(window.pads, 1):
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
            front, back = (t.like(np.full(t.fixed(shape), fill), x) for shape in shapes)
            x = t.concat([part for part in (front, x, back) if part.shape[axis]], axis)
    elif is_same_or_none(
        list(map(Slide, x.shape[1:3], y.shape[1:3], kernel, window.strides, window.dilations, window.pads))
    ):
        return None
    else:
        x = t.pad(x, [(0, 0), *window.pads, (0, 0)], fill)
    unpadded = replace(op, window=window._replace(pads=((0, 0), (0, 0))))
    return t.add(unpadded, [x, *operator.inputs[1:]], y.shape, y.grid or y.dtype)


def _lowest(x: Tensor) -> float:
    return float(np.iinfo(x.dtype).min if x.grid is None and not x.is_float else np.finfo(FLOAT).min)
