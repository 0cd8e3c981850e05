"""requant's own kernels inside ONNX Runtime. It is the one back end that builds on two others."""

from requant.backends.record import Engine, Record, deferred

LIBRARY_ENDING = ".kernels"
"""Added to a model's stem to name its library: `fast.onnx` has `fast.kernels.so`."""

RECORD = Record(
    {"ort-native": f"{__name__}.backend:OrtNative"},
    engines=(
        Engine("ort-native", "ziglang", "native", None, deferred(f"{__name__}.library:load"), ending=LIBRARY_ENDING),
    ),
)
