"""Round as ONNX does, on kernels that round twice and take ties away from zero.

Where scales are powers of two, many results lie halfway between two codes. ONNX takes the even code. TFLite Micro's
kernels take the other one half of the time, and that bias adds up from layer to layer. LiteRT's layers round
as ONNX does, so there only the other operators are rewritten, and only where they write a coarse grid.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from requant.analysis.downstream_tolerance import is_coarse, meets_coarse_grid
from requant.backends.tflite.dialect import Dialect
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import op_of
from requant.grid import INT8, INT16, INT32, Array, Grid
from requant.program.builder import Builder
from requant.program.ir import Operator, Tensor
from requant.program.lower.translation import Translation
from requant.program.ops import LAYERS, Kind, LeakyRelu, MatMul, Pool, Reduce
from requant.program.substitute import substituted
from requant.record import Finding

_LONGEST_PERIOD = 8192
"""A layer's ties matter if at least one sum in this many falls on one."""
_LARGEST_FACTOR = 256
_SHIFT = 128
"""In codes. It gives half of any 8-bit result one sign."""
_FINER = 128
"""16 bits hold any 8-bit tensor at a step that is this many times finer."""
_NUDGE = 1 + 2**-9
"""A step this much larger turns a tie toward zero, and moves no other multiple of 1/128."""


def round_ties_to_even(t: Translation) -> None:
    everywhere = t.job.target.ties == "away"
    if not everywhere and not (isinstance(t.capabilities, Dialect) and t.capabilities.lifts_ties):
        return
    nodes, operators, rewritten = {node.name: node for node in t.job.model.graph}, [], set()
    for operator in t.program.operators[:]:
        node = nodes.get(operator.node)
        wanted = node is not None and (everywhere or (operator.kind not in LAYERS and _is_coarse(node)))
        rewrite = _rewrite_for(t, operator) if wanted else None
        operators += (rewrite and substituted(t, operator, rewrite)) or [operator]
        if rewrite and operator.node not in rewritten:
            rewritten.add(operator.node)
            t.job.editor.exact("ties-to-even", nodes[operator.node])
    t.program.operators = operators
    if rewritten and everywhere:
        message = f"{len(rewritten)} nodes with power-of-two scales now round as ONNX does, and their layers run twice"
        remedy = 'to keep the speed instead, use a target file that `extends` this target and sets `ties = "even"`'
        t.job.editor.find(Finding("tie-rounding", "note", message, help=remedy))


def _is_coarse(node: ir.Node) -> bool:
    if op_of(node) == PAIR:
        return is_coarse(node_grid(node))
    return meets_coarse_grid(node.outputs[0])


def _rewrite_for(t: Translation, operator: Operator) -> Callable[[Builder, Operator], Tensor] | None:
    """Other scales than powers of two leave float error in the reference, so that it has no ties to match."""
    result = operator.outputs[0].grid
    if result is None or result.storage != INT8 or not _is_power_of_two(result.step):
        return None
    if operator.kind in LAYERS:
        period = _period(operator)
        common = _is_power_of_two(period) & (period >= 2) & (period <= _LONGEST_PERIOD)
        # The shifted bias must leave the accumulator room for the products.
        fits = (np.abs(operator.inputs[2].data) + 4 * _SHIFT * period).max() < INT32.highest / 2
        if common.any() and period.min() >= 1 and fits:
            return _in_halves
        return _rounded_once if INT16 in t.storages and _has_short_multiplier(operator) else None
    spacings = _spacings(operator) / result.step
    common = (spacings % 1 != 0) & (spacings * _FINER % 1 == 0)
    return _through_16_bits if common.any() and spacings.max() < _FINER and INT16 in t.storages else None


def _is_power_of_two(numbers: Array | float) -> Array:
    return np.asarray(np.frexp(numbers)[0] == 0.5)


def _grid(x: Tensor) -> Grid:
    assert x.grid is not None
    return x.grid


def _period(layer: Operator) -> Array:
    """For each channel, the counts of the accumulator in one step of the output."""
    return np.asarray(_grid(layer.outputs[0]).step / _grid(layer.inputs[2]).scale.astype(np.float64))


def _in_halves(t: Builder, layer: Operator) -> Tensor:
    """With P counts to a step, even(x / P) = floor((x + 3P/2 - 1) / 2P) + floor((x + P/2) / 2P).

    Each term is the layer at half its gain. The kernel is a floor only among sums of one sign, so the bias moves
    one term below zero and the other above it. The zero points hold those shifts, and the ADD cancels them.
    """
    weight, bias, result, period = layer.inputs[1], layer.inputs[2], layer.outputs[0], _period(layer)
    halved = replace(weight, grid=_grid(weight).times(0.5))
    terms = []
    for side, offset, zero in ((-1, np.ceil(1.5 * period) - 1, INT8.highest), (1, period // 2, INT8.lowest)):
        # The kernel adds half a step. Its second rounding adds a count away from zero, unless it has no bits to drop.
        added = period + side * (period > 1)
        counts = bias.data + np.rint(offset - added + side * _SHIFT * 2 * period)
        shifted = t.constant(counts.astype(bias.dtype), _grid(bias).times(0.5), "bias")
        inputs = [halved if x is weight else shifted if x is bias else x for x in layer.inputs]
        terms.append(t.add(layer.op, inputs, result.shape, _grid(result).but(zero_point=zero)))
    return t.binary(Kind.ADD, terms[0], terms[1], result.grid)


def _has_short_multiplier(layer: Operator) -> bool:
    """Whether a convolution's scales are powers of two but for a factor of a few bits, such as a leaky slope of 13/128.
    CMSIS-NN has no groups at 16 bits."""
    source, weight, period = layer.inputs[0], layer.inputs[1], _period(layer)
    if layer.kind not in (Kind.CONV, Kind.DEPTHWISE_CONV) or source.shape[-1] != weight.shape[-1]:
        return False
    digits = np.frexp(1 / period)[0] * _LARGEST_FACTOR
    short = np.isclose(digits, np.rint(digits), 1e-9, 0) & ~_is_power_of_two(period)
    return bool(_is_power_of_two(_grid(source).step) and short.all() and period.min() <= _LONGEST_PERIOD)


def _rounded_once(t: Builder, layer: Operator) -> Tensor:
    """Such a layer has few ties, but the 8-bit kernel's first rounding moves sums that lie near one. The 16-bit kernel
    rounds once."""
    (source, weight, bias), result = layer.inputs, layer.outputs[0]
    wide = t.on_grid(source, Grid.of(INT16, _grid(source).step))
    inputs = [wide, weight, t.constant(np.asarray(bias.data, np.int64), bias.grid, "bias")]
    sums = t.add(layer.op, inputs, result.shape, Grid.of(INT16, _grid(result).step))
    return t.unary(Kind.QUANTIZE, sums, result.grid)


def _spacings(operator: Operator) -> Array:
    """The distances between the values that an operator other than a layer computes, before it rounds them."""
    steps = [x.grid.step for x in operator.inputs if x.grid is not None]
    if not steps or not _is_power_of_two(np.array(steps)).all():
        return np.zeros(0)
    match operator.op:
        case Kind.ADD | Kind.SUB | Kind.QUANTIZE:
            return np.array(steps)
        case Kind.MUL | MatMul():
            return np.array([math.prod(steps)])
        case LeakyRelu(slope):
            return np.array([steps[0], steps[0] * slope])
        case Pool(Kind.AVERAGE_POOL, _, size):
            count = math.prod(size)
        case Reduce(Kind.MEAN, axes):
            count = math.prod(int(operator.inputs[0].shape[axis]) for axis in axes)
        case _:
            return np.zeros(0)
    return np.array([steps[0] / count])


def _through_16_bits(t: Builder, operator: Operator) -> Tensor:
    """Compute the result in 16 bits, take the nearest even code, and add the remainder with its ties rounded to 0."""
    result, step = operator.outputs[0], _grid(operator.outputs[0]).step
    if operator.kind == Kind.QUANTIZE:
        exact = t.on_grid(operator.inputs[0], Grid.of(INT16, step / _FINER))
    else:
        inputs = [t.on_grid(x, Grid.of(INT16, x.grid.step / _FINER)) if x.grid else x for x in operator.inputs]
        exact = t.add(operator.op, inputs, result.shape, Grid.of(INT16, step / _FINER))
    even = t.unary(Kind.QUANTIZE, exact, Grid.of(INT16, 2 * step))
    remainder = t.binary(Kind.SUB, exact, even, Grid.of(INT16, step * _NUDGE))
    return t.unary(Kind.QUANTIZE, t.binary(Kind.ADD, even, remainder, Grid.of(INT16, step)), result.grid)
