"""requant's own kernels inside ONNX Runtime. It is the one back end that builds on two others."""

from requant.backends.record import Engine, Record, deferred

LIBRARY_ENDING = ".kernels"
"""What the stem of a model's library has after the model's own."""

RECORD = Record(
    {"ort-native": f"{__name__}.backend:OrtNative"},
    engines=(
        Engine("ort-native", "ziglang", "native", None, deferred(f"{__name__}.library:load"), ending=LIBRARY_ENDING),
    ),
)
