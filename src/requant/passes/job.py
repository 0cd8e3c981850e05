"""Everything that a pass may consult, and all that passes hand each other besides the graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx_ir as ir

from requant.analysis.support import Cause, KernelSupport
from requant.graph.editor import Editor
from requant.graph.names import values_by_name
from requant.grid import Grid
from requant.kernels.layer import Layer
from requant.passes.choices import Choices
from requant.passes.ledger import LayerLedger
from requant.passes.quantize.rounding import Rounding
from requant.passes.stages import Progress
from requant.record import RewriteName
from requant.samples.samples import Samples
from requant.support.errors import InputError
from requant.tables import Entry
from requant.targets import Target


class ProposedGrid(NamedTuple):
    """A grid for an unquantized tensor, which a lossy pass will place."""

    grid: Grid
    how: Literal["calibrated", "table"]


class DynamicShapeModel(NamedTuple):
    """A lifted decoder with the sizes that its file leaves free, and samples of all sizes."""

    model: ir.Model
    samples: Samples


@dataclass(frozen=True)
class Job:
    editor: Editor
    support: KernelSupport
    samples: Samples | None = None
    """What scales are measured on: the user's samples, with the extremes that follow from them."""
    dynamic: DynamicShapeModel | None = None
    """What is measured where sizes were fixed, so that the graphs for prefill and decode get the same grids."""
    cache_ports: Sequence[tuple[ir.Value, int]] = ()
    """Each past, and the place of its present among the outputs, whose names do not last."""
    state_ports: Sequence[tuple[ir.Value, int]] = ()
    """The same for the states of a streaming model."""
    progress: Progress = field(default_factory=Progress)
    choices: Choices = field(default_factory=Choices)
    layers: LayerLedger = field(default_factory=LayerLedger)
    proposed: dict[ir.Value, ProposedGrid] = field(default_factory=dict)
    """In running order."""
    scales: dict[str, Entry] = field(default_factory=dict)
    unused_scales: dict[str, str] = field(default_factory=dict)
    """The entries of the scale table that came to nothing, each with the reason."""

    unmeasured: dict[str, str] = field(default_factory=dict)
    """By the name of an unquantized tensor or of a node beside it, why calibration gave it no grid."""

    unfitted: set[str] = field(default_factory=set)
    """The pairs whose grids the target cannot take, and which were spared a new one."""

    once_dynamic: set[str] = field(default_factory=set)
    """The nodes that read a tensor which the model rounded on a scale found at run time, until that was dropped."""

    plan: tuple[Rounding, ...] | None = None
    """Under a budget, the roundings that take the place of the usual ones. No pass then backs off by itself."""
    scaled: dict[str, ir.Value] = field(default_factory=dict)
    """For those of them with run-time scales, the tensor with its rows scaled."""
    placed: dict[str, Grid] = field(default_factory=dict)
    """By tensor, the new grids that a budget may take back."""
    widened: frozenset[str] = frozenset()
    """The tensors that calibration gives 16 bits, because 8 cost too much accuracy."""

    @property
    def model(self) -> ir.Model:
        return self.editor.model

    @property
    def target(self) -> Target:
        return self.support.target

    @property
    def calibrates(self) -> bool:
        return "calibrate" in self.editor.options.allow and self.samples is not None

    @property
    def has_integer_ports(self) -> bool:
        return self.editor.options.integer_io or self.target.integer_io

    def measuring(self, values: list[ir.Value]) -> list[tuple[ir.Model, list[ir.Value], Samples]]:
        """The models in which to watch these values, each with its share of them and its samples."""
        names = values_by_name(self.dynamic.model) if self.dynamic else {}
        shares = [(self.model, [value for value in values if value.name not in names], self.samples)]
        if self.dynamic:
            shares.insert(
                0, (self.dynamic.model, [value for value in values if value.name in names], self.dynamic.samples)
            )
        return [(model, some, samples) for model, some, samples in shares if some and samples is not None]

    def unquantized_port(self, role: str, name: str, cause: str) -> InputError:
        """The error for an input or output that must hold integers, and cannot."""
        other = "set `integer_io = false` in a target file" if self.target.integer_io else "leave out `--integer-io`"
        if self.samples is None:
            remedy = f"`--samples FILE` measures a missing scale; or {other}"
        else:
            remedy = f"the samples gave it no scale that the format takes; {other}"
        return InputError(f"the {role} `{name}` cannot hold integers: {cause}", remedy)

    def has_done(self, rewrite: RewriteName) -> bool:
        return any(each.name == rewrite for each in self.editor.report.rewrites)

    def why_float(self, layer: Layer) -> Cause | None:
        return self.layers.pinned.get(layer.name) or self.support.why_float(layer)
