"""Compute operators on constants while compiling."""

import numpy as np

from requant.program.interpret import run_operator
from requant.program.ir import FLOAT, Operator, Program, Tensor
from requant.program.ops import Kind, sizes_in
from requant.program.sizes import is_fixed

_NO_KERNEL = (Kind.DEQUANTIZE, Kind.FILL, Kind.RANGE)
_EXACT = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.CAST, Kind.CONCAT, Kind.GATHER, Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV)
_SMALL = 4096


def fold_constants(program: Program) -> None:
    """A program's output needs an operator, so a constant one is copied."""
    kept = []
    for operator in program.operators:
        if not _is_worth_folding(operator):
            kept.append(operator)
            continue
        arrays = [x.data for x in operator.inputs]
        for output, array in zip(operator.outputs, run_operator(operator, arrays), strict=True):
            if output in program.outputs:
                constant = Tensor(output.name, output.dtype, output.shape, output.grid, array)
                shape = Tensor(
                    output.name, np.dtype(np.int32), (len(output.shape),), None, np.array(output.shape, np.int32)
                )
                kept.append(Operator([constant, shape], [output], Kind.RESHAPE, operator.node, operator.node_type))
            else:
                output.content = array
    program.operators = kept
    program.prune()


def _is_worth_folding(operator: Operator) -> bool:
    if not all(x.is_constant for x in operator.inputs) or not is_fixed(
        [*operator.outputs[0].shape, *sizes_in(operator.op)]
    ):
        return False
    grows = operator.outputs[0].size > max(_SMALL, sum(x.size for x in operator.inputs))
    # NumPy's functions of floats differ in the last bit between CPUs, and the result's bytes must not.
    rounds = operator.outputs[0].dtype == FLOAT and operator.kind not in _EXACT
    return operator.kind in _NO_KERNEL or not (grows or rounds)
