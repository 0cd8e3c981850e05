"""Say so when a model came in ruined by its own grids. Its result is faithful, and so is as ruined."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from requant.analysis.ruin import REMEDY, evident_ruin
from requant.backends.backend import Backend
from requant.compilation import Compilation
from requant.frontend.opening import lift_model
from requant.graph.edit import copy_of
from requant.graph.interface import Interface
from requant.options import Options
from requant.record import Finding, Report
from requant.samples.samples import Samples
from requant.support.errors import RequantError


def ruin_of_input(compilation: Compilation, *, run: bool, repaired: bool) -> list[Finding]:
    """What `inspect` finds. The samples are tried only if the model may `run`, and a repair has not tried them."""
    findings = list(evident_ruin(lift_model(copy_of(compilation.original), Options(), Report()).model))
    if repaired:
        return [replace(each, notes=(*each.notes, "`--repair` left it as it is"), help="") for each in findings]
    if run and compilation.samples is not None:
        with contextlib.suppress(RequantError):  # verification reports an input that does not run
            findings += measured_ruin(compilation.original, compilation.backend, compilation.samples)
    return findings


def measured_ruin(model: ir.Model, backend: Backend, samples: Samples) -> Iterator[Finding]:
    from requant.recovery.repair import decibels_of
    from requant.recovery.repair_context import RepairContext

    context = RepairContext(model, backend, Options(), samples.at_most(4), Interface(model))
    if context.noise > context.levels.ruined:
        what = "detections" if context.objects else "outputs"
        message = f"with its activation scales, the model's {what} keep only {decibels_of(context.noise):.1f} dB"
        worst = ", ".join(f"`{group.name}`" for group in context.alternatives(context.unrounded.groups).noisiest(3))
        notes = ("that is against the same weights with activations unrounded", f"the coarsest scales are on {worst}")
        yield Finding("ruinous-grid", "warning", message, notes=notes, help=REMEDY)
