"""Lower a graph to a program in which each operator has one kernel in c/plain."""

from requant.backends.native.legalize import axes, elementwise, layers, moves
from requant.backends.native.legalize.constants import fold_constants
from requant.backends.native.legalize.tables import fold_tables
from requant.graph.lifted import release
from requant.passes.decompose import decompose
from requant.passes.job import Job
from requant.program.capabilities import Capabilities
from requant.program.lower.graph import Lowered, has_no_translation, lower
from requant.program.lower.translation import Translation
from requant.program.ops import KEEP_GRID, LAYERS, Kind
from requant.program.substitute import substitute_all

_CODES = ("uint8", "uint16")
_ON_CODES = {*LAYERS, *KEEP_GRID, Kind.MEAN} - {Kind.RESIZE_LINEAR, Kind.REDUCE_MAX, Kind.REDUCE_MIN}
CAPABILITIES = Capabilities(
    name="native code",
    weight_types=dict.fromkeys(_CODES, ("int8", "uint8")),
    kernels=dict.fromkeys(_ON_CODES, _CODES) | dict.fromkeys((Kind.ADD, Kind.SUB, Kind.MUL, Kind.MATMUL), ("uint8",)),
    float_sums=True,
    table_bits=8,
    size_formulas=True,
    fused_kernels=True,
    wide_indices=True,
    unsupported_help="cut before this node with `--outputs`, or replace it with an op of requant's docs/native.md",
)


def lower_for_kernels(job: Job, output_names: list[str]) -> Lowered:
    release(job.model)
    decompose(job, has_no_translation, forced=True)
    return lower(job, None, CAPABILITIES, output_names=output_names, legalize=legalize)


def legalize(t: Translation) -> None:
    layers.keep_weight_codes(t.program)
    fold_constants(t.program)
    layers.join_padding(t.program)
    axes.average_codes(t.program)
    substitute_all(t, layers.SUBSTITUTES | moves.SUBSTITUTES | axes.SUBSTITUTES)
    moves.dequantize_after_moving(t.program)
    fold_tables(t.program)
    substitute_all(t, elementwise.SUBSTITUTES)
    fold_constants(t.program)
    layers.round_before_moving(t.program)
    moves.drop_size_operands(t.program)
