"""Qualcomm's Hexagon NPUs, through ONNX Runtime's QNN provider."""

from requant.backends.record import Engine, Record, deferred

RECORD = Record(
    {"qnn": f"{__name__}.backend:Qnn"},
    engines=(Engine("qnn", "onnxruntime_qnn", "qnn", deferred(f"{__name__}.runtime:runtime")),),
    keyed_passes={f"{__name__}.backend:KEYED": lambda target: target.ties == "up" or target.rescaling != "exact"},
)
