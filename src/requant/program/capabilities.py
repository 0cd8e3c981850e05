"""What a back end's kernels can do. Lowering reads nothing else of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from requant.grid import INT16, Grid, Storage
from requant.program.ir import Operator
from requant.program.ops import Kind

LARGEST_GAIN = 2.0**14
"""Kernels multiply by a ratio of scales with a shift in 32 bits. Beyond this it wraps round, or they abort."""
LARGEST_LAYER_GAIN = 256.0
"""XNNPACK refuses the whole model if one count of an accumulator is this many steps of the output."""
FINE_SOFTMAX = Grid.of(INT16, 2.0**-16, INT16.lowest)
"""What the int8 kernel writes if its output is int16. No other 16-bit tensor has a zero point."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults describe a back end with no quirks."""

    name: str
    weight_types: Mapping[str, tuple[str, ...]]
    """For each type of activations that has kernels, the types of weights that go with it, narrowest first."""
    kernels: Mapping[Kind, Collection[str]]
    """The types of codes that each kind takes. On other types it runs in float."""
    lacks: frozenset[Kind] = frozenset()
    """The kinds that it does not have on any type."""
    operators: Mapping[Kind, Collection[str]] | None = None
    """For a back end with no floats and no int64: all the kinds that it has, each with the types of its data."""
    clamping: frozenset[Kind] = frozenset()
    """The kinds that can apply a clamp to their result."""

    channels_first: bool = False
    """The layout of the images that its convolutions and pools read and write."""
    any_padding: bool = True
    """If not, pools and transposed convolutions take only none, or as much as keeps the size."""
    float_sums: bool = False
    """Whether layers on codes write floats. The back end itself then fuses any rounding that follows."""
    table_bits: int = 16
    """Of the widest codes that are worth a table."""
    weak_tables: Collection[str] = ()
    """The types of codes whose tables some consumer cannot run, so that a chain of ops does not become one."""
    size_formulas: bool = False
    """Whether it computes all sizes before a run, from those of the inputs. None may then depend on the data."""
    fused_kernels: bool = False
    """Whether it has kernels for attention, float norms, dynamic quantization and 4-bit blocks."""
    wide_indices: bool = False
    """Whether arithmetic takes int64, so that an index beyond int32 stays out of range."""
    grouped_convs: bool = True
    narrow_accumulators: bool = False
    """Whether a 16-bit layer may have an int32 bias, and with it an int32 accumulator."""
    flat_products: bool = False
    """Whether DENSE must have two axes, on floats and on uint8."""
    sums_saturate: bool = True
    """Whether an 8-bit SUM does. If not, it wraps round."""
    fine_softmax: bool = False
    """Whether SOFTMAX can write int16 from int8."""
    leaky_softmax: bool = False
    """Whether the 16-bit SOFTMAX gives each score far under the best some weight, as its table ends at -10."""
    for_npu: bool = False
    """Whether it is worth more operators to keep a step on an Ethos-U."""
    casts_codes: bool = True
    """Whether CAST reads the codes of a tensor with a grid. TICO's reads its real values."""
    missing_casts: frozenset[tuple[str, str]] = frozenset()
    """The changes of type that QUANTIZE does not make."""

    kind_names: Mapping[Kind, str] = field(default_factory=dict)
    """Its own names for kinds, for messages."""
    unsupported_help: str = "cut before this node with `--outputs`, or replace it"
    no_kernel_help: str = "cut before this node with `--outputs`, or replace it"

    def has_kernel(self, kind: Kind, storage: Storage) -> bool:
        listed = storage.name in self.kernels.get(kind, ())
        return listed and storage.name in self.weight_types and kind not in self.lacks

    def name_of(self, kind: Kind) -> str:
        return self.kind_names.get(kind, kind.name)

    @property
    def integer_only(self) -> bool:
        return self.operators is not None

    @property
    def has_four_bits(self) -> bool:
        return any("int4" in types for types in self.weight_types.values())

    def takes(self, operator: Operator) -> bool:
        data = operator.inputs[1 if operator.kind == Kind.SELECT else 0]
        return self.operators is None or data.dtype.name in self.operators.get(operator.kind, ())
