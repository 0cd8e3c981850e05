"""Run by the Python of rknn-toolkit2, in a folder with model.onnx and inputs.npz. It writes outputs.npz, and its log
lists the operators."""

import numpy as np
from rknn.api import RKNN

toolkit = RKNN(verbose=True)
toolkit.config(target_platform="rk3588", disable_rules=["fuse_concat_conv"])
assert toolkit.load_onnx("model.onnx") == 0
assert toolkit.build(do_quantization=False) == 0
assert toolkit.init_runtime() == 0
columns = list(np.load("inputs.npz").values())
runs = [toolkit.inference(list(feed), data_format=["nchw"] * len(feed)) for feed in zip(*columns, strict=True)]
np.savez("outputs.npz", *map(np.stack, zip(*runs, strict=True)))
