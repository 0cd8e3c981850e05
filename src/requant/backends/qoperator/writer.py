"""ONNX with integer ops in place of pairs: QLinearConv and its kin, lookup tables, and data movement on codes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from requant.backends.artifact import Artifact, OnnxArtifact
from requant.backends.qoperator.arithmetic import write_arithmetic
from requant.backends.qoperator.codes import coded, quantizer_of
from requant.backends.qoperator.embeddings import gather_before_dequantizing
from requant.backends.qoperator.floats import prepare_float_ops
from requant.backends.qoperator.joins import align_joins
from requant.backends.qoperator.movement import move_codes
from requant.backends.qoperator.pointwise import collapse_scale_ops, match_constant_types, requantize_by_table
from requant.backends.qoperator.ports import open_ports
from requant.backends.qoperator.qlinear import write_layers
from requant.backends.qoperator.readers import read_codes, spell_global_max_pools
from requant.backends.qoperator.softmax import write_softmaxes
from requant.backends.qoperator.tables import write_tables
from requant.backends.qoperator.transposed import convolve_transposed
from requant.errors import InputError, RunError
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import is_constant
from requant.graph.editor import Edit, Editor
from requant.graph.interface import Interface
from requant.graph.lower import lower, split_pairs
from requant.graph.nodes import DEQUANTIZE, QUANTIZE, bodies, is_float, name_of, nodes_of, op_of
from requant.graph.save import save
from requant.grid import Grid
from requant.ops.layers import LAYER_OPS
from requant.passes.job import Job
from requant.record import Finding, Report, Verification
from requant.runtimes.session import loader_for
from requant.verification.baseline import Baseline, fail, verify_onnx

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


@dataclass(frozen=True)
class _CodedArtifact:
    """A model that takes and gives codes. It is verified through its twin, which converts at both ends."""

    model: ir.Model
    twin: ir.Model
    runtime: str
    inputs: dict[str, Grid]
    outputs: dict[str, Grid]

    def verify(self, baseline: Baseline) -> Verification:
        record = verify_onnx(baseline, self.twin, self.runtime)
        if record.status != "passed":
            return record
        _, feeds, _ = replace(baseline, before_loss=None).start(self.runtime)
        try:
            ours, twin = map(loader_for(self.runtime), (self.model, self.twin))
            for feed in feeds:
                codes = ours({**feed, **{name: grid.quantize(feed[name]) for name, grid in self.inputs.items()}})
                for value, got, want in zip(self.model.graph.outputs, codes, twin(feed), strict=True):
                    grid = self.outputs.get(name_of(value))
                    if not np.array_equal(got if grid is None else grid.dequantize(got), want):
                        fail(record, f"the codes of the output `{value.name}` are not those of its floats")
        except RunError as error:
            fail(record, f"the result does not run on codes. {error.message}")
        return record

    def save(self, path: Path) -> None:
        save(self.model, path)


def emit(job: Job, interface: Interface) -> Artifact:
    editor = job.editor
    _write_integer_ops(job)
    _list_float_ops(editor)
    requantize_by_table(editor)  # only what has no table is left, and gets a fence
    prepare_float_ops(job)
    if not editor.options.integer_io:
        return OnnxArtifact(_finished(editor.respell(), editor, interface), job.target.runtime)
    twin = _finished(Edit(job.model.clone()), editor, interface)
    grids = open_ports(editor, interface.output_names)
    return _CodedArtifact(_finished(editor.respell(), editor, interface), twin, job.target.runtime, *grids)


def _write_integer_ops(job: Job) -> None:
    editor = job.editor
    spell_global_max_pools(editor)
    split_pairs(editor.respell())
    gather_before_dequantizing(editor)
    align_joins(editor)
    move_codes(editor)
    read_codes(editor)
    convolve_transposed(editor)
    _restate_layers(editor.report, write_layers(job))
    write_tables(editor)
    if not editor.options.standard_ops:
        match_constant_types(editor)
    write_arithmetic(editor)
    write_softmaxes(editor)
    collapse_scale_ops(editor)
    move_codes(editor)


def _finished(edit: Edit, editor: Editor, interface: Interface) -> ir.Model:
    standard = editor.options.standard_ops
    lower(edit, contrib=not standard)
    interface.restore(edit)
    for node in nodes_of(edit.model) if standard else ():
        if node.domain not in _STANDARD_DOMAINS:
            message = f"{op_of(node)} `{node.name}` came with the model, and is not a standard op"
            raise InputError(message, "export the model with standard ops, or leave out `--standard-ops`")
    return edit.model


def _restate_layers(report: Report, integer: set[str]) -> None:
    """The stock was taken for QDQ. Integer ops by name cover more layers on some targets, and fewer on others."""
    for position, status in enumerate(report.layers):
        if status.node in integer and not status.integer:
            report.layers[position] = replace(status, integer=True, cause="")
            report.findings[:] = [f for f in report.findings if (f.node, f.code) != (status.node, status.cause)]
        elif status.integer and status.node not in integer:
            report.layers[position] = replace(status, integer=False, cause="no-kernel")
            note = "`--exact` refuses integer kernels, or ONNX has none for its grids"
            message = f"{status.op} `{status.node}` stays in float"
            report.findings.append(Finding("no-kernel", "warning", message, status.node, (note,)))


def _list_float_ops(editor: Editor) -> None:
    """Layers have findings of their own."""
    for node in nodes_of(editor.model):
        if op_of(node) in (QUANTIZE, DEQUANTIZE, "Identity", "Shape", "Size", *RAW_OPS, *LAYER_OPS) or bodies(node):
            continue
        inputs = [value for value in node.inputs if value is not None and is_float(value) and not is_constant(value)]
        outputs = [value for value in node.outputs if is_float(value)]
        if not inputs and not outputs:
            continue
        loose = [value for value in inputs if coded(value) is None]
        loose += [value for value in outputs if quantizer_of(value) is None]
        if node.meta.get("part_of_layer"):
            if not node.meta.get("scales_sums"):
                continue
            message = f"layer `{node.name}` sums integers, and scales the sums to floats"
        else:
            message = f"{node.op_type} `{node.name}` stays in float"
        note = f"`{loose[-1].name}` has no grid" if loose else "it has no integer form on these grids"
        editor.find(Finding("stays-float", "note", message, name_of(node), (note,)))
