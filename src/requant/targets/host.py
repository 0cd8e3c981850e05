"""Which ONNX Runtime target this machine is."""

import functools
import platform

import numpy as np


@functools.cache
def host_target() -> str:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "ort-arm64"
    return "ort-x86" if _kernels_saturate() else "ort-x86-vnni"


def _kernels_saturate() -> bool:
    """Ask the kernel itself: CPU flags are not readable everywhere, and do not say what the runtime uses."""
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["": 13]>
        probe (uint8[4, 2] x) => (int32[4, 1] y) <int8[2, 1] w = {127, 127}> { y = MatMulInteger(x, w) }
    """)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return bool((session.run(None, {"x": np.full((4, 2), 255, np.uint8)})[0] != 2 * 255 * 127).any())
