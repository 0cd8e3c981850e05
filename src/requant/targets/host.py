"""Which ONNX Runtime target this machine is."""

import functools
import platform

from requant.ops.unsigned import kernels_overflow


@functools.cache
def host_target() -> str:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "ort-arm64"
    return "ort-x86" if kernels_overflow() else "ort-x86-vnni"
