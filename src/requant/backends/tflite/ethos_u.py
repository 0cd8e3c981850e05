"""A TFLite file for Ethos-U NPUs. TFLite Micro checks its values, and Vela says what the NPU takes."""

from dataclasses import replace

from requant.backends.backend import Artifact
from requant.backends.tflite.dialect import ETHOS_U
from requant.backends.tflite.micro import MicroArtifact
from requant.backends.tflite.runtimes import vela
from requant.graph.interface import Interface
from requant.passes.job import Job
from requant.record import Finding, Verification
from requant.report.units import count
from requant.support.errors import RunError
from requant.verification.baseline import Baseline


def emit(job: Job, interface: Interface) -> Artifact:
    return _EthosArtifact(job, interface, ETHOS_U)


class _EthosArtifact(MicroArtifact):
    def verify(self, baseline: Baseline) -> Verification:
        record = super().verify(baseline)
        if not vela.is_installed():
            record.notes.append(
                "Vela is not installed, so what the NPU takes is not known; the `ethos-u` extra brings it"
            )
        elif record.status != "failed":
            try:
                self._report(record, vela.place(self.model, self._job.target.accelerator))
            except RunError as error:
                record.fail_to_run("the NPU's compiler refuses the result", error.message)
        return record

    def _report(self, record: Verification, placement: vela.Placement) -> None:
        record.npu = npu = placement.estimate
        if (footprint := (report := self._job.editor.report).footprint) is not None:
            report.footprint = replace(footprint, arena_bytes=placement.arena_bytes, operators=placement.operators)
        record.notes.append(
            f"{npu.compiler} puts {count(npu.npu_operators, 'operator')} on the {npu.accelerator} and "
            f"{npu.cpu_operators} on the CPU. It estimates {npu.cycles:,} cycles for the NPU's, with "
            f"{npu.sram_bytes / 1024:,.0f} KiB of SRAM and {npu.external_bytes / 1024:,.0f} KiB of flash or DRAM"
        )
        left = [op for op in self._read_back().program.operators if op.outputs[0].name in placement.reasons]
        for operator in left:
            message = f"{operator.node_type} `{operator.node}` stays on the CPU"
            note = f"Vela, of its {ETHOS_U.name_of(operator.kind)}: {placement.reasons[operator.outputs[0].name]}"
            self._job.editor.find(Finding("stays-on-cpu", "warning", message, operator.node, (note,)))
        if npu.cpu_operators and not left:
            message = f"Vela leaves {count(npu.cpu_operators, 'operator')} to the CPU, and gives no reason"
            self._job.editor.find(Finding("stays-on-cpu", "warning", message))
