"""Carry out a plan: give each node its inputs in the type and at the exponent that it asks for."""

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.extents import SMALLEST, SMALLEST_NORMAL, Extents
from requant.backends.float16.analysis.ops import is_float32
from requant.backends.float16.analysis.types import takes_float16
from requant.backends.float16.planner import Plan, Step
from requant.backends.float16.verification import Counterpart
from requant.graph.constants import Stored, as_tensor, computed, is_constant, read, shape_of, stored_of
from requant.graph.edit import Edit
from requant.graph.lifted import DEQUANTIZE, PAIR, QUANTIZE, node_grid
from requant.graph.nodes import LIFTED, attribute, name_of, op_of, operand, producer_of
from requant.graph.opset import opset_of
from requant.grid import Array, Grid
from requant.ops import Scaling, rule_of
from requant.options import FLOAT16_MAX

_LONGEST_SHIFT = 14
"""2^14 and 2^-14 are both normal float16 numbers."""
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def convert(edit: Edit, plan: Plan, extents: Extents, comparable: dict[str, ir.Value]) -> dict[str, Counterpart]:
    """Returns what has become of each of the `comparable` tensors."""
    known = {name: (value, extents[value]) for name, value in comparable.items() if value.producer() in plan}
    converter = _Converter(edit, plan)
    for node, step in plan.items():
        converter.run(node, step)
    converter.restore_outputs()
    return {
        name: Counterpart(name_of(value), converter.exponents.get(value, 0), extent)
        for name, (value, extent) in known.items()
        if (producer := value.producer()) is not None and producer.graph is not None
    }


class _Converter:
    def __init__(self, edit: Edit, plan: Plan) -> None:
        self._edit, self._opset = edit, opset_of(edit.model)
        self._reals = {value for node in plan for value in (*node.inputs, *node.outputs) if is_float32(value)}
        self._forms: dict[tuple[object, ...], ir.Value] = {}
        self._pairs: dict[ir.Value, Grid] = {}
        """The float16 results of pairs, each with its float32 grid."""
        self.exponents: dict[ir.Value, int] = {}

    def run(self, node: ir.Node, step: Step) -> None:
        edit = self._edit
        if op_of(node) == PAIR and step.half:
            self._pairs[node.outputs[0]] = node_grid(node).full
        if op_of(node) == PAIR and step.half and operand(node).dtype == _FLOAT:
            self._split(node)  # rounding the input to float16 first would only flip codes
        for index, value in enumerate(node.inputs):
            if value is not None and value in self._reals:
                half = step.half and takes_float16(node, index, self._opset)
                edit.set_input(node, index, self._read(value, node, half, step.inputs.get(index, 0)))
        results = [value for value in node.outputs if value in self._reals]
        for value in results:
            self.exponents[value] = step.output
            if step.half:
                value.type = ir.TensorType(_HALF)
            if step.output and not value.is_graph_output():  # it no longer means what its name did
                value.name = edit.names.value(f"{value.name}_scaled")
        if op_of(node) == "Identity" and results and not results[0].is_graph_output():
            self._reals.add(source := operand(node))
            self.exponents[source] = step.output
            edit.replace(results[0], source)
        elif step.half:
            self._adjust(node, step, bool(results))

    def restore_outputs(self) -> None:
        for graph in self._edit.model.graphs():
            for position, value in enumerate(graph.outputs):
                if value in self.exponents and (restored := self._tensor(value, False, 0)) is not value:
                    graph.outputs[position] = restored
                    if not value.is_graph_output():
                        restored.name, value.name = value.name, self._edit.names.value(f"{value.name}_half")

    def _split(self, pair: ir.Node) -> None:
        """Make the codes a tensor of their own. The pair is left as its second half."""
        grid = node_grid(pair)
        self._edit.set_input(pair, 0, self._edit.lifted(QUANTIZE, operand(pair), grid, before=pair))
        self._edit.set_grid(pair, grid.full)
        pair.op_type = DEQUANTIZE

    def _adjust(self, node: ir.Node, step: Step, makes_reals: bool) -> None:
        if node.domain == LIFTED:
            exponent = step.output if makes_reals else step.inputs[0]
            self._edit.set_grid(node, rescaled_grid(node_grid(node), True, exponent))
        elif op_of(node) == "Cast" and makes_reals:
            self._edit.set_attributes(node, to=int(_HALF))
        elif rule_of(node).scaling == Scaling.INVARIANT:
            if exponent := step.inputs[0]:
                epsilon = attribute(node, "epsilon", 1e-5) * 4.0**-exponent
                tiny, huge = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
                self._edit.set_attributes(node, epsilon=min(max(epsilon, tiny), huge))
            self._edit.set_attributes(node, stash_type=None)  # the default is float32

    def _read(self, value: ir.Value, reader: ir.Node, half: bool, exponent: int) -> ir.Value:
        if not is_constant(value):
            return self._tensor(value, half, exponent)
        key = (value, half, exponent, reader.graph)
        if key not in self._forms and (half or exponent):
            self._forms[key] = rescaled_constant(self._edit, value, reader, half, exponent)
        return self._forms.get(key, value)

    def _tensor(self, value: ir.Value, half: bool, exponent: int) -> ir.Value:
        """Between the two types, the factor is applied in float32, where nothing can overflow."""
        key, shift = (value, half, exponent), self.exponents.get(value, 0) - exponent
        if key in self._forms:
            return self._forms[key]
        if value in self._pairs and not half and not exponent:
            result = self._dequantized_in_float32(value)
        elif (value.dtype == _HALF) == half:
            result = self._times(value, shift)
        elif half:
            result = self._cast(self._times(value, shift), _HALF)
        else:
            result = self._times(
                self._tensor(value, False, exponent + shift) if shift else self._cast(value, _FLOAT), shift
            )
        self._forms[key] = result
        return result

    def _dequantized_in_float32(self, value: ir.Value) -> ir.Value:
        """A pair's result from its codes, without the error of a float16 scale."""
        if op_of(pair := producer_of(value)) == PAIR:
            self._split(pair)
        result = self._edit.lifted(DEQUANTIZE, operand(pair), self._pairs[value], before=pair)
        result.type = ir.TensorType(_FLOAT)
        return result

    def _cast(self, value: ir.Value, to: ir.DataType) -> ir.Value:
        hint = f"{value.name}_{'half' if to == _HALF else 'float'}"
        return self._edit.at().Cast(value, name=hint, like=value, to=to)

    def _times(self, value: ir.Value, shift: int) -> ir.Value:
        half = value.dtype == _HALF
        while shift:
            part = max(min(shift, _LONGEST_SHIFT), -_LONGEST_SHIFT) if half else shift
            value = self._edit.at().Mul(value, 2.0**part, like=value)
            shift -= part
        return value


def rescaled_constant(edit: Edit, constant: ir.Value, reader: ir.Node, half: bool, exponent: int) -> ir.Value:
    """A constant as one reader needs it. The original is never changed, as others may read it too."""
    stored, hint = stored_of(constant), f"{name_of(constant)}_{'half' if half else 'scaled'}"
    if stored is None or (half and stored.grid.storage.bits > 8 and len(stored.shape) < 2):  # biases and scalars
        tensor = as_tensor(constant)
        assert tensor is not None
        dtype = np.float16 if half else np.float32
        return edit.constant(
            _shared(computed(lambda: _scaled(read(tensor), half, exponent), dtype, shape_of(tensor))), hint
        )
    narrow = rescaled_grid(stored.grid, half, exponent)
    scales = np.abs(narrow.scale.astype(np.float64))
    if not half or (narrow.storage.bits <= 8 and scales.min() >= SMALLEST_NORMAL and scales.max() <= FLOAT16_MAX):
        return edit.stored(Stored(stored.tensor, narrow), reader, hint)
    # Scales that span too much, and 16-bit codes and zero points, stay exact in float32. Runtimes fold the Cast.
    wide = edit.stored(Stored(stored.tensor, rescaled_grid(stored.grid, False, exponent)), reader, f"{hint}_wide")
    to = ir.DataType.FLOAT16
    return edit.at(reader).Cast(wide, name=hint, like=wide, to=to)


def rescaled_grid(grid: Grid, half: bool, exponent: int) -> Grid:
    with np.errstate(over="ignore"):
        scale = np.ldexp(grid.scale, -exponent).astype(np.float16 if half else np.float32)
    return Grid.of(grid.storage, scale, grid.zero_point, grid.axis, grid.block_size, (grid.qmin, grid.qmax))


def _shared(tensor: ir.TensorProtocol) -> ir.TensorProtocol | Array:
    """Equal scalars share an initializer if they are given as arrays."""
    return read(tensor) if tensor.size == 1 else tensor


def _scaled(array: Array, half: bool, exponent: int) -> Array:
    with np.errstate(over="ignore"):
        scaled = np.ldexp(array, -exponent)
    if not half:
        return np.asarray(scaled)
    # Only a limit that is never reached can be too large here, and only an epsilon must not vanish.
    scaled = np.where(np.isfinite(array), scaled.clip(-FLOAT16_MAX, FLOAT16_MAX), array)
    return np.maximum(scaled, SMALLEST) if array.size == 1 and array.item() > 0 else scaled
