"""The dialects that a network is quantized in, and the ways to run each."""

import logging
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_static

import requant
from requant.backends.openvino.runtime import compile_file

_LAYERS = ["Conv", "Gemm", "MatMul"]
_ON_INPUTS = {"OpTypesToExcludeOutputQuantization": _LAYERS, "AddQDQPairToWeight": True, "QuantizeBias": False}
DIALECTS = {
    "uint8": {"per_channel": True, "activation_type": QuantType.QUInt8},
    "int8 everywhere": {},
    "gpu style": {
        "per_channel": True,
        "op_types_to_quantize": _LAYERS,
        "extra_options": {**_ON_INPUTS, "ActivationSymmetric": True},
    },
    "a16w8": {"per_channel": True, "op_types_to_quantize": _LAYERS, "activation_type": QuantType.QUInt16},
}


def float_file(network, folder):
    if not (path := folder / f"{network.name}.onnx").exists():
        onnx.save(network.build(), path)
    return path


def quantized_file(network, dialect, folder):
    if not (path := folder / f"{network.name}.{dialect}.onnx").exists():
        logging.disable(logging.WARNING)
        reader = SimpleNamespace(get_next=partial(next, iter(network.calibration), None))
        quantize_static(float_file(network, folder), path, reader, **DIALECTS[dialect])
    return path


def in_onnxruntime(path, threads, *, optimize=True, **switches):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Sessions take turns, so the threads of one must not spin through the turn of the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, value in switches.items():
        options.add_session_config_entry(f"session.{name}", value)
    return partial(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run, None)


def in_openvino(path, threads):
    request = compile_file(path, threads).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def _with_requant(source, feeds, path):
    samples = {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}
    requant.optimize(source, samples=samples, allow=["calibrate"]).save(path)


def _with_onnxslim(source, feeds, path):
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), path)


def _with_onnxsim(source, feeds, path):
    import onnxsim

    onnx.save(onnxsim.simplify(onnx.load(source))[0], path)


def _with_onnxscript(source, feeds, path):
    import onnxscript.optimizer

    onnx.save(onnxscript.optimizer.optimize(onnx.load(source)), path)


REWRITERS = {
    "onnxslim": _with_onnxslim,
    "onnxsim": _with_onnxsim,
    "onnxscript": _with_onnxscript,
    "requant": _with_requant,
}
RUNNERS = {
    "as it is": in_onnxruntime,
    "int8 allowed": partial(in_onnxruntime, qdqisint8allowed="1"),
    "x64 precision": partial(in_onnxruntime, x64quantprecision="1"),
    "OpenVINO": in_openvino,
}
