"""Public networks with dynamic shapes, their inputs, and a task to score each on."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
import onnx
from classifiers import CLASSIFIERS
from huggingface_hub import hf_hub_download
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


def classifier(name):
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
    return Network(name, CLASSIFIERS[name], calibration, trials, task, scorer)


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
