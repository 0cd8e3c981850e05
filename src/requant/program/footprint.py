"""What a program needs of the machine and the firmware around it."""

from collections.abc import Iterator

from requant.program.ir import Operator, Program
from requant.program.ops import LAYERS, Attention, Kind
from requant.program.sizes import Size, product, typical
from requant.record import PortLayout


def port_layouts(program: Program) -> Iterator[PortLayout]:
    readers, producers = program.readers(), program.producers()
    for x in (*program.inputs, *program.outputs):
        rounded = [op.outputs[0] for op in readers[x] if op.kind == Kind.QUANTIZE and x in program.inputs]
        rounded += [op.inputs[0] for op in [producers.get(x)] if op and op.kind == Kind.DEQUANTIZE]
        grid = next((each.grid for each in (x, *rounded) if each.grid), None)
        parameters = () if grid is None else (grid.step, int(grid.zero_point))
        yield PortLayout(
            x.name,
            "input" if x in program.inputs else "output",
            x.dtype.name,
            tuple(map(typical, x.shape)),
            *parameters,
        )


def products_in(operator: Operator) -> Size:
    """How many multiplications a layer or an attention makes."""
    x, count = operator.inputs[0], operator.outputs[0].count
    if isinstance(operator.op, Attention):
        return (x.count + count) * operator.inputs[1].shape[operator.op.orders[1].index(2)]
    if operator.kind in (Kind.MATMUL, Kind.FREE_PRODUCT, Kind.BLOCK_PRODUCT):
        return count * x.shape[-1]
    return product(operator.outputs[0].shape[:-1]) * operator.inputs[1].count if operator.kind in LAYERS else 0


def peak_bytes(program: Program) -> int:
    """The most that its tensors hold at one time. No plan of memory takes less, unless it lets operators work in
    place."""
    last = {x: operator for operator in program.operators for x in operator.inputs}
    live, peak = set(program.inputs), 0
    for operator in program.operators:
        live.update(operator.outputs)
        peak = max(peak, sum(x.size * x.dtype.itemsize for x in live))
        live = {x for x in live if x in program.outputs or last.get(x, operator) is not operator}
    return peak
