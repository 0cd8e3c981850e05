"""For each place that is rounded, the other ways to treat it: what each would harm, and the time that it would take."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from requant.accuracy.fixed_noise import with_fixed_noise
from requant.analysis.unquantized import tensors_to_quantize
from requant.costs import LAYER_TIMES, PRODUCTS_PER_FLOAT, WITHOUT_FLOAT_UNIT
from requant.execution.observe import observe
from requant.execution.session import Feed
from requant.graph.constants import array_of, is_constant
from requant.graph.lifted import PAIR
from requant.graph.lower import lowered_copy
from requant.graph.names import values_by_name
from requant.graph.nodes import dims, name_of, op_of, operand, rank, readers
from requant.grid import INT16, UINT16, Array, Grid, Interval, Storage, grid_for_range
from requant.kernels.layer import Layer, layers_of
from requant.ops import rule_of
from requant.passes.job import Job
from requant.passes.quantize.calibrate import measured_grids
from requant.passes.quantize.fill import eight_bit_storage, usual_storage
from requant.passes.quantize.rounding import Rounding
from requant.passes.search import ScoredOption, Step, share_out
from requant.recovery.dynamic import DynamicRounding
from requant.recovery.head import with_fixed_decisions
from requant.recovery.output_noise import OutputNoise
from requant.samples.samples import Samples
from requant.support import progress

Kind = Literal["as it is", "refitted", "run-time scales", "16 bits", "float", "left out"]
_MEASURED, JUDGED, _RANKED = 32, 16, 4
"""How many samples measure ranges, judge a plan, and rank the ways."""
_MOST_BATCHES, _SPLITS = 64, 24
_MOST_VALUES = 1 << 16
_CLIPS = 1.5
"""A range clips if the samples need one so many times as wide."""


@dataclass(frozen=True, eq=False)
class TensorGroup:
    """Tensors that are rounded alike: one and its moved copies, or a layer's weights."""

    name: str
    roundings: tuple[Rounding, ...]
    otherwise: Kind | None = None
    """What it has without them, if that is its only other way."""


class Option(NamedTuple):
    group: TensorGroup
    kind: Kind
    roundings: tuple[Rounding, ...] = ()

    def __str__(self) -> str:
        return str(self.roundings[0]) if self.roundings else self.kind


Plan = dict[TensorGroup, ScoredOption[Option]]


def plan_after(options_by_group: Sequence[Sequence[ScoredOption[Option]]], steps: Sequence[Step[Option]]) -> Plan:
    return {first.option.group: first for first, *_ in options_by_group} | {
        step.after.option.group: step.after for step in steps
    }


def roundings_of(plan: Plan) -> list[Rounding]:
    return [each for scored in plan.values() for each in scored.option.roundings]


def trial_noise(model: ir.Model, roundings: Sequence[Rounding], feeds: Sequence[Feed]) -> OutputNoise:
    """The means to try any of these roundings, with nothing else changing from run to run."""
    steady, feeds = with_fixed_decisions(with_fixed_noise(model), {each.tensor for each in roundings}, feeds)
    return OutputNoise(steady, roundings, feeds)


class Alternatives:
    """`job` has a lifted model in which the groups are not rounded. No options are sought for the `fixed` layers.
    With `new`, the groups have grids that were placed because the target gains from them."""

    def __init__(
        self,
        job: Job,
        groups: Sequence[TensorGroup],
        samples: Samples,
        fixed: Container[str] = (),
        *,
        new: bool = False,
    ) -> None:
        if job.state_ports:  # a ruined model's states would not show how far the unrounded ones reach
            samples = samples.with_states_fed_back(lowered_copy(job.model))
        self._job, self.values, self._samples = job, values_by_name(job.model), samples
        self._layers = {layer.node: layer for layer in layers_of(job.model) if layer.name not in fixed}
        placed = (each.tensor for group in groups for each in group.roundings)
        self._wanted = set(placed if new else map(name_of, tensors_to_quantize(job.model, job.support)))
        self._work: dict[ir.Node, float] = {}
        self._feeds = _most_varied_first(samples.spread(JUDGED))
        self.groups, self._storage = groups, eight_bit_storage(job.target) or usual_storage(job)

    def noise_as_it_is(self) -> float:
        roundings = [each for group in self.groups for each in group.roundings]
        noise = trial_noise(self._job.model, roundings, self._feeds)
        return noise(roundings) if noise.is_finite else math.nan

    def noisiest(self, count: int) -> list[TensorGroup]:
        """By what their roundings do to their own tensors."""
        noises, _ = self._local_noises([Option(group, "as it is", group.roundings) for group in self.groups])
        return [option.group for option in sorted(noises, key=noises.__getitem__, reverse=True)[:count]]

    def rank(self, enough: float) -> tuple[list[list[ScoredOption[Option]]], OutputNoise]:
        """The scored options for each group, and the means to try any plan. Costs are parts of the time in float."""
        progress.step("measuring ranges")
        offered = self._options_offered()
        noises, sizes = self._local_noises([option for options in offered for option in options])
        options_by_group = [
            [option for option in options if self._is_worth_trying(option, options[0], noises)] for options in offered
        ]
        tried = [option for options in options_by_group for option in options if option.roundings]
        noise = trial_noise(self._job.model, [each for option in tried for each in option.roundings], self._feeds)
        done = [0]

        def measure(options: Sequence[Option]) -> float:
            done[0] += 1
            progress.step(f"ranking the Q/DQ pairs, trial {done[0]}")
            return noise([each for option in options for each in option.roundings], _RANKED)

        harms = share_out(self._trial_batches(tried), noises, measure, _SPLITS, enough)
        self._work = {node: self._products(layer, sizes) for node, layer in self._layers.items()}
        total = sum(self._work.values()) + PRODUCTS_PER_FLOAT * sum(sizes.values())
        costs = {
            option: self._time(option, sizes) / max(total, 1) for options in options_by_group for option in options
        }
        return [
            [ScoredOption(option, harms.get(option, 0.0), costs[option]) for option in options]
            for options in options_by_group
        ], noise

    def time_of(self, plan: Plan) -> float:
        """An estimate for the layers with weights, over their time in float. The slowest way sets each one's."""
        times = {node: LAYER_TIMES["as it is"] for node in self._work if is_constant(node.inputs[1])}
        for option in (scored.option for scored in plan.values()):
            for node in self.served(option.group) & times.keys():
                times[node] = max(times[node], self._factor(option))
        total = sum(self._work[node] for node in times)
        return sum(self._work[node] * time for node, time in times.items()) / total if total else 1.0

    def _options_offered(self) -> list[list[Option]]:
        places = {group: self._places(group) for group in self.groups}
        values = [value for group, each in places.items() for value in each if group.otherwise is None]
        grids = measured_grids(self._job, values, self._samples.at_most(_MEASURED), self._storage)
        return [
            [Option(group, "as it is", group.roundings), *self._others(group, places[group], grids)]
            for group in self.groups
        ]

    def _places(self, group: TensorGroup) -> list[ir.Value]:
        """The tensors of a group on which the target gains from a grid."""
        values = [self.values[each.tensor] for each in group.roundings]
        return [value for value in values if value.name in self._wanted or _source(value).name in self._wanted]

    def _others(self, group: TensorGroup, places: list[ir.Value], grids: dict[ir.Value, Grid]) -> Iterator[Option]:
        if group.otherwise is not None:
            yield Option(group, group.otherwise)
            return
        target = self._job.target
        if places and all(value in grids for value in places):
            products = {value: self._matrix_readers(value) for value in places}
            real, span = grids[places[0]].scale.dtype, Interval(0.0, 0.0)
            for value in places:
                span = span.hull(Interval(*grids[value].bounds))

            def option(kind: Kind, span: Interval, storage: Storage) -> Option:
                grid = grid_for_range(span, storage, symmetric=target.symmetric(storage), real=real)
                rows = kind == "run-time scales"
                return Option(group, kind, tuple(Rounding(name_of(v), grid, products[v], rows) for v in places))

            yield option("refitted", span, self._storage)
            kinds = {op_of(node) for value in places for node in readers(value) if node.name in products[value]}
            if all(products.values()) and kinds == {"MatMul"} and real == np.float32:
                yield option("run-time scales", Interval(-1.0, 1.0), self._storage)
            if real == np.float32 and (wide := self._wide_storage(places)):
                # So many codes can spare room for what the samples did not show.
                yield option("16 bits", Interval(2 * span.low, 2 * span.high), wide)
        yield Option(group, "float")

    def _matrix_readers(self, value: ir.Value) -> tuple[str, ...]:
        """If its grid is wanted for matrix products alone, those. Other readers can then have it unrounded."""
        layers = [self._layers[node] for node in readers(value) if node in self._layers]
        plain = all(
            x.op in ("MatMul", "Gemm") and x.input is value and is_constant(x.weight) and rank(x.weight) == 2
            for x in layers
        )
        apart = self._job.target.complete in ("layers", "none") and not _conv_before(value) and (rank(value) or 2) > 1
        return tuple(layer.name for layer in layers) if plain and apart else ()

    def _is_worth_trying(self, option: Option, first: Option, noises: dict[Option, float]) -> bool:
        """A new grid like the old one would only move the noise about, unless it spares other readers."""
        spares = any(0 < len(each.layers) < len(readers(self.values[each.tensor])) for each in option.roundings)
        if option.kind != "refitted" or spares or noises[option] < noises[first] / 2:
            return True
        # A few clipped peaks hardly show in the mean over rows, and may be all that the model has found.
        old, new = first.roundings[0], option.roundings[0]
        return type(old) is Rounding and old.grid.per_tensor and _width(new.grid) > _CLIPS * _width(old.grid)

    def _local_noises(self, options: Sequence[Option]) -> tuple[dict[Option, float], dict[str, int]]:
        """What each way does to its own tensors; and the sizes of those, and of what layers read and write."""
        roundings = [(option, each) for option in options for each in option.roundings]
        values = [self.values[each.tensor] for _, each in roundings]
        values += [value for node in self._layers for value in (operand(node), node.outputs[0])]
        values = [value for value in values if not is_constant(value) and value.graph is self._job.model.graph]
        noises, sizes = dict.fromkeys(options, 0.0), {}
        for tensors in observe(self._job.model, values, self._feeds[:_RANKED]):
            sizes = {name: array.size for name, array in tensors.items()}
            for option, each in roundings:
                array = tensors[each.tensor] if each.tensor in tensors else array_of(self.values[each.tensor])
                noises[option] = max(noises[option], 0.0 if array is None else row_noise(array, each))
        return noises, sizes

    def _trial_batches(self, options: Sequence[Option]) -> list[list[Option]]:
        """Blocks repeat, and a tensor is about as delicate as its like in the other blocks."""
        for depth in (2, 1, 0):
            batches: dict[Hashable, list[Option]] = defaultdict(list)
            for option in options:
                batches[option.kind, _role(self.values[option.group.roundings[0].tensor], depth)].append(option)
            if len(batches) <= _MOST_BATCHES:
                break
        return (
            [[option] for option in options] if len(options) <= _MOST_BATCHES + 2 * _SPLITS else list(batches.values())
        )

    @staticmethod
    def _products(layer: Layer, sizes: dict[str, int]) -> float:
        shape, axis = dims(layer.weight) or [], layer.weight_axis
        if axis is not None and all(shape) and shape:
            depth = math.prod(filter(None, shape)) / (shape[axis] or 1)
        else:
            depth = (dims(layer.input) or [None])[-1] or 64
        return sizes.get(name_of(layer.node.outputs[0]), 0) * depth

    def served(self, group: TensorGroup) -> set[ir.Node]:
        """The layers that need the group's grid: those that read it, and the Convs that write it."""
        values = [self.values[each.tensor] for each in group.roundings]
        makers = {node for value in values if (node := _conv_before(value))}
        for value in values:
            values += [
                each for node in readers(value) if _passes_on(node) for each in node.outputs if each not in values
            ]
        return {*makers, *(node for value in values for node in readers(value))} & self._layers.keys()

    def in_float(self, option: Option) -> set[ir.Node]:
        """The layers that an option takes off the integers."""
        return self.served(option.group) if self._factor(option) == LAYER_TIMES["float"] else set()

    def _factor(self, option: Option) -> float:
        if option.kind == "16 bits" and not self._wide_storage(self._places(option.group)):
            return LAYER_TIMES["float"]
        return LAYER_TIMES.get(option.kind, LAYER_TIMES["as it is"])

    def _wide_storage(self, places: list[ir.Value]) -> Storage | None:
        """Without 16-bit kernels, a matrix product can still take the two bytes apart."""
        target = self._job.target
        splits = (
            all(map(self._matrix_readers, places)) and self._job.support.picks_by_speed and not target.saturating_pairs
        )
        return target.activation_storage(INT16) or (UINT16 if splits else None)

    def _time(self, option: Option, sizes: dict[str, int]) -> float:
        """The time of the layers that the group serves, and of the ops beside it that could stay on integers."""
        # A product of two activations needs two groups, and gains less.
        products = sum(
            self._work[node] * (1 if is_constant(node.inputs[1]) else 0.25) for node in self.served(option.group)
        )
        glue = PRODUCTS_PER_FLOAT * sum(sizes.get(name_of(value), 0) for value in self._places(option.group))
        slow = option.kind == "float" and self._job.target.integer_only
        return (products + glue) * (WITHOUT_FLOAT_UNIT if slow else self._factor(option))


def row_noise(array: Array, rounding: Rounding) -> float:
    """Noise over signal, as the mean over rows: one loud token must not hide what the others lose."""
    rows, rounding = np.atleast_2d(array), rounding.on(array) if isinstance(rounding, DynamicRounding) else rounding
    if rounding.grid.per_tensor and rows.size:
        rows = rows.reshape(-1, rows.shape[-1])
        rows = rows[:: (rows.size // _MOST_VALUES) | 1]
    else:
        rows = array
    with np.errstate(all="ignore"):
        errors = np.square(rounding(rows) - rows.astype(np.float64)).sum(-1)
        ratios = np.atleast_1d(errors / np.square(rows, dtype=np.float64).sum(-1))
    known = ratios[np.isfinite(ratios)]
    return float(known.clip(max=1).mean()) if known.size else 0.0


def _width(grid: Grid) -> float:
    return grid.bounds[1] - grid.bounds[0]


def _source(value: ir.Value) -> ir.Value:
    """Before a pair, or the node that stands in for one."""
    node = value.producer()
    return operand(node) if node is not None and (op_of(node) == PAIR or node.meta.get("was_pair")) else value


def _passes_on(node: ir.Node) -> bool:
    """Whether a grid crosses it, and meets no other."""
    return rule_of(node).commutes and op_of(node) != PAIR and not node.meta.get("was_pair")


def _conv_before(value: ir.Value) -> ir.Node | None:
    node = _source(value).producer()
    while node is not None and _passes_on(node):
        node = operand(node).producer()
    return node if op_of(node) == "Conv" else None


def _role(value: ir.Value, depth: int) -> Hashable:
    def before(value: ir.Value | None, depth: int) -> Hashable:
        node = None if value is None else _source(value).producer()
        return op_of(node), node and depth and tuple(before(each, depth - 1) for each in node.inputs)

    after = frozenset(map(op_of, readers(value))) if depth else ()
    return before(value, depth // 2), after, depth and (dims(value) or [None])[-1]


def _most_varied_first(feeds: list[Feed]) -> list[Feed]:
    """So that the first few come from across the samples."""
    stride = max(1, len(feeds) // _RANKED)
    return [feed for start in range(stride) for feed in feeds[start::stride]]
