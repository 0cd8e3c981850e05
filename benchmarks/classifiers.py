"""Image classifiers with timm's weights, as ONNX. Each BatchNorm is folded into its Conv."""

from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


class _Builder:
    def __init__(self, repository):
        self.weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self.nodes, self.constants = [], []

    def op(self, kind, *inputs, **attributes):
        names, number = [], len(self.nodes)
        for item in inputs:
            if isinstance(item, np.ndarray):
                self.constants.append(numpy_helper.from_array(item, f"constant{len(self.constants)}"))
            names.append(item if isinstance(item, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(kind, names, [f"t{number}"], f"{kind}{number}", **attributes))
        return f"t{number}"

    def has(self, name):
        return f"{name}.weight" in self.weights

    def conv(self, x, name, norm, stride=1):
        weights = self.weights
        factor = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + np.float32(1e-5))
        kernel = weights[f"{name}.weight"] * factor[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * factor
        group = len(kernel) if kernel.shape[1] == 1 else 1
        return self.op("Conv", x, kernel, bias, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4, group=group)

    def relu6(self, x):
        return self.op("Clip", x, np.array(0, np.float32), np.array(6, np.float32))

    def model(self, x, head):
        pooled = self.op("Flatten", self.op("GlobalAveragePool", x))
        logits = self.op("Gemm", pooled, self.weights[f"{head}.weight"], self.weights[f"{head}.bias"], transB=1)
        shapes = {"image": ["batch", 3, 224, 224], logits: ["batch", 1000]}
        ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in shapes.items()]
        graph = helper.make_graph(self.nodes, "classifier", *ports, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _resnet(repository, depths):
    net = _Builder(repository)
    x = net.op("Relu", net.conv("image", "conv1", "bn1", 2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths, 1):
        for number in range(depth):
            block, stride, y = f"layer{stage}.{number}", 2 if stage > 1 and not number else 1, x
            strides = (1, stride, 1) if net.has(f"{block}.conv3") else (stride, 1)
            for place, step in enumerate(strides, 1):
                y = net.conv(net.op("Relu", y) if place > 1 else y, f"{block}.conv{place}", f"{block}.bn{place}", step)
            if net.has(f"{block}.downsample.0"):
                x = net.conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = net.op("Relu", net.op("Add", y, x))
    return net.model(x, "fc")


def _mobilenet():
    net = _Builder("timm/mobilenetv2_100.ra_in1k")
    x = net.relu6(net.conv("image", "conv_stem", "bn1", 2))
    x = net.conv(net.relu6(net.conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1")), "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, (depth, stride) in enumerate([(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)], 1):
        for number in range(depth):
            block = f"blocks.{stage}.{number}"
            y = net.relu6(net.conv(x, f"{block}.conv_pw", f"{block}.bn1"))
            y = net.relu6(net.conv(y, f"{block}.conv_dw", f"{block}.bn2", 1 if number else stride))
            y = net.conv(y, f"{block}.conv_pwl", f"{block}.bn3")
            x = net.op("Add", y, x) if number else y
    return net.model(net.relu6(net.conv(x, "conv_head", "bn2")), "classifier")


CLASSIFIERS = {
    "mobilenetv2": _mobilenet,
    "resnet18": partial(_resnet, "timm/resnet18.a1_in1k", (2, 2, 2, 2)),
    "resnet50": partial(_resnet, "timm/resnet50.a1_in1k", (3, 4, 6, 3)),
}
