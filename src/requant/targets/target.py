"""What a runtime or a chip can do with integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from requant.grid import STORAGES, Grid, Storage

_FIRST_OPSETS = {2: 25, 4: 21, 16: 21}
"""By the bits of a type."""


@dataclass(frozen=True)
class Target:
    """Limits alone: which back end and runtime they belong to is no business of a shared pass.

    The defaults describe a target with no limits.
    """

    name: str
    description: str = ""
    caveat: str = ""
    """What verification cannot show for this target. Every report repeats it."""
    complete: Literal["all", "paths", "layers", "none"] = "all"
    """Which tensors want a grid: all, those on integer paths between layers, those that put layers on integer
    kernels, or none but the inputs of layers."""
    implies: tuple[str, ...] = ()
    """The `--allow` names that the target cannot do without."""
    static_shapes: bool = False
    integer_only: bool = False
    """Whether every op must read grids and write exactly one, as there is no float unit worth falling back on."""

    integer_io: bool = False
    """Whether the inputs and outputs of a TFLite or Circle file hold codes, as with `--integer-io`."""
    oldest_version: str = ""
    """The oldest release of ONNX Runtime that must load the result."""
    max_opset: int = 0
    """The newest opset that its importer takes, or 0 for any."""
    accelerator: str = ""
    """The chip, by the name that its vendor's compiler has for it."""
    platform: Literal[
        "host", "linux-x86-64", "linux-arm64", "macos-x86-64", "macos-arm64", "windows-x86-64", "windows-arm64"
    ] = "host"
    """The system that a native library is built for."""

    activation_types: tuple[str, ...] = tuple(STORAGES)
    emulated_types: tuple[str, ...] = ()
    """Activation types whose pairs the runtime strips, clamp and all, to compute in float."""
    cast_boundaries: bool = False
    """Whether integer inputs and outputs on grids that the target lacks must be converted with plain arithmetic."""
    symmetric_activations: bool = False
    symmetric_16_bit_activations: bool = False
    mixed_types: bool = True
    """Whether the activations of one op may differ in type. If not, conversions go where 8 and 16 bits meet."""
    eight_bit_factors: bool = False
    """Whether what 16-bit activations are multiplied by has 8 bits: a MatMul's second input, any norm's scale but
    RMSNorm's."""
    per_axis_activations: bool = True
    narrow_ranges: bool = False
    """Whether a Relu or Clip that no grid implies should become a Clip of the codes."""
    code_clips: bool = True
    """Whether a Clip can read codes. If not, a narrow range of codes is written as a Relu or Clip of real values."""
    merges_pairs: bool = False
    """Whether the runtime replaces two pairs in a row with one on a third grid."""
    rescales_symmetric: bool = False
    """Whether its compiler changes the scale of an 8-bit tensor whose zero points all lie in the middle of the type."""
    fused_skips: bool = False
    """Whether a layer and the Add after it are one kernel, which wants a grid on the skip and none between them."""
    missing_ops: tuple[str, ...] = ()
    """Ops with no integer kernel. Those that simpler ops can spell are replaced, and the rest reported."""
    constant_grid_ops: tuple[str, ...] = ()
    """Ops whose constant operands must lie on a per-tensor grid, in the type of their activations."""
    same_grid_ops: tuple[str, ...] = ()
    """Ops whose data inputs and outputs must all lie on one grid."""
    fixed_grids: Mapping[str, Mapping[str, tuple[float, int]]] = field(default_factory=dict)
    """By op and storage type, the scale and zero point that a kernel's output must have."""
    finer_than_fixed: bool = False
    """Whether those ops have another way, such as a table, to write a stated grid that is much finer."""

    weight_types: tuple[str, ...] = tuple(STORAGES)
    weight_zero_points: Literal["any", "shared", "per-tensor", "zero"] = "any"
    """`shared`: one for all channels. `per-tensor`: only where there is one scale too."""
    per_channel_weights: bool = True
    keeps_4_bit_weights: bool = False
    """Whether an `integer_only` target leaves 4-bit blocks and tables as they are, and reads them in float."""
    packed_weights: bool = True
    """For ONNX Runtime: whether MatMulNBits is fast. If not, narrow weights become int8, with inputs rounded at run
    time."""
    negative_weight_scales: bool = False
    joint_recurrent_scales: bool = False
    """Whether W and R of a GRU or LSTM must share each row's scale."""

    bias: Literal["int32", "float"] = "int32"
    accumulator_bits: int = 32
    """For 8-bit inputs. Kernels for wider inputs have wider accumulators."""
    saturating_pairs: bool = False
    """Whether uint8 x int8 kernels add neighbouring products in 16 bits."""
    wrapping_pairs: bool = False
    """Whether kernels with int8 weights add two products in 16 bits, where -128 * -128 twice wraps around."""
    portable: bool = False
    """Whether the result must be right on every CPU, and load in the oldest ONNX Runtime that its input loads in. Its
    layers then choose between int8 and uint8 weights as it loads."""
    ties: Literal["even", "up", "away"] = "even"
    """Where a layer's kernel rounds a sum that lies halfway between two codes. ONNX rounds it to the even one.
    `away` is the double rounding of TFLite's reference kernels."""
    rescaling: Literal["exact", "hexagon"] = "exact"
    """`hexagon`: 8-bit kernels drop the accumulator's low bits, and multiply the rest in half precision."""

    @property
    def unlimited(self) -> bool:
        return self == Target(self.name, self.description, self.caveat, max_opset=self.max_opset)

    def within_opset(self) -> "Target":
        """Without the types that Q and DQ do not have at `max_opset`."""

        def kept(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(name for name in names if _FIRST_OPSETS.get(STORAGES[name].bits, 0) <= self.max_opset)

        if not self.max_opset:
            return self
        return replace(self, activation_types=kept(self.activation_types), weight_types=kept(self.weight_types))

    def symmetric(self, storage: Storage) -> bool:
        """Whether activations of this width must have their zero point in the middle of their codes."""
        return self.symmetric_activations or (self.symmetric_16_bit_activations and storage.bits == 16)

    def activation_storage(self, storage: Storage) -> Storage | None:
        """The type that holds activations of this one on the target, if any does."""
        if storage.name in self.activation_types and self.mixed_types:
            return storage
        choices = [STORAGES[name] for name in self.activation_types]
        return next((one for bits in (storage.bits, max(storage.bits, 8)) for one in choices if one.bits == bits), None)

    def takes_activation(self, grid: Grid) -> bool:
        """Whether an activation may lie on this grid, perhaps after shifting its codes to another type."""
        return (
            self.activation_storage(grid.storage) is not None
            and (grid.per_tensor or self.per_axis_activations)
            and (not self.symmetric(grid.storage) or bool((grid.zero_point == middle_code(grid.storage)).all()))
        )

    def takes_zero_points(self, weights: Grid) -> bool:
        if self.weight_zero_points == "shared":
            return bool(weights.zero_point.min() == weights.zero_point.max())
        free = self.weight_zero_points == "any" or (self.weight_zero_points == "per-tensor" and weights.per_tensor)
        return free or not weights.zero_point.any()

    def fixed_grid(self, op: str, like: Grid) -> Grid | None:
        """The grid that the op's kernel writes for activations of this width, in the storage of `like`."""
        storage = self.activation_storage(like.storage)
        entry = None if storage is None else self.fixed_grids.get(op, {}).get(storage.name)
        if storage is None or entry is None:
            return None
        fixed = Grid.of(storage, like.scale.dtype.type(entry[0]), entry[1])
        same_width = storage.bits == like.storage.bits
        return fixed.shifted(like.storage, like.storage.lowest - storage.lowest) if same_width else fixed


def middle_code(storage: Storage) -> int:
    """The zero point of a symmetric grid."""
    return (storage.lowest + storage.highest + 1) // 2
