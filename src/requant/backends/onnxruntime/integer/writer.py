"""ONNX with integer ops in place of pairs: QLinearConv and its kin, lookup tables, and data movement on codes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.backends.backend import Artifact, OnnxArtifact
from requant.backends.onnxruntime.floats import prepare_float_ops
from requant.backends.onnxruntime.integer.arithmetic import write_arithmetic
from requant.backends.onnxruntime.integer.codes import coded, quantizer_of
from requant.backends.onnxruntime.integer.embeddings import gather_before_dequantizing
from requant.backends.onnxruntime.integer.movement import align_joins, move_codes, read_codes, spell_global_max_pools
from requant.backends.onnxruntime.integer.pointwise import collapse_scale_ops, match_constant_types, requantize_by_table
from requant.backends.onnxruntime.integer.ports import open_ports
from requant.backends.onnxruntime.integer.qlinear import write_layers
from requant.backends.onnxruntime.integer.tables import write_softmaxes, write_tables
from requant.backends.onnxruntime.integer.transposed import convolve_transposed
from requant.backends.onnxruntime.overflow import ChoosingArtifact, guard_weights
from requant.backends.onnxruntime.versions import report_version, serve_oldest
from requant.backends.tied_weights import store_equal_weights_once
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import is_constant
from requant.graph.edit import Edit
from requant.graph.interface import Interface
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, is_kept
from requant.graph.lower import lower, split_pairs
from requant.graph.nodes import SIZE_OPS, bodies, is_float, name_of, nodes_of, op_of
from requant.grid import Grid
from requant.kernels.layer import LAYER_OPS
from requant.passes.job import Job
from requant.passes.legalize.opset import cap_opset
from requant.passes.manager import Pass, PassManager, Step, editing, respelling
from requant.passes.stages import Stage
from requant.record import Finding, Verification
from requant.support.errors import InputError
from requant.verification.baseline import Baseline, check_onnx
from requant.verification.reference import Cases

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


@dataclass(frozen=True)
class _CodedArtifact(OnnxArtifact):
    """A model that takes and gives codes. It is verified through its twin, which converts at both ends."""

    twin: ir.Model
    inputs: dict[str, Grid]
    outputs: dict[str, Grid]

    def verify(self, baseline: Baseline) -> Verification:
        def check(record: Verification, cases: Cases) -> None:
            feeds = check_onnx(baseline, self.twin, record, cases).feeds
            ours, twin = (baseline.runtime.load(baseline.fit(each)) for each in (self.model, self.twin))
            for feed in feeds:
                codes = ours({**feed, **{name: grid.quantize(feed[name]) for name, grid in self.inputs.items()}})
                for value, got, want in zip(self.model.graph.outputs, codes, twin(feed), strict=False):
                    grid = self.outputs.get(name_of(value))
                    if not np.array_equal(got if grid is None else grid.dequantize(got), want):
                        text = f"the quantized values of the output `{value.name}` are not those of its floats"
                        record.fail_at(text, name_of(value))

        return baseline.verify(check)


def emit(job: Job, interface: Interface) -> Artifact:
    editor = job.editor
    PassManager(job).run(_WRITE)
    if not editor.options.integer_io:
        return ChoosingArtifact(OnnxArtifact(_finished(editor.respell(), job, interface)))
    twin = _finished(Edit(job.model.clone()), job, interface)
    grids = open_ports(job, interface.output_names)
    return ChoosingArtifact(_CodedArtifact(_finished(editor.respell(), job, interface), twin, *grids))


def _finished(edit: Edit, job: Job, interface: Interface) -> ir.Model:
    standard = job.editor.options.standard_ops
    lower(edit, contrib=not standard)
    serve_oldest(edit, job)
    store_equal_weights_once(edit)
    guard_weights(edit, job)
    interface.restore(edit)
    for node in nodes_of(edit.model) if standard else ():
        if node.domain not in _STANDARD_DOMAINS:
            message = f"{op_of(node)} `{node.name}` came with the model, and is not a standard op"
            raise InputError(message, "export the model with standard ops, or leave out `--standard-ops`")
    if edit.model is job.model:
        cap_opset(job)
        report_version(job)
    return edit.model


def _list_float_ops(job: Job) -> None:
    """Layers have findings of their own."""
    editor, scaling = job.editor, job.layers.float_scaling
    for node in nodes_of(editor.model):
        if (
            op_of(node) in (QUANTIZE, DEQUANTIZE, "Identity", *SIZE_OPS, *RAW_OPS, *LAYER_OPS)
            or bodies(node)
            or is_kept(node)
        ):
            continue
        inputs = [value for value in node.inputs if value is not None and is_float(value) and not is_constant(value)]
        outputs = [value for value in node.outputs if is_float(value)]
        if not inputs and not outputs:
            continue
        loose = [value for value in inputs if coded(value) is None]
        loose += [value for value in outputs if quantizer_of(value) is None]
        if node in scaling:
            if not scaling[node]:
                continue
            message = f"layer `{node.name}` sums integers, and scales the sums to floats"
        else:
            message = f"{node.op_type} `{node.name}` stays in float"
        note = (
            f"`{loose[-1].name}` is not quantized"
            if loose
            else "it has no integer form for these quantization parameters"
        )
        editor.find(Finding("stays-float", "note", message, name_of(node), (note,)))


_WRITE: Step = (
    Pass(editing(spell_global_max_pools), needs=Stage.LAYERS_DECIDED),
    Pass(respelling(split_pairs), gives=Stage.PAIRS_SPLIT),
    Pass((editing(gather_before_dequantizing), editing(align_joins)), needs=Stage.PAIRS_SPLIT),
    Pass((editing(move_codes), editing(read_codes)), needs=Stage.PAIRS_SPLIT, gives=Stage.CODES_MOVED),
    Pass((editing(convolve_transposed), write_layers), needs=Stage.CODES_MOVED, gives=Stage.MATRICES_WRITTEN),
    editing(write_tables),
    Pass(editing(match_constant_types), when=lambda job: not job.editor.options.standard_ops),
    Pass(
        tuple(map(editing, (write_arithmetic, write_softmaxes, collapse_scale_ops, move_codes))),
        needs=Stage.MATRICES_WRITTEN,
    ),
    _list_float_ops,
    editing(requantize_by_table),  # only what has no table is left, and gets a fence
    prepare_float_ops,
)
