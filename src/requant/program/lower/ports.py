"""Inputs and outputs. They keep their names, types and layouts, unless an option says otherwise."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.lifted import grid_of
from requant.graph.nodes import is_float, name_of, op_of, rank, readers
from requant.grid import Array
from requant.ops import Trait, has_trait
from requant.program.ir import FLOAT, INDEX, Tensor
from requant.program.layout import View, channels_last, ordered
from requant.program.lower.translation import Translation
from requant.program.ops import Kind

_NO_GRID = "it has no one scale and zero point"
_REORDERING_OPS = frozenset("Flatten Gather Gemm MatMul Reshape Squeeze Transpose Unsqueeze".split())


@dataclass(frozen=True)
class Port:
    view: View
    holds_codes: bool = False
    """Whether the file has codes where ONNX has floats."""

    def stored(self, array: Array) -> Array:
        """What the file takes or gives in place of an ONNX array."""
        grid, laid_out = self.view.tensor.grid, self.view.arrange(np.asarray(array))
        if self.view.tensor.dtype == INDEX and laid_out.dtype == np.int64:
            return laid_out.astype(INDEX)
        return grid.quantize(laid_out) if self.holds_codes and grid is not None else laid_out

    def real(self, array: Array) -> Array:
        grid = self.view.tensor.grid
        return grid.dequantize(array) if self.holds_codes and grid is not None else array


def open_inputs(t: Translation, values: Sequence[ir.Value]) -> list[Port]:
    found = []
    for value in values:
        t.node, t.node_type, t.hint = name_of(value), "the input", name_of(value)
        order = _input_order(t, value)
        tensor = Tensor(name_of(value), _dtype(t, value), ordered(t.declared_shape(value), order))
        t.program.inputs.append(tensor)
        found.append(Port(View.of(tensor, order)))
        t.views[value] = View.of(t.cast(tensor, FLOAT) if tensor.is_float else tensor, order)
    return found


def open_outputs(t: Translation, names: Sequence[str]) -> list[Port]:
    found = []
    for name, value in zip(names, t.job.model.graph.outputs, strict=True):
        t.node, t.node_type, t.hint = name, "the output", name
        view, dtype = t.view(value), _dtype(t, value)
        order = output_order(t, value)
        x, codes = t.place(view, order), t.job.has_integer_ports and dtype.kind == "f"
        if codes and x.grid is None:
            raise t.job.unquantized_port("output", name, _NO_GRID)
        if not codes and x.dtype != dtype:
            x = t.cast(t.on_grid(x, None) if dtype.kind == "f" else x, dtype)
        found.append(Port(View.of(_as_output(t, x, name), order), codes))
    return found


def open_inner_inputs(t: Translation) -> list[Port]:
    """The list fills as the island's translators ask for values from the rest of the graph."""
    found = list[Port]()

    def open_port(value: ir.Value) -> bool:
        if value.producer() in t.inside or is_constant(value):
            return False
        carrier = (grid := grid_of(value)) and t.carrier(grid)
        dtype = _dtype(t, value) if carrier is None else carrier.storage.dtype
        tensor = Tensor(name_of(value), dtype, t.declared_shape(value), carrier and carrier.full)
        t.program.inputs.append(tensor)
        t.views[value] = View.of(t.cast(tensor, FLOAT) if tensor.is_float else tensor)
        found.append(Port(View.of(tensor), holds_codes=carrier is not None))
        return True

    t.open_port = open_port
    return found


def open_inner_output(t: Translation, value: ir.Value) -> Port:
    """A value that the rest of the graph reads from an island."""
    t.node, t.node_type, t.hint = name_of(value), "the output", name_of(value)
    x = _as_output(t, t.place(t.view(value)), name_of(value))
    return Port(View.of(x), holds_codes=x.grid is not None and is_float(value))


def _as_output(t: Translation, x: Tensor, name: str) -> Tensor:
    if x.is_constant or x in t.program.inputs or x in t.program.outputs:
        x = t.copy(x, x.shape)
    x.name = name
    t.program.outputs.append(x)
    return x


def _input_order(t: Translation, source: ir.Value) -> tuple[int, ...]:
    return _order(t, source, lambda value: ((node, node.outputs) for node in readers(value)))


def output_order(t: Translation, output: ir.Value) -> tuple[int, ...]:
    """A state goes out as it came in, so that its bytes can be copied."""
    for state, place in t.job.state_ports:
        if t.job.model.graph.outputs[place] is output:
            return _input_order(t, state)
    return _order(t, output, lambda value: [(node, node.inputs)] if (node := value.producer()) else [])


def as_codes(t: Translation, inputs: list[Port]) -> list[Port]:
    """Put the result of each float input's QUANTIZE in the place of the input."""
    found, reading = [], t.program.readers()
    for position, port in enumerate(inputs):
        x = port.view.tensor
        path = list(reading[x])
        if [operator.kind for operator in path] == [Kind.CAST]:
            path += reading[path[0].outputs[0]]
        if not x.is_float or not path:
            found.append(port)
            continue
        if [operator.kind for operator in path] not in ([Kind.QUANTIZE], [Kind.CAST, Kind.QUANTIZE]):
            raise t.job.unquantized_port("input", x.name, _NO_GRID)
        t.program.operators = [operator for operator in t.program.operators if operator not in path]
        t.program.inputs[position] = codes = path[-1].outputs[0]
        codes.name = x.name
        found.append(Port(port.view.holding(codes), holds_codes=True))
    return found


def _dtype(t: Translation, value: ir.Value) -> np.dtype[np.generic]:
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    if dtype is None or dtype == ir.DataType.STRING or dtype.numpy().kind not in "fiub" or dtype.numpy().isbuiltin != 1:
        raise t.unsupported(f"its type is {value.type or 'unknown'}", "give it a type that NumPy has")
    return t.plain_type(dtype.numpy())


_Neighbours = Callable[[ir.Value], Iterable[tuple[ir.Node, Iterable[ir.Value | None]]]]


def _order(t: Translation, port: ir.Value, neighbours: _Neighbours) -> tuple[int, ...]:
    """Channels go last on request, for a port that an image op reaches with its axes as they are."""
    count = len(port.shape) if port.shape is not None else t.view(port).rank
    values = [port] if t.job.editor.options.channels_last_io and count in (3, 4) else []
    for value in values:
        for node, others in neighbours(value):
            if has_trait(node, Trait.IMAGE):
                return channels_last(count)
            if op_of(node) not in _REORDERING_OPS:
                values += [
                    v for v in others if v is not None and v not in values and rank(v) == count and not is_constant(v)
                ]
    return tuple(range(count))
