"""ONNX Runtime on the CPU: QDQ in the forms that its kernels run fastest, and ONNX with integer ops."""

from requant.backends.qdq import QDQ
from requant.backends.record import COMMON_OPTIONS, Engine, Format, Record, deferred

_INTEGER_OPTIONS = ("standard_ops", "integer_io", *COMMON_OPTIONS)
RECORD = Record(
    {"onnxruntime": f"{__name__}.backend:OnnxRuntime", "qoperator": f"{__name__}.backend:QOperator"},
    (
        Format(
            "integer", "onnx-integer", deferred(f"{__name__}.integer.writer:emit"), options=_INTEGER_OPTIONS, timed=True
        ),
    ),
    (
        Engine(
            "onnxruntime",
            "onnxruntime",
            "",
            deferred(f"{__name__}.runtime:runtime"),
            deferred(f"{__name__}.runtime:load"),
            QDQ,
            "ort-cpu",
        ),
    ),
)
