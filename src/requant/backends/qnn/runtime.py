"""Qualcomm's NPU through ONNX Runtime: the HTP emulator on x86, and the chip itself where there is one."""

import functools
import json
from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime

from requant.execution.ort_child import Loaded
from requant.execution.scratch import scratch_folder
from requant.execution.session import Session, load_in_child, require
from requant.support.errors import RunError, as_run_error
from requant.targets import Target
from requant.verification.runtime import Runtime, Tolerance

_FLOAT_CLASS = 2
"""The high byte of a QNN data type."""
_CONVERSIONS = ("Quantize", "Dequantize")
# The NPU evaluates curves from tables, holds its multipliers in few bits, and computes floats in half precision.
# A 16-bit layer drops the low byte of its sum, and before Hexagon v73 also that of the constant which it adds.
_TOLERANCE = Tolerance(steps=4, share=2**-9, float_db=40, half_db=30, dropped_counts=512, multiplier_error=2**-11)


def runtime(target: Target | None) -> Runtime:
    return Runtime("qnn", load, _TOLERANCE, remarks=remarks, has_cpu_fallback=True)


def load(model: ir.Model, threads: int = 0) -> Session:
    """What the NPU refuses runs on the CPU: verification loads fragments, which may end in a lone conversion."""
    return load_in_child("QNN", _open, model, True, threads, {})


def float_ops(model: ir.Model) -> Counter[str]:
    """The ops that the NPU computes in float, which it does without a word. A `RunError` if it refuses any node."""
    with scratch_folder() as folder:
        load_in_child("QNN", _open, model, False, 0, {"dump_json_qnn_graph": "1", "json_qnn_graph_dir": str(folder)})
        dumps = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
    return Counter(
        node["type"]
        for graph in (dump["graph"] for dump in dumps if "graph" in dump)
        for node in graph["nodes"].values()
        if node["type"] not in _CONVERSIONS
        if any(graph["tensors"][name]["data_type"] >> 8 == _FLOAT_CLASS for name in node["input_names"])
    )


def remarks(model: ir.Model) -> list[str]:
    try:
        floats = float_ops(model)
    except RunError:
        return ["QNN refuses the model with CPU fallback off, so it was checked with some nodes on the CPU"]
    counts = ", ".join(f"{count} {op}" for op, count in sorted(floats.items()))
    return [f"QNN takes the whole model with CPU fallback off, and computes {counts or 'no op'} in float"]


@functools.cache
def _provider() -> tuple[list[Any], str]:
    qnn = require("onnxruntime_qnn", "qnn")
    name = qnn.get_ep_name()
    if not any(device.ep_name == name for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(name, qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == name], qnn.get_qnn_htp_path()


def _open(source: Path | bytes, fallback: bool, threads: int, settings: dict[str, str]) -> Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if fallback else "1")
    devices, backend = _provider()
    with as_run_error("QNN", "load"):
        chosen = {"backend_path": backend, "offload_graph_io_quantization": "0", **settings}
        options.add_provider_for_devices(devices, chosen)
        return Loaded(onnxruntime.InferenceSession(source, options, enable_fallback=False))
