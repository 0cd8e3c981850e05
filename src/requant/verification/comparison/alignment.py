"""Make the original round wherever the result does, so that what is left between them is a fault.

A result may have grids that the original lacks, other grids in the place of its own, and rounded weights. Each
makes another function, whose error would drown a fault or pass for one. So the reference adopts them.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.execution.segments import can_cross
from requant.frontend.codes import DQ, Q, same_step
from requant.graph.lifted import DEQUANTIZE, PAIR, Origin, grid_of, node_grid
from requant.graph.lower import lowered_copy
from requant.graph.names import values_by_name
from requant.graph.nodes import is_float, name_of, needs, op_of, operand, produced_by, producer_of, readers, sole_reader
from requant.grid import Grid, Interval
from requant.record import RegionCheck
from requant.verification.comparison import weights
from requant.verification.comparison.matching import Clue, base_name, match
from requant.verification.comparison.version import Version, dequantized
from requant.verification.regions import can_cut, has_run_time_grid
from requant.verification.replay import Anchor


@dataclass(frozen=True, eq=False)
class NewGrid:
    """A grid of the result that the original lacks, or has in another size."""

    tensor: str
    """The original's tensor, before rounding."""
    node: ir.Node
    grid: Grid
    old: Grid | None
    window: Interval
    """The part of the tensor's range that the original's outputs depend on."""


class Alignment:
    def __init__(self, original: Version, result: Version, distrusted: Collection[str] = ()) -> None:
        """The result's tensors that are named in `distrusted` are matched with nothing."""
        self._original, self._result = original, result
        self._edit = original.editor.respell()
        self._matching = match(original, result)
        self._altered = False
        self._real = self._real_values()
        self._settled: set[ir.Node] = set()
        """The original's pairs, and the result's quantizers, that have their like in the other."""
        self._unsure: set[ir.Node] = set()
        self.anchors: dict[ir.Value, Anchor] = {}
        self.new_grids: list[NewGrid] = []
        self.rounded_layers: list[str] = []
        self.wrong_weights: list[RegionCheck] = []
        self._align_weights()
        self._distrust_rounded_constants()
        self._align_tensors(distrusted)
        self._align_run_time_codes(distrusted)
        loose = self._loose_names()
        self.reference = lowered_copy(original.lifted) if self._altered else original.model
        self._known = {name for name, value in values_by_name(self.reference).items() if can_cross(value)}
        self.anchors = {value: anchor for value, anchor in self.anchors.items() if anchor.reference in self._known}
        outputs = zip(original.lifted.graph.outputs, self.reference.graph.outputs, strict=True)
        self.loose = loose | {name_of(lowered) for lifted, lowered in outputs if lifted.name in loose}
        """Names of tensors in whose regions one model rounds and the other could not be made to."""

    @property
    def matched_by_name(self) -> bool:
        return self._matching.by_name

    @property
    def stated_steps(self) -> int:
        """How many different scales the original's activations have."""
        return len(self._original.steps)

    def states(self, grid: Grid) -> bool:
        return self._original.has_step(grid)

    def float_anchor(self, value: ir.Value, name: str) -> Anchor | None:
        real = self._real.get(name)
        if real is None or value.dtype is None or not can_cross(value):
            return None
        real = real if (pair := sole_reader(real, PAIR)) is None else pair.outputs[0]
        grid = grid_of(real)
        return Anchor(name_of(real), grid if grid is not None and grid.stable else None, real=value.dtype.numpy())

    def inner_anchors(self, nodes: list[ir.Node]) -> dict[ir.Value, Anchor]:
        """Cuts at the float tensors inside a region. What only a Q reads may lack a Relu that the grid implies."""
        values = (value for node in nodes if node.op_type != DQ for value in node.outputs if is_float(value))
        inner = [v for v in values if v not in self.anchors and any(n.op_type != Q for n in readers(v))]
        found = {value: self.float_anchor(value, name_of(value)) for value in inner if self.matched_by_name}
        return {value: anchor for value, anchor in found.items() if anchor and anchor.reference in self._known}

    def _real_values(self) -> dict[str, ir.Value]:
        """From each name in the original to the float tensor of its lifted copy that holds those values."""
        lifted = values_by_name(self._original.lifted)
        real = {name: lifted[name] for name in self._original.activations if is_float(lifted.get(name))}
        for codes, grids in self._original.codes.items():
            names = [name_of(value) for value in dequantized(codes)]
            twin = next((real[name] for name in names if name in real), None)
            if twin is None and (source := lifted.get(name_of(codes))) is not None:
                # Between integer ops no float tensor exists, so one is made to compare with.
                twin = self._edit.lifted(DEQUANTIZE, source, grids[0].full, hint=f"{codes.name}_real")
                self._altered = True
            for name in [name_of(codes), *names, base_name(name_of(codes))] if twin is not None else ():
                real.setdefault(name, twin)  # type: ignore[arg-type]
        for node in self._original.model.graph:
            if op_of(node) == "Identity" and name_of(operand(node)) in real:
                real.setdefault(name_of(node.outputs[0]), real[name_of(operand(node))])
        return real

    def _align_weights(self) -> None:
        theirs = {name_of(node): node for node in self._original.layers}
        has_floats = any(layer.stored is None and not grid_of(layer.weight) for layer in self._original.views.values())
        for node in self._result.layers:
            twin, ours = theirs.get(self._matching.layers.get(name_of(node), "")), weights.weight_of(self._result, node)
            wanted = None if twin is None else weights.weight_of(self._original, twin)
            view = None if twin is None else self._original.views.get(name_of(twin))
            if ours is None:
                continue
            if view is None or wanted is None or wanted.shape != ours.shape:
                self._unsure.update([node] if has_floats and ours.stored is not None else [])
            elif weights.on_one_grid(wanted, ours):
                continue
            elif weights.same_codes(wanted, ours):
                self.wrong_weights += filter(None, [weights.wrong_scales(view, node, wanted, ours)])
            elif weights.adopt_rounding(self._edit, view, self._result.views.get(name_of(node)), wanted, ours):
                self.rounded_layers.append(name_of(node))
                self._unsure.add(node)  # quantizers also adjust the bias, to make up for the rounding
                self._altered = True

    def _distrust_rounded_constants(self) -> None:
        """Ops other than layers, such as an LSTM, whose constants only the result has rounded."""
        plain = {name_of(node) for node in self._original.model.graph if not self._original.reads_coded_constant(node)}
        others = (
            node for node in self._result.model.graph if node.name in plain and node.name not in self._result.views
        )
        self._unsure.update(filter(self._result.reads_coded_constant, others))

    def _align_tensors(self, distrusted: Collection[str]) -> None:
        pending, shared = {}, {}
        for value, clues in self._matching.clues.items():
            clues = [clue for clue in clues if clue.name in self._real and value.name not in distrusted]
            if not clues or (value.consumers() and all(node.op_type == "Clip" for node in value.consumers())):
                continue
            if clues[0].grid is None:
                self._anchor(value, self.float_anchor(value, clues[0].name))
            elif found := next(filter(None, map(self._on_grid, clues)), None):
                self._anchor(value, Anchor(name_of(found[0]), found[1], rounded=True))
                shared[value] = produced_by(found[0], PAIR)
            else:
                pending[value] = clues[0]
        for value, pair in shared.items():  # the result may give a stated grid to more readers
            if pair is not None and len(readers(real := operand(pair))) > 1:
                more = [node for node in self._rounded_readers(value, real) if op_of(node) != PAIR]
                self._round_for(more, value, real, node_grid(pair))
        for value, clue in pending.items():
            self._anchor(value, Anchor(name_of(self._adopt_grid(value, clue)), clue.grid))

    def _align_run_time_codes(self, distrusted: Collection[str]) -> None:
        for name, ours in self._result.activations.items():
            theirs = self._original.activations.get(name)
            alike = theirs is not None and theirs.dtype == ours.dtype and has_run_time_grid(theirs)
            if alike and self.matched_by_name and name not in distrusted and has_run_time_grid(ours):
                self._anchor(ours, Anchor(name))

    def _anchor(self, value: ir.Value, anchor: Anchor | None) -> None:
        if anchor is None:
            return
        self._settled.update(filter(None, [value.producer(), produced_by(self._real.get(anchor.reference), PAIR)]))
        if can_cut(value):
            self.anchors[value] = anchor

    def _on_grid(self, clue: Clue) -> tuple[ir.Value, Grid] | None:
        """The original's own rounding of the tensor, and the grid that makes the result's codes of it."""
        real, ours = self._real[clue.name], clue.grid
        assert ours is not None
        for value in (real, *(node.outputs[0] for node in readers(real) if op_of(node) == PAIR)):
            if (theirs := grid_of(value)) is None:
                continue
            # To fit float16, a tensor and its grid may both have been scaled by a power of two.
            halved = ours.scale.dtype == np.float16 != theirs.scale.dtype and theirs.stable
            factor = 2.0 ** round(math.log2(theirs.step / ours.step)) if halved else 1.0
            if same_step(theirs, ours.times(factor) if halved else ours):
                return value, replace(ours, scale=theirs.scale)
        return None

    def _adopt_grid(self, codes: ir.Value, clue: Clue) -> ir.Value:
        real, node = self._real[clue.name], producer_of(codes)
        assert clue.grid is not None and real.dtype is not None
        grid = replace(clue.grid, scale=clue.grid.scale.astype(real.dtype.numpy()))
        pair = (produced_by(real, PAIR) if clue.after_rounding else None) or sole_reader(real, PAIR)
        replaced = pair is not None and (pair is real.producer() or not self._result.has_step(node_grid(pair)))
        if pair is not None and replaced and pair not in self._settled:
            self.new_grids.append(NewGrid(name_of(operand(pair)), node, grid, node_grid(pair), Interval()))
            self._edit.set_grid(pair, grid)
            self._altered = True
            return pair.outputs[0]
        if not self._original.has_step(grid):
            self.new_grids.append(NewGrid(name_of(real), node, grid, None, downstream_tolerance(real).window))
        self._round_for(self._rounded_readers(codes, real), codes, real, grid)
        return real

    def _rounded_readers(self, codes: ir.Value, real: ir.Value) -> list[ir.Node]:
        """The original's readers of a tensor that, in the result, see it only through these codes."""
        after = [*codes.consumers(), *(reader for value in dequantized(codes) for reader in value.consumers())]
        if _is_only_form(codes):
            # A leaky Relu can be computed as a Max of two tensors, each rounded where the original's is not.
            split = any(node.op_type == "Max" for node in after)
            return [node for node in readers(real) if not (split and node.op_type in ("LeakyRelu", "PRelu"))]
        names = {self._matching.layers.get(name_of(node), name_of(node)) for node in after}
        return [node for node in readers(real) if node.name in names]

    def _round_for(self, nodes: list[ir.Node], codes: ir.Value, real: ir.Value, grid: Grid) -> None:
        if real.is_graph_output() and _is_only_form(codes):
            self._edit.pair_for_all(real, grid, Origin("table"))
        elif uses := [(node, index) for node, index in real.uses() if node in nodes]:
            rounded = self._edit.pair(real, grid, Origin("table"))
            for node, index in uses:
                self._edit.set_input(node, index, rounded)
        else:
            return
        self._altered = True

    def _loose_names(self) -> set[str]:
        original, result = self._original, self._result
        cuts = {anchor.reference for anchor in self.anchors.values()}
        dropped = {n for n in original.lifted.graph if op_of(n) == PAIR and not result.has_step(node_grid(n))}
        names = {name_of(value) for value in _reached(original.lifted, dropped - self._settled, cuts)}
        extra = {codes.producer() for codes, grids in result.codes.items() if not any(map(original.has_step, grids))}
        extra -= {node for node in extra if node and all(n.op_type == "Clip" for n in node.successors())}
        if not any(map(_rounds_by_itself, original.model.graph)):
            extra |= {node for node in result.model.graph if _rounds_by_itself(node)}
        starts = {node for node in extra if node is not None and node not in self._settled} | self._unsure
        reached = _reached(result.model, starts, set(map(name_of, self.anchors)))
        outputs = zip(result.model.graph.outputs, original.lifted.graph.outputs, strict=True)
        names |= {name_of(theirs) for ours, theirs in outputs if ours in reached}
        return names | {anchor.reference for value, anchor in self.anchors.items() if value in reached}


def _is_only_form(codes: ir.Value) -> bool:
    """Whether the result has this tensor only as these codes, and not also as floats or on another grid."""
    node = producer_of(codes)
    while node.op_type == "Clip" and (earlier := operand(node).producer()) is not None:
        node = earlier
    if node.op_type != Q:
        return True
    alike = all(other.op_type == Q and other.inputs[1:] == node.inputs[1:] for other in readers(operand(node)))
    return alike and not operand(node).is_graph_output()


def _rounds_by_itself(node: ir.Node) -> bool:
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return node.op_type.startswith("DynamicQuantize") or any(value.dtype in halves for value in node.outputs)


def _reached(model: ir.Model, starts: set[ir.Node], cuts: set[str]) -> set[ir.Value]:
    """What these nodes write, and what follows from it up to the next cuts."""
    reached: set[ir.Value] = set()
    for node in model.graph if starts else ():
        if node in starts or any(value in reached and value.name not in cuts for value in needs(node)):
            reached.update(node.outputs)
    return reached
