"""Any chain of elementwise operators from one tensor of bytes to another is one table, roundings inside included."""

from dataclasses import replace

import numpy as np

from requant.grid import Array
from requant.program.interpret import run_operator
from requant.program.ir import FLOAT, Operator, Program, Tensor
from requant.program.ops import ELEMENTWISE, Kind

_BYTES = np.arange(256, dtype=np.uint8)


def fold_tables(program: Program) -> None:
    chains: dict[Tensor, tuple[Tensor, Array]] = {}
    """For a tensor, the one that it is a function of, and its value for each byte of that."""
    for position, operator in enumerate(program.operators):
        result, is_table = operator.outputs[0], _gathers_from_table(operator)
        if operator.kind not in ELEMENTWISE and not is_table:
            continue
        varying = [x for x in operator.inputs if not x.is_constant]
        known = [chains.get(x) or ((x, _BYTES.view(x.dtype)) if _is_bytes(x) else None) for x in varying]
        sources = {chain and chain[0] for chain in known}
        scalars = is_table or all(x.count == 1 for x in operator.inputs if x.is_constant)
        if not scalars or len(sources) != 1 or (source := sources.pop()) is None or source.shape != result.shape:
            continue
        values = {x: chain[1] for x, chain in zip(varying, known, strict=True) if chain}
        arrays = [x.data.ravel() if x.is_constant else values[x] for x in operator.inputs]
        if is_table and not 0 <= arrays[1].min() <= arrays[1].max() < arrays[0].size:
            continue
        chains[result] = source, (entries := _entries(operator, arrays))
        if _is_bytes(result):
            table = Tensor(f"{result.name}/table", result.dtype, (256,), None, entries)
            program.operators[position] = replace(operator, op=Kind.LOOK_UP, inputs=[source, table])
    program.prune()


def _is_bytes(x: Tensor) -> bool:
    return x.dtype in (np.uint8, np.int8)


def _gathers_from_table(operator: Operator) -> bool:
    return operator.kind == Kind.GATHER and operator.inputs[0].is_constant and len(operator.inputs[0].shape) == 1


def _entries(operator: Operator, arrays: list[Array]) -> Array:
    """As the reference computes them: from float32 values to a float32 result, which is then rounded to its grid."""
    result = operator.outputs[0]
    if operator.kind in (Kind.CAST, Kind.GATHER):
        return run_operator(operator, arrays)[0]
    reals = [x.grid.dequantize(array) if x.grid else array for x, array in zip(operator.inputs, arrays, strict=True)]
    # float64 makes the last bit the same on every CPU.
    wide = [array.astype(np.float64) if array.dtype == FLOAT else array for array in reals]
    inputs = [replace(x, grid=None) for x in operator.inputs]
    output = replace(result, grid=None, dtype=FLOAT) if result.grid else result
    (real,) = run_operator(replace(operator, inputs=inputs, outputs=[output]), wide)
    return result.grid.quantize(real) if result.grid else real
