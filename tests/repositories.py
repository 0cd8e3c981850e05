"""A tiny text model, and the files that are published with one."""

import json

import numpy as np
from graphs import codes, floats, graph, grid


def text_encoder(shape="B,S"):
    """Its inputs are ids, a mask and token types, under names that say nothing."""
    return graph(
        f"""(int64[{shape}] a, int64[{shape}] b, int64[{shape}] c) => (float[{shape},64] y) {{
            words = Gather(table, a)   kinds = Gather(types, c)   h = Add(words, kinds)
            w = Weight(k, g)   q = MatMul(h, w)   keys = Transpose<perm=[0,2,1]>(h)   scores = MatMul(q, keys)
            seen = Cast<to=1>(b)   row = Unsqueeze(seen, middle)   hidden = Sub(one, row)   penalty = Mul(hidden, low)
            masked = Add(scores, penalty)   shares = Softmax(masked)   y = MatMul(shares, h) }}""",
        table=floats(8, 64), types=floats(2, 64, seed=1), k=codes(64, 64), g=grid(2e-4, 0, np.int8), middle=[1],
        one=1.0, low=-1e4,
    )  # fmt: skip


def write_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(["[UNK]", "the", "cat", "dog", "sat"])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    settings = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(settings))
