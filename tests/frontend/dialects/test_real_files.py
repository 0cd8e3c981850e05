import numpy as np
import onnx
import pytest
from dialects import standard
from graphs import SHARED, feeds

import requant

MODELS = {
    "dialects/inc_shufflenetv2_qoperator.onnx": "integer operators",
    "dialects/ortdyn_gru_policy.onnx": "dynamic quantization",
    "dialects/qonnx_espcn_subpixel.onnx": "QONNX quantizers",
    "odd/ortq_micro_kws_qoperator.onnx": "integer operators",
    "odd/ortq_olive_mnist_dynamic.onnx": "dynamic quantization",
}


@pytest.mark.parametrize("name", MODELS)
def test_a_published_file_is_named_and_compiles_to_standard_ops_and_to_tflite(name):
    if not (path := SHARED / "models" / name).exists():
        pytest.skip("needs the shared models")
    assert requant.inspect(path, profile=False).before.dialect.startswith(MODELS[name])
    standard(model := onnx.load(path))
    pytest.importorskip("ai_edge_litert")
    if "gru" not in name:
        samples = {key: np.stack([array]) for key, array in feeds(model, 1)[0].items()}
        report = requant.optimize(model, format="tflite", samples=samples).report
        assert report.verification.passed and all(layer.integer for layer in report.layers)
