"""A layer's weight and bias, in the types that go with its activations."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from requant.analysis.accumulator import accumulator_load, bias_joins_accumulator
from requant.analysis.dynamic import has_run_time_scale
from requant.graph.constants import Stored, is_constant, stored_of, values_of
from requant.graph.nodes import attribute, operand, producer_of
from requant.grid import INT8, INT16, INT32, STORAGES, UINT8, Array, Grid, Storage, quantize_bias
from requant.kernels.layer import Layer
from requant.program.capabilities import LARGEST_LAYER_GAIN
from requant.program.ir import FLOAT, INDEX, Tensor
from requant.program.layout import View
from requant.program.lower.translation import UNIT_CODES, Translation
from requant.program.ops import LAYERS, Kind

Arrange = Callable[[Array], Array]
"""From ONNX's layout of a weight to the kernel's. It may add zeros."""
INT4, UINT4 = STORAGES["int4"], STORAGES["uint4"]
_SHORTEST_ROW = 4
"""A row's scale and zero point take 12 bytes, so shorter ones are larger than floats."""


@dataclass(frozen=True)
class Parameters:
    plan: Grid | None
    """The grid whose type the input must have. None means that the layer runs in float."""
    weight: Tensor
    bias: Tensor
    rounds: bool = True
    """Whether the output lies on that grid. If not, integer sums become floats."""
    holds_bias: bool = True
    """If not, the bias here is zero, and the caller adds the layer's own in float."""
    measured: Tensor | None = None
    """The scale and the zero point of an input that is rounded on its own range."""

    @property
    def operands(self) -> list[Tensor]:
        """All but the input."""
        return [self.weight, self.bias, *filter(None, [self.measured])]

    def input(self, t: Translation, layer: Layer) -> View:
        if self.measured is None:
            return t.operand(layer.input, self.plan)
        codes = t.view(operand(producer_of(layer.input)))
        x = codes.tensor
        return codes if x.grid == UNIT_CODES else codes.holding(t.add(Kind.CAST, [x], x.shape, UNIT_CODES))

    @property
    def holds(self) -> Grid | np.dtype[np.float32]:
        return self.plan if self.plan is not None and self.rounds else FLOAT


def parameters(t: Translation, layer: Layer, kind: Kind, arrange: Arrange) -> Parameters:
    stored, scales, bias, axis = layer.stored, layer.weight_scales, _channel_bias(layer), LAYERS[kind]
    alpha, unrounded = attribute(layer.node, "alpha", 1.0), t.capabilities.float_sums
    source = layer.input_grid
    if t.capabilities.fused_kernels and (given := _for_measured_input(t, layer, kind, arrange)) is not None:
        return given
    if source and stored and scales is not None and (bias is not None or unrounded) and (scales * alpha > 0).all():
        centered, step = stored.centered(), source.step
        for plan in filter(None, [t.carrier(source.full)]) if unrounded else t.plans(kind, layer.input):
            grid = _weight_grid(t, layer, stored, centered, plan.storage)
            counts = None if grid is None or bias is None else _bias_counts(t, layer, bias, plan.storage)
            if grid and (
                unrounded or (counts is not None and step * grid.scale.max() < plan.step * LARGEST_LAYER_GAIN)
            ):
                held = np.zeros(scales.size) if counts is None else counts
                given = coded(t, step, plan, lambda: arrange(stored.centered()), grid.but(axis=axis), held, kind)
                if counts is None and bias is not None:  # it is added to the sums once they are floats
                    given = replace(given, bias=t.constant(bias.astype(FLOAT), role="bias"))
                return replace(given, rounds=not unrounded, holds_bias=bias is not None)
    if (weight := _dequantized(t, layer, arrange, axis)) is None:
        if not is_constant(value := layer.weight):
            raise t.unsupported("its weight is not a constant")
        weight = t.weight(lambda: arrange(np.asarray(values_of(value), FLOAT) * FLOAT.type(alpha)))
    held = np.zeros(int(weight.shape[axis])) if bias is None else bias
    return Parameters(None, weight, t.constant(held.astype(FLOAT), role="bias"), holds_bias=bias is not None)


def _for_measured_input(t: Translation, layer: Layer, kind: Kind, arrange: Arrange) -> Parameters | None:
    stored, scales, bias = layer.stored, layer.weight_scales, _channel_bias(layer)
    if kind not in (Kind.CONV, Kind.DENSE) or not has_run_time_scale(layer.input) or stored is None or scales is None:
        return None
    if attribute(layer.node, "alpha", 1.0) <= 0 or not (scales > 0).all():
        return None
    grid = _weight_grid(t, layer, stored, centered := stored.centered(), UINT8)
    if grid is None or 255 * np.abs(layer.by_channel(centered)).sum(1, dtype=np.int64).max() > INT32.highest:
        return None
    dequantize, zeros = producer_of(layer.input), np.zeros(scales.size)
    if (key := tuple(dequantize.inputs[1:])) not in t.measured:
        t.measured[key] = t.concat([t.reshape(x, (1,)) for x in t.run_time_parameters(dequantize)], 0)
    weight = coded(t, 1.0, UNIT_CODES, lambda: arrange(stored.centered()), grid, zeros, kind).weight
    held = t.constant((zeros if bias is None else bias).astype(FLOAT), role="bias")
    return Parameters(UNIT_CODES, weight, held, rounds=False, holds_bias=bias is not None, measured=t.measured[key])


def _dequantized(t: Translation, layer: Layer, arrange: Arrange, axis: int) -> Tensor | None:
    """The weight of a float layer from its codes, so that the file stays small."""
    stored, scales, alpha = layer.stored, layer.weight_scales, attribute(layer.node, "alpha", 1.0)
    if stored is None or not stored.tensor.size or not stored.grid.stable or alpha <= 0:
        return None
    grid = stored.grid
    if grid.storage.bits > 4 and (grid.storage != INT8 or grid.zero_point.any()):
        return None
    if scales is None:
        return dequantized_blocks(t, stored, arrange, alpha)
    zeros = grid.zero_point if grid.per_tensor else grid.zero_point[layer.slots]
    by_channel = Grid.of(grid.storage, scales * alpha, zeros, axis)
    return t.dequantized(_narrowest(t, arrange(stored.centered()), by_channel))


def dequantized_blocks(t: Translation, stored: Stored, arrange: Arrange, alpha: float = 1.0) -> Tensor | None:
    """Neither format has blocks. Each run of codes that share a scale becomes a row of the constant."""
    grid, centered = stored.grid, arrange(stored.centered())
    if not centered.size or not grid.stable or centered.min() < INT8.lowest or centered.max() > INT8.highest:
        return None
    numbers = grid.spread(np.arange(grid.scale.size, dtype=INDEX).reshape(grid.scale.shape), stored.shape)
    blocks = arrange(np.broadcast_to(numbers, stored.shape)).ravel()
    length = int(np.gcd.reduce(np.flatnonzero(np.diff(blocks)) + 1, initial=blocks.size))
    if length < _SHORTEST_ROW:
        return None
    scales, zeros = (part.ravel()[blocks[::length]] for part in (grid.scale.astype(FLOAT) * alpha, grid.zero_point))
    rows = _narrowest(t, centered.reshape(-1, length), Grid.of(grid.storage, scales, zeros, 0))
    return t.reshape(t.dequantized(rows), centered.shape)


def _narrowest(t: Translation, centered: Array, grid: Grid) -> Tensor:
    """A constant from centered codes that int8 holds: in 4 bits, if they came so and the target has those."""
    storage, zero = INT8, np.zeros_like(grid.zero_point)
    if grid.storage.bits <= 4 and t.capabilities.has_four_bits:
        if "int4" in t.job.target.weight_types and INT4.lowest <= centered.min() and centered.max() <= INT4.highest:
            storage = INT4
        elif "uint4" in t.job.target.weight_types:
            storage, zero = UINT4, grid.zero_point - grid.storage.lowest
    held = Grid.of(storage, grid.scale.astype(FLOAT), zero, grid.axis)
    return t.constant((centered + held.spread(held.zero_point, centered.shape)).astype(storage.dtype), held, "weight")


def _channel_bias(layer: Layer) -> Array | None:
    bias = layer.bias()
    return bias if bias is not None and bias.ndim == 1 else None


def coded(
    t: Translation, step: float, plan: Grid, centered: Callable[[], Array], grid: Grid, bias: Array, kind: Kind
) -> Parameters:
    """From centered codes in the kernel's layout, and a bias that counts in the accumulator's unit."""

    def codes() -> Array:
        array = centered()
        return np.asarray(array + grid.spread(grid.zero_point, array.shape), order="C").astype(grid.storage.dtype)

    narrow, axis = True, LAYERS[kind]
    if plan.storage == INT16:
        # The int32 accumulator is many times faster, but wraps round. It is for layers that no input can overflow.
        sums = np.abs(array := centered()).sum(tuple(at for at in range(array.ndim) if at != axis), dtype=np.int64)
        # TFLite Micro's TRANSPOSED_CONV reads any bias as int64.
        offered = t.capabilities.narrow_accumulators and kind in (Kind.CONV, Kind.DENSE)
        narrow = offered and (sums * 2**15 + np.abs(bias)).max() <= INT32.highest
    unit = Grid.of(INT32, grid.scale.astype(np.float64) * step, 0, 0)
    counts = bias.astype(np.int32 if narrow else np.int64)
    return Parameters(plan, t.weight(codes, grid), t.constant(counts, unit, "bias"))


def weight_types(t: Translation, activations: Storage, *, four_bits: bool = False) -> list[Storage]:
    names = (name for name in t.capabilities.weight_types[activations.name] if name in t.job.target.weight_types)
    return [STORAGES[name] for name in names if four_bits or STORAGES[name].bits >= 8]


def own_weight_type(t: Translation, activations: Storage) -> Storage:
    """For a layer that the writer makes up. ONE's tools want that of the activations."""
    types = weight_types(t, activations)
    return activations if activations in types else types[0]


def _weight_grid(t: Translation, layer: Layer, stored: Stored, centered: Array, activations: Storage) -> Grid | None:
    """The same values in the narrowest type that the kernel takes, with a scale for each output channel."""
    grid, scales, slots = stored.grid, layer.weight_scales, layer.slots
    assert scales is not None and slots is not None
    # ONE's exporters hold 4-bit weights in uint8.
    four_bits = grid.storage.bits <= 4 or (
        grid.storage == UINT8 and max(stored.codes().max(), grid.zero_point.max()) < 16
    )
    for storage in weight_types(t, activations, four_bits=four_bits):
        zero = np.zeros_like(grid.zero_point) if storage.signed else grid.zero_point - grid.storage.lowest
        if storage.name == "int4" and not grid.storage.signed and (grid.zero_point != 8).any():
            continue
        codes = centered + grid.spread(zero, stored.shape)
        if storage.lowest <= codes.min() and max(codes.max(), zero.max()) <= storage.highest:
            scales = scales * attribute(layer.node, "alpha", 1.0)
            made = Grid.of(storage, scales, zero if grid.per_tensor else zero[slots], 0)
            return made if made.per_tensor or t.job.target.per_channel_weights else None
    return None


def _bias_counts(t: Translation, layer: Layer, bias: Array, activations: Storage) -> Array | None:
    units = layer.product_scales
    if units is None:
        return None
    load = accumulator_load(layer, t.job.target.accumulator_bits)
    if activations != INT16 and (load is None or load.max() > 1):
        return None
    if bias_joins_accumulator(layer):
        stored = stored_of(layer.bias_value)
        return np.broadcast_to(0 if stored is None else stored.codes().ravel(), units.shape).astype(np.int64)
    counts = quantize_bias(bias, units)[0]
    # LiteRT's wide accumulator has 48 bits.
    if activations == INT16 and np.abs(counts).max() < 2**46 and t.job.editor.bounded("bias-to-int64", layer.node):
        return counts.astype(np.int64)
    return None
