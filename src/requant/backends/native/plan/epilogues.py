"""What a layer does to its sums while they are in registers: a leaky slope, the rounding, and clamps."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from requant.backends.native.legalize.layers import largest_sums
from requant.grid import Array
from requant.program.ir import Operator, Program, Tensor
from requant.program.ops import Kind

_BYTES = np.arange(256)


@dataclass
class Epilogue:
    output: Tensor
    scales: Array
    """For each channel, from a sum to a real value, or to steps of the output's grid."""
    slopes: Array | None = None
    lows: Array = field(default_factory=lambda: np.array(0))
    highs: Array = field(default_factory=lambda: np.array(255))
    operators: list[Operator] = field(default_factory=list)
    """Those that it takes the place of."""
    zero: int = 0


def as_clamp(table: Array) -> tuple[int, int, int] | None:
    """The lowest and highest byte, and what is added modulo 256, if that is all that a table does."""
    entries = table.view(np.uint8).astype(int)
    low, high = int(np.argmax(entries != entries[0])) - 1, 256 - int(np.argmax(entries[::-1] != entries[-1]))
    low, high = (0, 0) if low < 0 else (low, high)
    shift = int(entries[low] - low) % 256
    return (low, high, shift) if np.array_equal(entries, (_BYTES.clip(low, high) + shift) % 256) else None


def epilogue_of(
    layer: Operator, program: Program, readers: Mapping[Tensor, list[Operator]], *, clamps: bool
) -> Epilogue:
    """Without `clamps` it ends at the rounding."""
    x, weight, sums = *layer.inputs[:2], layer.outputs[0]
    scales = np.ones(()) if weight.grid is None else weight.grid.scale.astype(np.float64)
    scales = np.broadcast_to(scales * (x.grid.step if x.grid else 1), int(sums.shape[-1]))

    def reader_of(tensor: Tensor, *kinds: Kind) -> Operator | None:
        found = readers[tensor]
        alone = len(found) == 1 and tensor not in program.outputs and found[0].inputs[0] is tensor
        return found[0] if alone and found[0].kind in kinds and found[0].outputs[0].shape == sums.shape else None

    leaky = reader_of(sums, Kind.PRELU)
    slopes = _by_channel(leaky.inputs[1], len(scales)) if leaky else None
    rounding = reader_of(leaky.outputs[0] if leaky and slopes is not None else sums, Kind.QUANTIZE)
    if (
        x.dtype != np.uint8
        or any(bias.is_float for bias in layer.inputs[2:3])
        or rounding is None
        or (grid := rounding.outputs[0].grid) is None
        or grid.storage.dtype != np.uint8
    ):
        return Epilogue(sums, scales)
    # The kernels convert to int32 before they clamp.
    gains = scales / grid.step * (1 if slopes is None else np.maximum(np.abs(slopes), 1))
    if not (largest_sums(layer) * gains < 2.0**30).all():
        return Epilogue(sums, scales)
    made = Epilogue(rounding.outputs[0], scales / grid.step, slopes, zero=int(grid.zero_point))
    made.operators = [*filter(None, [leaky]), rounding]
    while clamps and (clamp := reader_of(made.output, Kind.LOOK_UP, Kind.MAXIMUM, Kind.MINIMUM)):
        if (limits := _limits(clamp, len(scales))) is None:
            break
        made.lows, made.highs, made.output = made.lows.clip(*limits), made.highs.clip(*limits), clamp.outputs[0]
        made.operators.append(clamp)
    return made


def _by_channel(x: Tensor, channels: int) -> Array | None:
    return np.broadcast_to(x.data.ravel(), channels) if x.is_constant and x.size == (1, *x.sizes)[-1] else None


def _limits(clamp: Operator, channels: int) -> tuple[Array | int, Array | int] | None:
    if clamp.kind == Kind.LOOK_UP:
        found = as_clamp(clamp.inputs[1].data)
        return found[:2] if found and not found[2] and clamp.outputs[0].dtype == np.uint8 else None
    limit = _by_channel(clamp.inputs[1], channels)
    return None if limit is None else (limit, 255) if clamp.kind == Kind.MAXIMUM else (0, limit)
