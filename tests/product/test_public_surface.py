"""Programs written against a release must keep working: these lists may grow, and never shrink or change order."""

import inspect

import pytest

import requant
from requant.backends.registry import FORMATS, load_backend
from requant.options import ALLOWANCES

PARAMETERS = {
    "optimize": (
        "model target format exact allow samples scales verify",
        "input_shapes calibration tune standard_ops integer_io channels_last_io float16_limit float16_headroom"
        " strict preprocess metric labels keep_float outputs repair max_drop max_positions input_values states",
    ),
    "inspect": ("model target samples", "input_shapes profile ranges preprocess states"),
    "verify": ("original result samples runtime", "input_shapes preprocess states"),
    "evaluate": ("models samples", "labels metrics runtime preprocess input_shapes states"),
    "race": ("model samples", "allow threads output runtimes seconds input_shapes preprocess states"),
    "quantize": ("x y_scale y_zero_point", "axis block_size output_dtype saturate precision"),
    "dequantize": ("x x_scale x_zero_point", "axis block_size output_dtype"),
    "save_report": ("report path", ""),
    "load_report": ("path", ""),
    "load": ("path threads", "instructions"),
}
CLASSES = "InputError Report RequantError Result Verification VerificationError".split()


def test_nothing_is_public_by_accident():
    assert sorted(requant.__all__) == sorted([*PARAMETERS, *CLASSES])
    assert all(inspect.isclass(getattr(requant, name)) for name in CLASSES)


@pytest.mark.parametrize("name", PARAMETERS)
def test_functions_keep_their_parameters(name):
    positional, keywords = map(str.split, PARAMETERS[name])
    parameters = inspect.signature(getattr(requant, name)).parameters
    assert [key for key, each in parameters.items() if each.kind != each.KEYWORD_ONLY] == positional
    assert set(keywords) <= set(parameters)


def test_option_values_stay():
    assert set("qdq integer primitives float16 relax tflite circle native c".split()) <= set(FORMATS)
    assert {"calibrate", "weights", "merge-grids", "regrid"} <= set(ALLOWANCES)
    for name in "generic ort-x86 ort-x86-vnni ort-arm64 openvino qnn tensorrt".split():
        assert load_backend(name).target.name == name
