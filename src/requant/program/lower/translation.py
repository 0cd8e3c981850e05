"""The state of a translation (`t` throughout this package), and what the translator of each op asks of it.

Every choice here keeps the function. An op runs on codes where its operands and its result have grids and a kernel
exists; codes change type without changing their step; and all else runs in float between DEQUANTIZE and QUANTIZE.
"""

import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant, stored_of, values_of
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of, op_of, optional_operand, static_shape
from requant.grid import INT16, STORAGES, UINT8, Array, Grid, Storage
from requant.ops.patterns import decomposed_norms
from requant.passes.job import Job
from requant.passes.legalize.edges import widened
from requant.program.builder import Builder, Refusal
from requant.program.capabilities import LARGEST_GAIN, Capabilities
from requant.program.ir import FLOAT, Tensor
from requant.program.layout import View
from requant.program.lower.size_arithmetic import compute_numbers
from requant.program.lower.size_rules import RULES, split_shapes
from requant.program.ops import KEEP_GRID, ONNX_OPS, Kind
from requant.program.sizes import Shape, Size, is_fixed, product, symbol
from requant.targets.target import Target, middle_code

_COARSEST_CURVE_INPUT = 2.0
"""The 16-bit kernels multiply a code by 3 * 4096 times its scale, in 32 bits."""


UNIT_CODES = Grid.of(UINT8, 1.0)
"""For codes whose scale and zero point are found at run time."""
_TYPICAL_SIDE, _TYPICAL_LENGTH = 224, 128


class Translation(Builder):
    def __init__(self, job: Job, capabilities: Capabilities) -> None:
        super().__init__(capabilities)
        self.job = job
        self.storages = [STORAGES[name] for name in capabilities.weight_types if name in job.target.activation_types]
        self.norms = {norm.final: norm for norm in decomposed_norms(job.model) if norm.whole}
        self.views: dict[ir.Value, View] = {}
        self.wanted: Grid | None = None
        """The grid of the pair that alone reads the node in hand."""
        self.measured: dict[tuple[ir.Value | None, ...], Tensor] = {}
        """By the scale and the zero point that a DynamicQuantizeLinear gives, the tensor of both."""
        self.open_port: Callable[[ir.Value], bool] = lambda value: False
        """For an island, it makes an input of a value from elsewhere, and tells whether it did."""
        self.inside: Container[ir.Node | None] = ()
        self._shapes: dict[ir.Value, Shape] = {}
        self._numbers: dict[ir.Value, Array | None] = {}

    def view(self, value: ir.Value | None) -> View:
        assert value is not None
        if value not in self.views and not self.open_port(value):
            self.views[value] = View.of(self._constant(value))
        return self.views[value]

    def _constant(self, value: ir.Value) -> Tensor:
        stored = stored_of(value)
        grid = None if stored is None else self.carrier(stored.grid)
        if stored is not None and grid is not None:
            data = (stored.centered() + grid.zero_point).astype(grid.storage.dtype)
        else:
            data = np.asarray(values_of(value) if is_constant(value) else value.const_value)
            data = data.astype(FLOAT) if value.dtype is not None and value.dtype.is_floating_point() else data
            if (narrow := self.plain_type(data.dtype)) != data.dtype:
                data = np.asarray(data.clip(np.iinfo(narrow).min, np.iinfo(narrow).max), narrow)
        return Tensor(name_of(value), data.dtype, data.shape, None if grid is None else grid.full, data)

    def needs_sizes(self, reason: str = "it needs sizes that are symbolic") -> Refusal:
        if any(static_shape(value) is None for value in fed_inputs(self.job.model)):
            return super().needs_sizes(reason)
        remedy = "the inputs have fixed sizes, but this one depends on the data or on the runtime, as SAME padding may"
        return self.unsupported(reason, remedy)

    def shape_of(self, value: ir.Value) -> Shape:
        if not self.capabilities.size_formulas or is_constant(value):
            return self.declared_shape(value)
        if value not in self._shapes:
            self._derive_shape(value)
        return self._shapes[value]

    def adopt_shape(self, value: ir.Value) -> None:
        """A value that is stood in for has the shape of its stand-in."""
        self._shapes[value] = self.views[value].shape

    def declared_shape(self, value: ir.Value) -> Shape:
        if value.shape is None:
            raise self.needs_sizes(f"the rank of `{value.name}` is unknown")
        sizes = list[Size]()
        for axis, size in enumerate(value.shape):
            # Files often give height and width one name, and then take images that are not square.
            name = "" if isinstance(size, int) or str(size.value) in map(str, sizes) else size.value
            usual = 1 if axis == 0 else _TYPICAL_SIDE if len(value.shape) == 4 else _TYPICAL_LENGTH
            usual = max(self._sample[name_of(value)].shape[axis], 1) if value.name in self._sample else usual
            sizes.append(size if isinstance(size, int) else symbol(name or f"{value.name}[{axis}]", usual))
        return tuple(sizes)

    @functools.cached_property
    def _sample(self) -> Mapping[str, Array]:
        """Its sizes are the typical ones."""
        return self.job.samples.spread(1)[0] if self.job.samples and self.capabilities.size_formulas else {}

    def _derive_shape(self, value: ir.Value) -> None:
        node, declared = value.producer(), static_shape(value)
        has_rule = op_of(node) in (*RULES, "Split") and (node in self.inside or _holds_sizes(value))
        if node is None or not has_rule:
            known = value in self.views or (declared is None and self.open_port(value))
            self._shapes[value] = self.views[value].shape if known else self.declared_shape(value)
        elif declared is not None and all(is_fixed(self.shape_of(each)) for each in node.inputs if each is not None):
            self._shapes[value] = declared
        else:
            shapes = split_shapes(self, node) if op_of(node) == "Split" else [RULES[op_of(node)](self, node)]
            for result, shape in zip(node.outputs, itertools.cycle(shapes)):
                self._shapes[result] = tuple(self._settled(result, axis, size) for axis, size in enumerate(shape))

    def _settled(self, value: ir.Value, axis: int, size: Size) -> Size:
        """A size that inference has fixed stays so, as the channels of a layer must."""
        self.require(size)
        if isinstance(size, int) or not isinstance(inferred := (*(value.shape or ()), *[None] * (axis + 1))[axis], int):
            return size
        self.require_equal(size, inferred)
        return inferred

    def numbers(self, value: ir.Value) -> Array | None:
        """The entries of a small tensor that follows from sizes and constants alone."""
        if value not in self._numbers:
            computes = self.capabilities.size_formulas or value.const_value is not None
            self._numbers[value] = compute_numbers(self, value) if computes else None
        return self._numbers[value]

    def literal(self, node: ir.Node, index: int) -> Array | None:
        """An optional input that must be a constant."""
        value = optional_operand(node, index)
        if value is not None and not is_constant(value):
            raise self.needs_sizes(f"its input `{value.name}` is not a constant")
        return values_of(value)

    def run_time_parameters(self, dequantize: ir.Node) -> list[Tensor]:
        """The scale and the zero point of a DequantizeLinear that computes them, as floats."""
        return [self.cast(self.reshape(self.operand(x, None).tensor, ()), FLOAT) for x in dequantize.inputs[1:]]

    def carrier(self, grid: Grid) -> Grid | None:
        """The same real values, in a type that the target has."""
        choices = sorted(self.storages, key=lambda storage: (storage != grid.storage, storage.bits))
        return next(filter(None, (recoded(grid, storage) for storage in choices)), None)

    def cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        if not x.is_constant and not self.capabilities.casts_codes and not counts_codes(x):
            return super().cast(self._once(("codes", x), lambda: self._counted(x)), dtype)
        return super().cast(x, dtype)

    def _counted(self, x: Tensor) -> Tensor:
        """A tensor whose real values are the codes of this one, so that either reading of a CAST gives those."""
        assert x.grid is not None
        storage, zero, ones = x.grid.storage, int(x.grid.zero_point), [1] * len(x.shape)
        if storage not in self.storages or not 1e-30 < x.grid.step < 1e30:
            steps = self.unary(Kind.ROUND, self.binary(Kind.DIV, self.on_grid(x, None), x.grid.step))
            return self.binary(Kind.ADD, steps, zero) if zero else steps
        unit = Grid.of(storage, 1.0)
        factor = self.typed(self.constant(np.full(ones, 1 / x.grid.step, FLOAT)), unit)
        steps = self.binary(Kind.MUL, x, factor, unit.but(zero_point=zero))
        return self.binary(Kind.ADD, steps, self.constant(np.full(ones, zero, x.dtype), unit), unit) if zero else steps

    def by_channel(self, values: Array, storage: Storage) -> Tensor:
        """A vector, exactly: as in ONE, each entry is one step of a scale of its own."""
        signs = np.sign(values) * (np.abs(values) > 1e-30)
        zero = np.zeros_like(signs) if storage.signed else signs < 0
        grid = Grid.of(storage, np.where(signs, np.abs(values), 1).astype(FLOAT), zero, 0)
        return self.constant((signs + zero).astype(storage.dtype), grid)

    def finer(self, x: Tensor) -> Tensor | None:
        """The same values in 16 bits, with the spare bits below their step: room for a sum of rounded terms. None
        where floats will do, or there are no such codes."""
        if x.grid is None or not self.capabilities.integer_only or INT16 not in self.storages:
            return None
        return x if x.grid.storage == INT16 else self.on_grid(x, widened(x.grid, INT16, self.job.target))

    def weighted(self, x: Tensor, factors: Array, grid: Grid | None) -> Tensor:
        """16-bit codes times constants from 0 up."""
        unit = Grid.of(INT16, max(float(factors.max()), 1.0) / INT16.highest)
        return self.binary(Kind.MUL, x, self.constant(unit.quantize(factors), unit), grid)

    def plans(self, kind: Kind, *values: ir.Value | None) -> Iterator[Grid]:
        """The output grids with which a kernel that rescales can take these operands, best first."""
        sources = [self.view(value).tensor for value in values]
        grids = [tensor.grid for tensor in sources if tensor.grid is not None]
        if self.wanted is None or not grids or any(x.grid is None and not is_uniform(x) for x in sources):
            return
        if not _is_tame(kind, sources, self.wanted):
            return
        bits = max(grid.storage.bits for grid in (self.wanted, *grids))
        for storage in sorted(self.storages, key=lambda storage: storage != grids[0].storage):
            grid = recoded(self.wanted, storage)
            usable = grid is not None and storage.bits == bits and self.capabilities.has_kernel(kind, storage)
            usable = usable and not (
                bits == 16 and kind in (Kind.SIGMOID, Kind.TANH) and grids[0].step > _COARSEST_CURVE_INPUT
            )
            if usable and grid is not None and fixed_grid(self.job.target, kind, storage) in (None, grid.full):
                same = kind in KEEP_GRID or ONNX_OPS.get(kind) in self.job.target.same_grid_ops
                if not same or all(_full(recoded(other, storage)) == grid.full for other in grids):
                    yield grid.full

    def plan(self, kind: Kind, *values: ir.Value | None) -> Grid | None:
        return next(self.plans(kind, *values), None)

    def operand(self, value: ir.Value | None, plan: Grid | None) -> View:
        """In the type of the plan's kernel, or with no plan as plain numbers."""
        view = self.view(value)
        return view.holding(self.typed(view.tensor, plan))

    def typed(self, x: Tensor, plan: Grid | None) -> Tensor:
        if plan is None:
            return self.on_grid(x, None)
        if x.grid is not None:
            return self.on_grid(x, _full(recoded(x.grid, plan.storage)))
        # A power of two of steps holds one magnitude exactly.
        magnitude = float(np.abs(x.data).max()) or 1.0
        scale = magnitude / 2 ** (plan.storage.bits - 2)
        return self.on_grid(x, Grid.of(plan.storage, scale, middle_code(plan.storage)))

    def shared(self, kind: Kind, *values: ir.Value | None, literals: Sequence[float] = ()) -> list[View]:
        """The operands of an op that commutes with rounding, on one grid: their own if it holds them all, else
        that of the pair which follows, else none."""
        views = [self.view(value) for value in values]
        tensors = sorted((view.tensor for view in views), key=lambda tensor: tensor.is_constant)
        if values[0] is not None and values[0].dtype is not None and not values[0].dtype.is_floating_point():
            agree = len({tensor.grid for tensor in tensors}) == 1
            return views if agree else [view.holding(self.cast(view.tensor, view.tensor.dtype)) for view in views]
        own = None if tensors[0].grid is None else _full(self.carrier(tensors[0].grid))
        holds_all = own is not None and own.holds(literals) and all(_lies_on(x, tensors[0]) for x in tensors[1:])
        choices = (own if holds_all else None, self.wanted)
        grid = next((g for g in choices if g is not None and self.capabilities.has_kernel(kind, g.storage)), None)
        return [view.holding(self.on_grid(view.tensor, grid)) for view in views]

    def aligned(self, views: Sequence[View]) -> tuple[list[Tensor], View | tuple[int, ...]]:
        """Operands that broadcast against each other, and the layout or the order of axes that they share."""
        rank = max(view.rank for view in views)
        moving = [view for view in views if not view.tensor.is_constant] or list(views)
        lead = max(moving, key=lambda v: (v.rank, sum(n != 1 for n in v.shape), v.order != tuple(range(v.rank))))
        if lead.rank == rank and all(view.lies_like(lead) or _is_one_number(view) for view in views):
            ones = [1] * len(lead.tensor.shape)
            return [v.tensor if v.lies_like(lead) else self.reshape(v.tensor, ones) for v in views], lead
        order = lead.widened(rank).order
        return [self.place(view.widened(rank), order) for view in views], order

    def give(self, node: ir.Node, result: Tensor, layout: View | Sequence[int | None] | None, index: int = 0) -> None:
        view = layout.holding(result) if isinstance(layout, View) else View.of(result, layout)
        self.views[node.outputs[index]] = view

    def regroup(self, node: ir.Node, view: View) -> None:
        """Give the node's result as the view's elements, in ONNX's order, under the result's shape."""
        shape = self.shape_of(node.outputs[0])
        if self.capabilities.size_formulas:
            self.require_equal(product(shape), product(view.shape))
        self.views[node.outputs[0]] = view.reshaped(shape) or View.of(self.place(view, shape=shape))


Translator = Callable[[Translation, ir.Node], None]


def _holds_sizes(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.INT64 and static_shape(value) is not None and len(value.shape or ()) <= 1


def recoded(grid: Grid, storage: Storage) -> Grid | None:
    """The same real values and step in another type, if it holds them. 16-bit kernels know no zero point."""
    if not grid.per_tensor or not grid.stable or grid.storage.bits > storage.bits:
        return None
    if storage == INT16:
        shift = -int(grid.zero_point)
    else:
        shift = storage.lowest - grid.storage.lowest if grid.storage.bits == storage.bits else 0
        shift = max(shift, storage.lowest - grid.storage.lowest)
    if grid.qmin + shift < storage.lowest or grid.qmax + shift > storage.highest:
        return None
    return Grid.of(storage, grid.step, grid.zero_point + shift, codes=(grid.qmin + shift, grid.qmax + shift))


def fixed_grid(target: Target, kind: Kind, storage: Storage) -> Grid | None:
    fixed = target.fixed_grids.get(ONNX_OPS.get(kind, ""), {}).get(storage.name)
    return None if fixed is None else Grid.of(storage, *fixed)


def _full(grid: Grid | None) -> Grid | None:
    return None if grid is None else grid.full


def counts_codes(x: Tensor) -> bool:
    """Whether its stored numbers are its real values."""
    return x.grid is None or (x.grid.per_tensor and x.grid.step == 1 and not x.grid.zero_point)


def is_uniform(x: Tensor) -> bool:
    """Whether a float constant has one magnitude besides zero, as a scalar does."""
    if not x.is_constant or not x.is_float or not x.data.size:
        return False
    magnitudes = np.abs(x.data)
    largest = magnitudes.max()
    return bool((largest == 0 or 1e-30 < largest < 1e30) and ((magnitudes == largest) | (magnitudes == 0)).all())


def _is_tame(kind: Kind, sources: Sequence[Tensor], result: Grid) -> bool:
    """Whether the kernel's arithmetic holds its operands, as it does not hold a mask's -3e38."""
    sizes = [max(map(abs, x.grid.bounds)) if x.grid else float(np.abs(x.data).max()) for x in sources]
    if kind == Kind.MUL:
        return sizes[0] * sizes[-1] < result.step * 2**30
    steps = [x.grid.step if x.grid else size / 64 for x, size in zip(sources, sizes, strict=True)]
    return kind not in (Kind.ADD, Kind.SUB) or max(steps) < result.step * LARGEST_GAIN / 2


def _is_one_number(view: View) -> bool:
    return view.tensor.is_constant and view.tensor.data.size == 1


def _lies_on(x: Tensor, other: Tensor) -> bool:
    if x.grid == other.grid or not x.is_constant or other.grid is None:
        return x.grid == other.grid
    return other.grid.holds(x.data if x.grid is None else x.grid.dequantize(x.data))
