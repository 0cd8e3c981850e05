"""Perplexity and time of decoders that are fed token by token, each with its own cache, in ONNX Runtime.

    python benchmarks/decoding.py TOKENS MODEL...

TOKENS is an .npy of token ids, or an .npz with `input_ids`. Ratios are against the first model.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from requant.decoders.roles import Roles
from requant.frontend.opening import open_model


class Decoder:
    def __init__(self, path, threads):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        model = open_model(path)
        pairs = [(cache.past, model.graph.outputs[cache.place]) for cache in Roles(model).caches]
        if not pairs:
            raise SystemExit(f"{path} has no cache")
        self.presents = [present.name for _, present in pairs]
        self.empty = {
            past.name: np.zeros((1, past.shape[1], 0, past.shape[3]), past.dtype.numpy()) for past, _ in pairs
        }
        self.inputs = [value.name for value in self.session.get_inputs()]

    def step(self, tokens, cache):
        """The last token's logits, the longer cache, and the CPU time."""
        past = next(iter(cache.values())).shape[2]
        places = np.arange(past + len(tokens))[None]
        feed = {"input_ids": tokens[None], "position_ids": places[:, past:], "attention_mask": np.ones_like(places)}
        feed = {name: (feed | cache)[name] for name in self.inputs}
        start = time.process_time()
        logits, *presents = self.session.run(["logits", *self.presents], feed)
        return logits[0, -1], dict(zip(cache, presents, strict=True)), time.process_time() - start


def measure(decoders, tokens, prompt):
    """For each decoder: its perplexity, and its median times of a prompt and of a token. They take turns."""
    losses, steps, caches = [], [], [decoder.empty for decoder in decoders]
    for at in range(len(tokens) - 1):
        turn = [decoder.step(tokens[at : at + 1], cache) for decoder, cache in zip(decoders, caches, strict=True)]
        logits, caches, times = zip(*turn, strict=True)
        losses.append([np.logaddexp.reduce(row.astype(np.float64)) - row[tokens[at + 1]] for row in logits])
        steps.append(times)
    prompts = [[decoder.step(tokens[:prompt], decoder.empty)[2] for decoder in decoders] for _ in range(15)]
    return np.stack([np.exp(np.mean(losses, 0)), np.median(prompts, 0) * 1e3, np.median(steps, 0) * 1e3], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--prompt", type=int, default=64, help="the length of the prompt that is timed")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    tokens = np.load(arguments.tokens)
    tokens = (tokens["input_ids"] if arguments.tokens.suffix == ".npz" else tokens).ravel().astype(np.int64)
    rows = measure([Decoder(path, arguments.threads) for path in arguments.models], tokens, arguments.prompt)
    print("| Model | Perplexity | Prompt, ms | Token, ms |\n|---|---|---|---|")
    for path, row in zip(arguments.models, rows, strict=True):
        cells = (f"{value:.2f} ({value / first:.3f})" for value, first in zip(row, rows[0], strict=True))
        print("|", " | ".join([path.name, *cells]), "|")


if __name__ == "__main__":
    main()
