"""OpenVINO on x86 CPUs."""

from requant.backends.qdq import QDQ
from requant.backends.record import Engine, Record, deferred

_ENGINE = Engine(
    "openvino",
    "openvino",
    "openvino",
    deferred(f"{__name__}.runtime:runtime"),
    deferred(f"{__name__}.runtime:load_file"),
    QDQ,
    "openvino",
    settings="`INFERENCE_PRECISION_HINT` to `f32` and `DYNAMIC_QUANTIZATION_GROUP_SIZE` to 0",
)
RECORD = Record(
    {"openvino": f"{__name__}.backend:OpenVino"},
    engines=(_ENGINE,),
    keyed_passes={f"{__name__}.backend:KEYED": lambda target: target.saturating_pairs or target.emulated_types},
)
