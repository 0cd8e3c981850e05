"""The passes that prepare a graph for TFLite and Circle."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import onnx_ir as ir

from requant.analysis.support import KernelSupport
from requant.backends.backend import Backend
from requant.backends.record import deferred
from requant.backends.tflite.activations import join_activations, unround_activations
from requant.backends.tflite.constants import grid_first_operands, invert_divisors
from requant.graph.lifted import grid_of
from requant.kernels.table import Table
from requant.passes.decompose.integer_products import INTEGER_PRODUCTS
from requant.passes.legalize.kernel_grids import meet_kernel_grids
from requant.passes.legalize.moves import move_real_values
from requant.passes.legalize.operands import grid_operands
from requant.passes.manager import Hook, Pass, Step
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate
from requant.passes.simplify.range_grids import derive_range_grids

_decompose = deferred("requant.program.lower.graph:decompose_untranslated")


def _completion(*ops: str) -> Step:
    """Grids for what would else run in float. `ops` have a kernel for a constant first operand."""
    merge = Pass(meet_kernel_grids, lossy=True, then=propagate)
    derive = tuple(Pass(derive_range_grids, lossy, then=(simplify_pairs, propagate, merge)) for lossy in (False, True))
    first_operands = partial(grid_first_operands, ops=ops)
    # Each round lets the grids of the last one, carried through joins and moves, give rise to more.
    return derive * 3, invert_divisors, Pass((grid_operands, first_operands), lossy=True), first_operands


_WITH_KERNELS = frozenset(
    """Abs Add Clip Div Elu Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Max Min Mul Neg Pow PRelu Relu Sigmoid Sub
    Sum Swish Tanh""".split()
)
"""The elementwise ops that can run on codes without a table."""


class _Kernels(KernelSupport):
    def runs(self, node: ir.Node) -> bool:
        return node.op_type in INTEGER_PRODUCTS

    def prefers_table(self, table: Table) -> bool:
        """If one op of a chain needs a table anyway, the others might as well join it."""
        return any(node.op_type not in _WITH_KERNELS for node in table.nodes)


class _CircleKernels(_Kernels):
    def prefers_table(self, table: Table) -> bool:
        grid = grid_of(table.source)
        as_uint8 = grid is not None and grid.storage.bits <= 8 and "uint8" in self.target.activation_types
        return not as_uint8 and super().prefers_table(table)  # onert runs no table


class TFLite(Backend):
    kernel_support: ClassVar[type[KernelSupport]] = _Kernels
    format, reads_qdq = "tflite", False
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (_decompose, move_real_values, Pass(unround_activations, lossy=True), join_activations),
        Hook.FOLDED: _decompose,
        Hook.COMPLETED: _completion("MatMul"),
    }


class Circle(TFLite):
    kernel_support = _CircleKernels
    format = "circle"
    hooks: ClassVar[Mapping[Hook, Step]] = {**TFLite.hooks, Hook.COMPLETED: _completion("MatMul", "Div")}


class TFLiteMicro(TFLite):
    writer = deferred(f"{__package__}.micro:emit")


class EthosU(TFLite):
    writer = deferred(f"{__package__}.ethos_u:emit")
