"""NVIDIA's TensorRT."""

from requant.backends.record import Record

RECORD = Record({"tensorrt": f"{__name__}.backend:TensorRT"})
