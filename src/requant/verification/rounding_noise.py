"""How much of a model's outputs is its own rounding noise."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from requant.execution.metrics import sqnr_db
from requant.execution.session import Feed, Session, run_all
from requant.execution.stepper import reference_session
from requant.frontend.lift import RAW_OPS, read_grid
from requant.graph.edit import Edit
from requant.graph.names import values_by_name
from requant.graph.nodes import CONTRIB, fixed_values, is_float, nodes_of, op_of, operand, static_shape
from requant.grid import Array
from requant.ops import Kind, before_moves
from requant.support.errors import RunError
from requant.verification.parts import Parts
from requant.verification.replay import Column

ROUNDING_OPS = (
    "QuantizeLinear",
    "DynamicQuantizeLinear",
    *(f"{CONTRIB}.{op}" for op in ("QuantizeLinear", "DynamicQuantizeMatMul")),
)
_FLOAT_NOISE = 2.0**-22
_FEW = 64
_DRAWS = 7
_SCORE_STEP = 2.0**-8
_BOUNDED_OPS = ("Sigmoid", "HardSigmoid", "Softmax", "Tanh")


class RoundingNoise:
    """How far rounding alone moves the model's outputs. Each part costs a run, and is made when it is first asked
    for."""

    def __init__(self, model: ir.Model, feeds: Sequence[Feed]) -> None:
        self._model, self._feeds = model, feeds

    @cached_property
    def parts(self) -> Parts:
        return Parts(self._model, self._feeds)

    @cached_property
    def dithered(self) -> list[Column] | None:
        """The outputs when every value is moved by up to half a step before it is rounded: another rounding, as
        right as the model's own. The noise of a few numbers swings by 20 dB, so then it is the median of several."""
        try:
            draws = [run_all(session := self.dithered_session(), self._feeds)]
            if not any(map(_is_few_floats, draws[0])):
                return draws[0]
            draws += [run_all(session, self._feeds) for _ in range(_DRAWS - 1)]
            wants = run_all(reference_session(self._model), self._feeds)
        except RunError:
            return None
        return [
            sorted(columns, key=partial(sqnr_db, want))[_DRAWS // 2] if _is_few_floats(want) else columns[0]
            for want, *columns in zip(wants, *draws, strict=True)
        ]

    def dithered_session(self) -> Session:
        """A session that gives `dithered` for any feed."""
        edit, rng = Edit(copy := self._model.clone()), np.random.default_rng(0)
        fixed = fixed_values(copy)
        for seed, node in enumerate(nodes_of(copy, *ROUNDING_OPS)):
            if operand(node) not in fixed and is_float(operand(node)):
                _dither(edit, node, seed)
        session = reference_session(copy)
        return lambda feed: session({name: _nudged(array, rng) for name, array in feed.items()})

    def resolution(self, name: str) -> float:
        """An error that says nothing of a tensor, however faint these inputs leave it: the finest step of the grid
        that it lies on, or of 8 bits for a probability."""
        if (value := self._values.get(name)) is None:
            return 0.0
        node, least = before_moves(value, (Kind.MOVE,)).producer(), _SCORE_STEP * _is_score(value)
        if op_of(node) in RAW_OPS and node is not None and not isinstance(grid := read_grid(node), str):
            return max(float(np.abs(grid.scale).min()), least)
        return _SCORE_STEP if op_of(node) in _BOUNDED_OPS else least

    @cached_property
    def _values(self) -> dict[str, ir.Value]:
        return values_by_name(self._model)


def _is_few_floats(column: Column) -> bool:
    arrays = list(map(np.asarray, column))
    return all(array.dtype.kind == "f" for array in arrays) and sum(array.size for array in arrays) < _FEW


def _is_score(value: ir.Value) -> bool:
    """True for a Sigmoid or a product of them, rounded or not. Where calibration saw no detection, its grid is far
    finer than any threshold that is put on it."""
    node = before_moves(value, (Kind.MOVE,)).producer()
    while node is not None and op_of(node) in RAW_OPS:
        node = before_moves(operand(node), (Kind.MOVE,)).producer()
    if node is not None and op_of(node) == "Mul":
        return _is_score(operand(node)) and _is_score(operand(node, 1))
    return op_of(node) in ("Sigmoid", "HardSigmoid")


def _dither(edit: Edit, node: ir.Node, seed: int) -> None:
    x, build = operand(node), edit.at(node)
    if node.op_type == "QuantizeLinear":
        step = build.Cast(_steps(edit, node), to=x.dtype)
    else:
        step = build.Div(build.Sub(build.ReduceMax(x, keepdims=0), build.ReduceMin(x, keepdims=0)), 255)
    noise = build.RandomUniformLike(x, low=-0.5, high=0.5, seed=float(seed))
    edit.set_input(node, 0, build.Add(x, build.Mul(noise, step)))


def _steps(edit: Edit, quantize: ir.Node) -> ir.Value:
    """The step at each element of a QuantizeLinear's input. Its channels may have very different ones."""
    build, scale = edit.at(quantize), operand(quantize, 1)
    if static_shape(scale) in ((), (1,)):
        return build.Reshape(scale, [])
    layout = {name: attr for name, attr in quantize.attributes.items() if name in ("axis", "block_size")}
    ones = build.Expand(np.int8(1), build.Shape(operand(quantize)))
    return build[op_of(quantize).replace("Quantize", "Dequantize")](ones, scale, dtype=scale.dtype, **layout)


def _nudged(array: Array, rng: np.random.Generator) -> Array:
    """Float32 has its own noise, which an ill-conditioned model magnifies."""
    if array.dtype != np.float32:
        return array
    with np.errstate(over="ignore"):  # a mask may hold the lowest float
        nudged = array * (1 + _FLOAT_NOISE * rng.standard_normal(array.shape, np.float32))
    return np.asarray(np.where(np.isfinite(nudged), nudged, array), np.float32)


def rounds_activations(model: ir.Model) -> bool:
    fixed = fixed_values(model)
    return any(operand(node) not in fixed for node in nodes_of(model, *ROUNDING_OPS, *RAW_OPS))
