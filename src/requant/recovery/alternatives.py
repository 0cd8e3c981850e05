"""For each place that is rounded, the other ways to treat it: what each would harm, and the time that it would take."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from requant.analysis.unquantized import wanted_holes
from requant.execution.observe import observe
from requant.execution.session import Feed
from requant.graph.constants import array_of, is_constant
from requant.graph.lifted import PAIR
from requant.graph.names import values_by_name
from requant.graph.nodes import dims, name_of, op_of, operand, rank, readers
from requant.grid import INT16, UINT16, Array, Grid, Interval, Storage, grid_for_range
from requant.kernels.layer import Layer, layers_of
from requant.ops import rule_of
from requant.passes.job import Job
from requant.passes.quantize.calibrate import measured_grids
from requant.passes.quantize.fill import eight_bit_storage, usual_storage
from requant.passes.quantize.rounding import Rounding
from requant.passes.search import Rung, Step, share_out
from requant.recovery.damage import Damage
from requant.samples.samples import Samples
from requant.support import progress

Kind = Literal["as it is", "refitted", "run-time scales", "16 bits", "float", "left out"]
_TIMES: dict[Kind, float] = {"as it is": 0.3, "refitted": 0.3, "run-time scales": 0.38, "16 bits": 0.62, "float": 1.0}
"""Of a layer, over its time in float. They are estimates, so that a result does not depend on a busy machine."""
_GLUE = 8.0
"""The products that take as long as an op's pass over one float."""
_NO_FLOAT_UNIT = 20.0
_MEASURED, _JUDGED, _RANKED = 32, 16, 4
"""How many samples measure ranges, judge a plan, and rank the ways."""
_MOST_GROUPS, _SPLITS = 64, 24
_MOST_VALUES = 1 << 16


@dataclass(frozen=True, eq=False)
class Site:
    """Tensors that are rounded alike: one and its moved copies, or a layer's weights."""

    name: str
    roundings: tuple[Rounding, ...]
    otherwise: Kind | None = None
    """What it has without them, if that is its only other way."""


class Way(NamedTuple):
    site: Site
    kind: Kind
    roundings: tuple[Rounding, ...] = ()

    def __str__(self) -> str:
        return str(self.roundings[0]) if self.roundings else self.kind


Plan = dict[Site, Rung[Way]]


def plan_after(ladders: Sequence[Sequence[Rung[Way]]], steps: Sequence[Step[Way]]) -> Plan:
    return {first.way.site: first for first, *_ in ladders} | {step.after.way.site: step.after for step in steps}


def roundings_of(plan: Plan) -> list[Rounding]:
    return [each for rung in plan.values() for each in rung.way.roundings]


class Ladders:
    """`job` has a lifted model in which the sites are not rounded. No ways are sought for the `fixed` layers.
    With `new`, the sites are grids that were placed because the target gains from them."""

    def __init__(
        self, job: Job, sites: Sequence[Site], samples: Samples, fixed: Container[str] = (), *, new: bool = False
    ) -> None:
        self._job, self.values, self._samples = job, values_by_name(job.model), samples
        self._layers = {layer.node: layer for layer in layers_of(job.model) if layer.name not in fixed}
        placed = (each.tensor for site in sites for each in site.roundings)
        self._wanted = set(placed if new else map(name_of, wanted_holes(job.model, job.target)))
        self._work: dict[ir.Node, float] = {}
        self._feeds = _most_varied_first(samples.spread(_JUDGED))
        self.sites, self._storage = sites, eight_bit_storage(job.target) or usual_storage(job)

    def damage_as_it_is(self) -> float:
        roundings = [each for site in self.sites for each in site.roundings]
        damage = Damage(self._job.model, roundings, self._feeds)
        return damage(roundings) if damage.is_finite else math.nan

    def noisiest(self, count: int) -> list[Site]:
        """By what their roundings do to their own tensors."""
        noises, _ = self._local_noises([Way(site, "as it is", site.roundings) for site in self.sites])
        return [way.site for way in sorted(noises, key=noises.__getitem__, reverse=True)[:count]]

    def climb(self, enough: float) -> tuple[list[list[Rung[Way]]], Damage]:
        """A ladder for each site, and the means to try any plan. Costs are parts of the time in float."""
        progress.step("measuring ranges")
        offered = self._offered()
        noises, sizes = self._local_noises([way for ways in offered for way in ways])
        ladders = [[way for way in ways if self._is_worth_trying(way, ways[0], noises)] for ways in offered]
        tried = [way for ways in ladders for way in ways if way.roundings]
        damage, done = Damage(self._job.model, (each for way in tried for each in way.roundings), self._feeds), [0]

        def measure(ways: Sequence[Way]) -> float:
            done[0] += 1
            progress.step(f"ranking the Q/DQ pairs, trial {done[0]}")
            return damage([each for way in ways for each in way.roundings], _RANKED)

        harms = share_out(self._groups(tried), noises, measure, _SPLITS, enough)
        self._work = {node: self._products(layer, sizes) for node, layer in self._layers.items()}
        total = sum(self._work.values()) + _GLUE * sum(sizes.values())
        costs = {way: self._time(way, sizes) / max(total, 1) for ways in ladders for way in ways}
        return [[Rung(way, harms.get(way, 0.0), costs[way]) for way in ways] for ways in ladders], damage

    def time_of(self, plan: Plan) -> float:
        """An estimate for the layers with weights, over their time in float. The slowest way sets each one's."""
        times = {node: _TIMES["as it is"] for node in self._work if is_constant(node.inputs[1])}
        for way in (rung.way for rung in plan.values()):
            for node in self.served(way.site) & times.keys():
                times[node] = max(times[node], self._factor(way))
        total = sum(self._work[node] for node in times)
        return sum(self._work[node] * time for node, time in times.items()) / total if total else 1.0

    def _offered(self) -> list[list[Way]]:
        places = {site: self._places(site) for site in self.sites}
        values = [value for site, each in places.items() for value in each if site.otherwise is None]
        grids = measured_grids(self._job, values, self._samples.at_most(_MEASURED), self._storage)
        return [
            [Way(site, "as it is", site.roundings), *self._others(site, places[site], grids)] for site in self.sites
        ]

    def _places(self, site: Site) -> list[ir.Value]:
        """Those of its tensors on which the target gains from a grid."""
        values = [self.values[each.tensor] for each in site.roundings]
        return [value for value in values if value.name in self._wanted or _source(value).name in self._wanted]

    def _others(self, site: Site, places: list[ir.Value], grids: dict[ir.Value, Grid]) -> Iterator[Way]:
        if site.otherwise is not None:
            yield Way(site, site.otherwise)
            return
        target = self._job.target
        if places and all(value in grids for value in places):
            products = {value: self._matrix_readers(value) for value in places}
            real, span = grids[places[0]].scale.dtype, Interval(0.0, 0.0)
            for value in places:
                span = span.hull(Interval(*grids[value].bounds))

            def way(kind: Kind, span: Interval, storage: Storage) -> Way:
                grid = grid_for_range(span, storage, symmetric=target.symmetric(storage), real=real)
                rows = kind == "run-time scales"
                return Way(site, kind, tuple(Rounding(name_of(v), grid, products[v], rows) for v in places))

            yield way("refitted", span, self._storage)
            kinds = {op_of(node) for value in places for node in readers(value) if node.name in products[value]}
            if all(products.values()) and kinds == {"MatMul"} and real == np.float32:
                yield way("run-time scales", Interval(-1.0, 1.0), self._storage)
            if real == np.float32 and (wide := self._wide_storage(places)):
                # So many codes can spare room for what the samples did not show.
                yield way("16 bits", Interval(2 * span.low, 2 * span.high), wide)
        yield Way(site, "float")

    def _matrix_readers(self, value: ir.Value) -> tuple[str, ...]:
        """If its grid is wanted for matrix products alone, those. Other readers can then have it unrounded."""
        layers = [self._layers[node] for node in readers(value) if node in self._layers]
        plain = all(
            x.op in ("MatMul", "Gemm") and x.input is value and is_constant(x.weight) and rank(x.weight) == 2
            for x in layers
        )
        apart = self._job.target.complete in ("layers", "none") and not _conv_before(value) and (rank(value) or 2) > 1
        return tuple(layer.name for layer in layers) if plain and apart else ()

    def _is_worth_trying(self, way: Way, first: Way, noises: dict[Way, float]) -> bool:
        """A new grid like the old one would only move the noise about, unless it spares other readers."""
        spares = any(0 < len(each.layers) < len(readers(self.values[each.tensor])) for each in way.roundings)
        return way.kind != "refitted" or spares or noises[way] < noises[first] / 2

    def _local_noises(self, ways: Sequence[Way]) -> tuple[dict[Way, float], dict[str, int]]:
        """What each way does to its own tensors; and the sizes of those, and of what layers read and write."""
        roundings = [(way, each) for way in ways for each in way.roundings]
        values = [self.values[each.tensor] for _, each in roundings]
        values += [value for node in self._layers for value in (operand(node), node.outputs[0])]
        values = [value for value in values if not is_constant(value) and value.graph is self._job.model.graph]
        noises, sizes = dict.fromkeys(ways, 0.0), {}
        for tensors in observe(self._job.model, values, self._feeds[:_RANKED]):
            sizes = {name: array.size for name, array in tensors.items()}
            for way, each in roundings:
                array = tensors[each.tensor] if each.tensor in tensors else array_of(self.values[each.tensor])
                noises[way] = max(noises[way], 0.0 if array is None else row_noise(array, each))
        return noises, sizes

    def _groups(self, ways: Sequence[Way]) -> list[list[Way]]:
        """Blocks repeat, and a tensor is about as delicate as its like in the other blocks."""
        for depth in (2, 1, 0):
            groups: dict[Hashable, list[Way]] = defaultdict(list)
            for way in ways:
                groups[way.kind, _role(self.values[way.site.roundings[0].tensor], depth)].append(way)
            if len(groups) <= _MOST_GROUPS:
                break
        return [[way] for way in ways] if len(ways) <= _MOST_GROUPS + 2 * _SPLITS else list(groups.values())

    @staticmethod
    def _products(layer: Layer, sizes: dict[str, int]) -> float:
        shape, axis = dims(layer.weight) or [], layer.weight_axis
        if axis is not None and all(shape) and shape:
            depth = math.prod(filter(None, shape)) / (shape[axis] or 1)
        else:
            depth = (dims(layer.input) or [None])[-1] or 64
        return sizes.get(name_of(layer.node.outputs[0]), 0) * depth

    def served(self, site: Site) -> set[ir.Node]:
        """The layers that need the site's grid: those that read it, and the Convs that write it."""
        values = [self.values[each.tensor] for each in site.roundings]
        makers = {node for value in values if (node := _conv_before(value))}
        for value in values:
            values += [
                each for node in readers(value) if _passes_on(node) for each in node.outputs if each not in values
            ]
        return {*makers, *(node for value in values for node in readers(value))} & self._layers.keys()

    def _factor(self, way: Way) -> float:
        if way.kind == "16 bits" and not self._wide_storage(self._places(way.site)):
            return _TIMES["float"]
        return _TIMES.get(way.kind, _TIMES["as it is"])

    def _wide_storage(self, places: list[ir.Value]) -> Storage | None:
        """Without 16-bit kernels, a matrix product can still take the two bytes apart."""
        target = self._job.target
        splits = all(map(self._matrix_readers, places)) and target.complete == "layers" and not target.saturating_pairs
        return target.activation_storage(INT16) or (UINT16 if splits else None)

    def _time(self, way: Way, sizes: dict[str, int]) -> float:
        """Of the layers that the site serves, and of the ops beside it that could stay on integers."""
        # A product of two activations needs two sites, and gains less.
        products = sum(
            self._work[node] * (1 if is_constant(node.inputs[1]) else 0.25) for node in self.served(way.site)
        )
        glue = _GLUE * sum(sizes.get(name_of(value), 0) for value in self._places(way.site))
        slow = way.kind == "float" and self._job.target.integer_only
        return (products + glue) * (_NO_FLOAT_UNIT if slow else self._factor(way))


def row_noise(array: Array, rounding: Rounding) -> float:
    """Noise over signal, as the mean over rows: one loud token must not hide what the others lose."""
    rows = np.atleast_2d(array)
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
