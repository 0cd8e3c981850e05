"""Two public networks with dynamic shapes, their inputs, and a task to score each on."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file
from sklearn.datasets import load_digits, load_sample_images
from sklearn.linear_model import RidgeClassifierCV
from tokenizers import Tokenizer

MINILM = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Network:
    name: str
    build: Callable
    calibration: list
    """Feeds that quantizers and requant may see."""
    trials: dict
    """Other feeds, by a label for their shape."""
    task: str
    scorer: Callable
    """From a model's reference, to a function that scores versions of that model."""


def _resnet_graph():
    """ResNet-18 with timm's weights, and each BatchNorm folded into its Conv."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes, constants = [], []

    def op(kind, *inputs, **attributes):
        names = []
        for item in inputs:
            if isinstance(item, np.ndarray):
                constants.append(numpy_helper.from_array(item, f"constant{len(constants)}"))
            names.append(item if isinstance(item, str) else constants[-1].name)
        nodes.append(helper.make_node(kind, names, [f"t{len(nodes)}"], f"{kind}{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def conv(x, name, norm, stride):
        factor = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + np.float32(1e-5))
        kernel = weights[f"{name}.weight"] * factor[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * factor
        return op("Conv", x, kernel, bias, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)

    x = op("MaxPool", op("Relu", conv("image", "conv1", "bn1", 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = conv(op("Relu", conv(x, f"{block}.conv1", f"{block}.bn1", stride)), f"{block}.conv2", f"{block}.bn2", 1)
        skip = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = op("Relu", op("Add", y, skip))
    x = op("Gemm", op("Flatten", op("GlobalAveragePool", x)), weights["fc.weight"], weights["fc.bias"], transB=1)
    shapes = {"image": ["batch", 3, 224, 224], x: ["batch", 1000]}
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "resnet18", *ports, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def resnet():
    def feed(images):
        normal = (np.asarray(images) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"image": np.ascontiguousarray(normal.transpose(0, 3, 1, 2), np.float32)}

    def digit(index):
        return feed([np.kron(digits.images[index] / 16, np.ones((28, 28)))[..., None].repeat(3, 2)])

    def scorer(reference):
        def logits(session, indices):
            return np.concatenate([session(digit(index))[0] for index in indices])

        train, test = range(600), range(600, 1000)
        probe = RidgeClassifierCV(np.logspace(-1, 3, 5)).fit(logits(reference, train), digits.target[train])
        return lambda session: probe.score(logits(session, test), digits.target[test])

    digits, photos, rng = load_digits(), load_sample_images().images, np.random.default_rng(0)
    corners = rng.integers(200, size=(24, 2))
    crops = [photos[n % 2][y : y + 224, 2 * x : 2 * x + 224] / 255 for n, (y, x) in enumerate(corners)]
    calibration = [*(feed([crop]) for crop in crops[4:]), *map(digit, range(10))]
    trials = {"batch 1": feed(crops[:1]), "batch 4": feed(crops[:4])}
    task = "accuracy on 400 handwritten digits, of a linear probe fitted to the reference's logits on 600 others"
    return Network("resnet18", _resnet_graph, calibration, trials, task, scorer)


def minilm():
    def build():
        model = onnx.version_converter.convert_version(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")), 21)
        model.ir_version = 10
        return model

    def feed(windows):
        ids = np.array([[101, *window, 102] for window in windows])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    def score(session):
        def embed(windows):
            vectors = np.concatenate([session(feed([window]))[0].mean(1) for window in windows])
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

        firsts, seconds = (embed(edge[part] for edge in edges) for part in (slice(30), slice(30, 60)))
        return np.mean((firsts @ seconds.T).argmax(1) == np.arange(len(edges)))

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    texts = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in re.split(r"\n\n", topic))
    encoded = [tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids for text in texts]
    long = [tokens for tokens in encoded if len(tokens) >= 60]
    edges, stream = long[:200], [token for tokens in long[200:] for token in tokens]
    windows = np.reshape(stream[: 36 * 126], (36, 126))
    trials = {"1 x 128 tokens": feed(windows[:1]), "4 x 32 tokens": feed(windows[:4, :30])}
    task = "how often the start of a paragraph of Python's manual finds its continuation among 200"
    return Network("minilm", build, [feed([window]) for window in windows[4:]], trials, task, lambda _: score)
