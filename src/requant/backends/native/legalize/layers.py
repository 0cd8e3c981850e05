"""Layers in the form that the kernels take: they write floats, and their sums provably fit."""

from dataclasses import replace

import numpy as np

from requant.backends.native.legalize.elementwise import broadcast
from requant.backends.native.legalize.moves import SHUFFLES
from requant.grid import INT8, INT32, UINT16, Array
from requant.program.builder import Builder
from requant.program.ir import FLOAT, Operator, Program, Tensor
from requant.program.ops import LAYERS, Conv, Kind, MatMul, Pad, TransposedConv, Window
from requant.program.sizes import Formula, NeedsFixedSize, ceil_div, is_fixed, typical
from requant.program.substitute import Substitute, op_as

_LONGEST_PRODUCT = INT32.highest // 255**2
_MOST_ROWS = 127
"""That a window can reach down in an image of free width. See NOMINAL_ROW_BITS in c/tuned/conv.c."""
_BEFORE_ROUNDING = (Kind.QUANTIZE, Kind.PRELU, Kind.MAXIMUM, Kind.MINIMUM)


def keep_weight_codes(program: Program) -> None:
    """A float layer reads its int8 weights as they are."""
    producers = program.producers()
    for operator in program.operators:
        before = producers.get(operator.inputs[1]) if operator.kind in LAYERS else None
        if before is not None and before.kind == Kind.DEQUANTIZE and operator.kind != Kind.DEPTHWISE_CONV:
            operator.inputs[1] = before.inputs[0]
    program.prune()


def join_padding(program: Program) -> None:
    """Zeros around an image become the padding of the convolution that reads it."""
    producers = program.producers()
    for operator in program.operators:
        op, before = operator.op, producers.get(operator.inputs[0])
        if isinstance(op, Conv) and before is not None and before.kind == Kind.PAD and len(before.inputs) == 1:
            images, *spatial, channels = op_as(before, Pad).widths
            if not any(images + channels) and before.inputs[0].count and op.window.pads is not None:
                rows, columns = map(tuple, np.add(spatial, op.window.pads).tolist())
                operator.op = replace(op, window=op.window._replace(pads=(rows, columns)))
                operator.inputs[0] = before.inputs[0]
    program.prune()


def centered_rows(operator: Operator) -> Array:
    """A layer's weights less their zero points, with one row for each output channel."""
    weight = operator.inputs[1]
    centered = np.moveaxis(
        weight.data if weight.grid is None else weight.grid.centered(weight.data), LAYERS[operator.kind], 0
    )
    return centered.reshape(len(centered), -1)


def largest_sums(operator: Operator) -> Array:
    """For each channel of a layer on codes, the largest magnitude that any input can give, bias included."""
    x, weight = operator.inputs[:2]
    assert x.grid is not None
    largest = max(int(x.grid.zero_point), x.grid.storage.highest - int(x.grid.zero_point))
    if operator.kind == Kind.MATMUL:
        return np.full(int(weight.shape[-2]), largest * 255 * int(weight.shape[-1]), np.int64)
    sums = np.abs(centered_rows(operator)).sum(1, dtype=np.int64) * largest
    bias = operator.inputs[2]
    return np.asarray(sums if bias.is_float else sums + np.abs(bias.data.astype(np.int64)))


def _layer(t: Builder, operator: Operator) -> Tensor | None:
    (x, weight, bias, *measured), op, result = operator.inputs, operator.op, operator.outputs[0]
    if (
        isinstance(op, Conv)
        and isinstance(x.shape[2], Formula)
        and (weight.sizes[1] - 1) * op.window.dilations[0] > _MOST_ROWS
    ):
        raise NeedsFixedSize
    if measured:  # its sums were proved to fit, and it writes floats
        return None
    overflows = x.grid is not None and largest_sums(operator).max() > INT32.highest
    if isinstance(op, Conv) and op.kind == Kind.DEPTHWISE_CONV and (op.multiplier > 1 or overflows):
        grouped = t.constant(weight.data.transpose(3, 1, 2, 0), weight.grid and weight.grid.but(axis=0), "weight")
        return t.add(Conv(Kind.CONV, op.window), [x, grouped, bias], result.shape, result.grid or FLOAT)
    if x.grid is not None and overflows and x.grid.storage != UINT16:  # whose kernels sum in 64 bits
        x = t.unary(Kind.QUANTIZE, x, x.grid.but(storage=UINT16))
    if x is operator.inputs[0] and result.is_float:
        return None
    return t.on_grid(t.add(op, [x, weight, bias], result.shape, FLOAT), result.grid)


def _transposed(t: Builder, operator: Operator) -> Tensor:
    """One convolution computes every phase of the stride as channels, which then move into place."""
    op, (x, weight, bias, _), result = op_as(operator, TransposedConv), operator.inputs, operator.outputs[0]
    outputs, *kernel, depth = weight.sizes
    strides, fronts = np.array(op.strides), np.array([front for front, _ in op.crops])
    taps = -(-np.array(kernel) // strides)
    skipped = np.minimum(fronts // strides, taps - 1)
    ends = zip(fronts.tolist(), result.shape[1:3], op.strides, x.shape[1:3], strict=True)
    backs = [max(int(ceil_div(front + count, stride) - size), 0) for front, count, stride, size in ends]
    counts = [size + back - int(skip) for size, back, skip in zip(x.shape[1:3], backs, skipped, strict=True)]
    rows, columns = zip((taps - 1 - skipped).tolist(), backs, strict=True)
    centered = weight.data if weight.grid is None else weight.grid.centered(weight.data)
    diagonal = centered[np.arange(outputs), ..., np.arange(outputs), None] if outputs == depth else centered
    depthwise = diagonal.size < centered.size and np.count_nonzero(diagonal) == np.count_nonzero(centered)
    padded = np.pad(diagonal if depthwise else centered, [(0, 0), *((0, n) for n in taps * strides - kernel), (0, 0)])
    phases = padded.reshape(outputs, taps[0], strides[0], taps[1], strides[1], -1)[:, ::-1, :, ::-1]
    # Groups need each channel's phases side by side. Otherwise the channels go last, and move in long runs.
    phases = phases.transpose((0, 2, 4, 1, 3, 5) if depthwise else (2, 4, 0, 1, 3, 5))
    channels = np.arange(outputs).repeat(strides.prod()) if depthwise else np.tile(np.arange(outputs), strides.prod())
    weights = phases.reshape(len(channels), *taps, -1)
    if (grid := weight.grid and weight.grid.of_channels(channels)) is not None:
        weights = (weights + grid.spread(grid.zero_point, weights.shape)).astype(weight.dtype)
    operands = [
        x,
        t.constant(weights, grid, "weight"),
        t.constant(bias.data[channels], bias.grid and bias.grid.of_channels(channels)),
    ]
    image = (x.shape[0], *counts)
    y = t.add(Conv(Kind.CONV, Window(pads=(rows, columns))), operands, (*image, len(channels)), result.grid or FLOAT)
    y = t.reshape(y, (*image, *phases.shape[:3]))
    y = t.transpose(y, (0, 1, 4, 2, 5, 3) if depthwise else (0, 1, 3, 2, 4, 5))
    y = t.reshape(y, (x.shape[0], counts[0] * op.strides[0], counts[1] * op.strides[1], outputs))
    starts = (fronts - skipped * strides).tolist()
    cuts = (slice(at, at + n) for at, n in zip(starts, result.shape[1:3], strict=True))
    return t.slice(y, [slice(None), *cuts], result.shape)


def _matmul(t: Builder, operator: Operator) -> Tensor | None:
    """The right operand is read as a layer's weights: a row for each output channel, and signed."""
    (left, right), result, (left_turned, right_turned) = (
        operator.inputs,
        operator.outputs[0],
        op_as(operator, MatMul).transposes,
    )
    turn, batch = (*range(len(left.shape) - 2), len(left.shape) - 1, len(left.shape) - 2), result.shape[:-2]
    is_free = not is_fixed(right.shape[-2:])
    if is_free or right.shape[-1 if right_turned else -2] > _LONGEST_PRODUCT:
        left, right = t.on_grid(left, None), t.on_grid(right, None)
    if right.grid is not None and right.grid.storage != INT8:
        right = t.on_grid(right, right.grid.shifted(INT8, INT8.lowest))
    left = t.transpose(left, turn) if left_turned else left
    right = t.transpose(right, turn) if right_turned == is_free else right
    t.require_equal(left.shape[-1], right.shape[-2 if is_free else -1])
    left = broadcast(t, t.conformed(left, shape := (*batch, *left.shape[-2:])), shape)
    if not set(right.shape[:-2]) <= {1}:
        right = broadcast(t, t.conformed(right, shape := (*batch, *right.shape[-2:])), shape)
    if [left, right] == operator.inputs and not is_free:
        return None
    return t.add(Kind.FREE_PRODUCT if is_free else MatMul((False, True)), [left, right], result.shape, FLOAT)


def round_before_moving(program: Program) -> None:
    """Let a layer's activation and rounding pass the moves after it, so that they join its epilogue."""
    producers, readers = program.producers(), program.readers()
    places = {operator: float(place) for place, operator in enumerate(program.operators)}
    for operator in program.operators:
        if operator.kind not in _BEFORE_ROUNDING or any(x.count != 1 or not x.is_constant for x in operator.inputs[1:]):
            continue
        moves, x = list[Operator](), operator.inputs[0]
        while len(readers[x]) == 1 and x not in program.outputs and x in producers and producers[x].kind in SHUFFLES:
            moves.insert(0, producers[x])
            x = producers[x].inputs[0]
        if (
            not moves
            or not x.is_float
            or x not in producers
            or len(readers[x]) > 1
            or typical(x.count) > 2 * typical(operator.outputs[0].count)
        ):
            continue
        result = operator.outputs[0]
        operator.inputs[0], operator.outputs = x, [replace(result, shape=x.shape)]
        places[operator] = (places[producers[x]] + places[moves[0]]) / 2
        for before, move in zip([operator, *moves], moves, strict=False):
            move.inputs[0], move.outputs = before.outputs[0], [replace(result, shape=move.outputs[0].shape)]
            producers[before.outputs[0]], readers[before.outputs[0]] = before, [move]
        moves[-1].outputs, producers[result] = [result], moves[-1]
    program.operators.sort(key=places.__getitem__)


SUBSTITUTES: dict[Kind, Substitute] = {
    **dict.fromkeys((Kind.CONV, Kind.DEPTHWISE_CONV, Kind.DENSE), _layer),
    Kind.TRANSPOSED_CONV: _transposed,
    Kind.MATMUL: _matmul,
}
