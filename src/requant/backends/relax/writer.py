"""A TVM IRModule with `R.quantize` and `R.dequantize`, and plain arithmetic for the grids that those lack."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from requant.backends.backend import Artifact
from requant.backends.expand_qdq import expand_qdq
from requant.backends.qdq.primitives import report_overflow
from requant.backends.relax.runtime import TVM, import_module, load, load_saved
from requant.execution.session import require
from requant.graph.atomic import write_atomically
from requant.graph.interface import Interface, fed_inputs
from requant.graph.lower import lower
from requant.graph.nodes import name_of, nodes_of, static_shape
from requant.passes.job import Job
from requant.qdq_ops.signature import Call
from requant.record import Verification
from requant.support.errors import InputError, RunError
from requant.support.installing import how_to_install
from requant.verification.baseline import Baseline, add_regions
from requant.verification.reference import Cases
from requant.verification.runtime import Runtime
from requant.verification.whole import run_whole

_TYPE = ir.DataType
_BYTES, _SHORTS = (_TYPE.INT8, _TYPE.UINT8), (_TYPE.INT16, _TYPE.UINT16)
_FLOAT8 = (_TYPE.FLOAT8E4M3FN, _TYPE.FLOAT8E5M2)
_CODES: dict[tuple[bool, ir.DataType | None], tuple[ir.DataType, ...]] = {
    (True, _TYPE.FLOAT): (*_BYTES, *_SHORTS),
    (True, _TYPE.FLOAT16): _BYTES,
    (False, _TYPE.FLOAT): (*_BYTES, *_SHORTS, *_FLOAT8, _TYPE.INT32),
    (False, _TYPE.FLOAT16): (*_BYTES, *_FLOAT8),
}
"""By whether the op quantizes, and by the type of its real values."""


@dataclass(frozen=True)
class RelaxArtifact:
    model: Any
    """A `tvm.IRModule`."""
    source: ir.Model
    """What it was imported from. Regions are cut from this."""

    def verify(self, baseline: Baseline) -> Verification:
        def check(record: Verification, cases: Cases) -> None:
            session = load_saved(self._text(), [name_of(value) for value in fed_inputs(self.source)])
            saved = replace(TVM, load=lambda model: session if model is self.source else load(model))
            cases, (outputs,) = run_whole(record, baseline.reference, self.source, saved, cases)
            add_regions(record, baseline.intended, self.source, cases.feeds, TVM)
            baseline.add_outputs(record, cases, outputs)

        return baseline.verify(check, TVM.name)

    def load(self, runtime: Runtime) -> None:
        """Building the module again would take far longer than scoring it."""

    def save(self, path: Path) -> None:
        write_atomically(path, self._text().encode())

    def _text(self) -> str:
        return str(require("tvm", "relax").ir.save_json(self.model))


def emit(job: Job, interface: Interface) -> Artifact:
    _require_working_serializer()
    editor = job.editor
    report_overflow(editor)
    lower(editor.respell(), contrib=True)  # the importer pays no heed to domains
    expand_qdq(editor, keeps=_relax_has)
    for node in nodes_of(job.model, "QuantizeLinear"):  # what is left divides in float32, and may not say so
        editor.respell().set_attributes(node, precision=None)
    interface.restore(editor.respell())
    try:
        module = import_module(job.model)
    except RunError as error:
        symbolic = any(static_shape(value) is None for value in fed_inputs(job.model))
        raise InputError(
            error.message, ("`--input-shape` helps if symbolic sizes are the cause" if symbolic else "")
        ) from error
    module["main"] = module["main"].with_attr("output_names", interface.output_names)
    return RelaxArtifact(module, job.model)


def _require_working_serializer() -> None:
    """TVM 0.27 permits newer versions of its FFI package than it works with, and `save_json` then ends the process."""
    tvm, ffi = (require(module, "relax").__version__ for module in ("tvm", "tvm_ffi"))
    if tvm.startswith("0.27.") and not ffi.startswith("0.1.14"):
        message = f"TVM {tvm} crashes when it saves a module with apache-tvm-ffi {ffi}"
        raise InputError(message, how_to_install(["apache-tvm-ffi<0.1.15"]))


def _relax_has(call: Call) -> bool:
    """Relax has one axis, whose length it must be able to prove. It divides in the type of the values, and float16
    cannot hold the limits of 16-bit codes. TVM's importer has no way to ask for float8 codes, but reads them."""
    output = call.output_type()
    codes, real = (output, call.x.dtype) if call.quantizes else (call.x.dtype, output)
    if call.block_size or real != call.scale.dtype or codes not in _CODES.get((call.quantizes, real), ()):
        return False
    if call.quantizes and (call.precision or _TYPE.FLOAT) != real:
        return False
    sizes, scale = call.x.shape, call.scale.shape
    if sizes is None or (call.zero_point is not None and call.zero_point.shape != scale):
        return False
    if not -len(sizes) <= call.axis < len(sizes):
        return scale == () and call.axis == 1
    return scale == () or (isinstance(sizes[call.axis], int) and scale == (sizes[call.axis],))
