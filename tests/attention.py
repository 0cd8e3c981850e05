"""One attention layer with rotary positions, a mask and a cache, in the spellings that exporters use."""

import numpy as np
from graphs import graph, grid

WIDTH = 8
LOWEST = np.finfo(np.float32).min

ANGLES = {
    "broadcast": "u = Unsqueeze(position_ids, last) f = Cast<to=1>(u) half = Mul(f, frequencies)",
    "cast first": "f = Cast<to=1>(position_ids) u = Unsqueeze(f, last) half = Mul(frequencies, u)",
    "outer product": """u = Unsqueeze(position_ids, one) f = Cast<to=1>(u) upright = MatMul(column, f)
        half = Transpose<perm=[0,2,1]>(upright)""",
    "counted": """p = Shape<start=1,end=2>(past_key) t = Shape<start=1,end=2>(attention_mask) from = Squeeze(p, first)
        to = Squeeze(t, first) r = Range(from, to, unit) u = Reshape(r, lying) f = Cast<to=1>(u)
        half = MatMul(f, row)""",
}
_SLOTS = "slots = Unsqueeze(attention_mask, one)"
_OPEN = f"{_SLOTS} open = Greater(slots, none)"
_SHUT = f"{_SLOTS} real = Cast<to=1>(slots) shut = Sub(whole, real)"
MASKS = {
    "chosen": f"{_OPEN} bias = Where(open, nothing, lowest) masked = Add(scores, bias)",
    "filled": f"{_OPEN} masked = Where(open, scores, lowest)",
    "multiplied": f"{_SHUT} bias = Mul(shut, lowest) masked = Add(scores, bias)",
    "older": f"{_SHUT} bias = Mul(shut, older) masked = Add(bias, scores)",
    "then biased": f"{_OPEN} bias = Where(open, nothing, lowest) b = Add(scores, bias) masked = Add(b, scores)",
    "given": "bias = Unsqueeze(attention_mask, one) masked = Add(scores, bias)",
}


def attention(angles="broadcast", mask="chosen", dtype=np.int16, stated_past=False):
    scale = 1 / np.iinfo(dtype).max
    frequencies = (100.0 ** -np.linspace(0, 1, WIDTH // 2)).astype(np.float32)
    text = f"""(float[batch,new,{WIDTH}] x, int64[batch,new] position_ids,
        {"float" if mask == "given" else "int64"}[batch,total] attention_mask, float[batch,past,{WIDTH}] past_key)
        => (float[batch,new,slots] weights, float[batch,rows,{WIDTH}] present_key) {{
        {ANGLES[angles]} angle = Concat<axis=-1>(half, half) c = Cos(angle) cos = Mul(c, whole) sin = Sin(angle)
        xq = Pair(x, g) a = Mul(xq, cos) aq = Pair(a, g) d = Mul(xq, sin) dq = Pair(d, g)
        k = Add(aq, dq) key = Pair(k, g)
        {"old = Pair(past_key, other)" if stated_past else "old = Identity(past_key)"}
        present_key = Concat<axis=1>(old, key) keys = Transpose<perm=[0,2,1]>(present_key)
        s = MatMul(key, keys) scores = Pair(s, wide) {MASKS[mask]} weights = Softmax(masked) }}"""
    constants = {
        **{"frequencies": frequencies, "column": frequencies[None, :, None], "row": frequencies[None]},
        **{"first": [0], "one": [1], "last": [2], "lying": [1, -1, 1], "unit": 1, "none": 0},
        **{"nothing": 0.0, "whole": 1.0, "lowest": LOWEST, "older": -1e4},
        **{name: grid(top * scale, 0, dtype) for name, top in {"g": 1.5, "other": 1.7, "wide": 6.0}.items()},
    }
    return graph(text, **constants)


def step(past, new=1, *, start=None, masked=0, seed=0, additive=False):
    """A feed whose first `masked` slots are padding."""
    rng, mask = np.random.default_rng(seed), np.ones((1, past + new), np.int64)
    mask[:, :masked] = 0
    return {
        "x": rng.uniform(-0.9, 0.9, (1, new, WIDTH)).astype(np.float32),
        "position_ids": np.arange(new)[None] + (past if start is None else start),
        "attention_mask": np.where(mask, 0, LOWEST).astype(np.float32) if additive else mask,
        "past_key": rng.uniform(-1, 1, (1, past, WIDTH)).astype(np.float32),
    }


def shapes_of(feed):
    return {name: array.shape for name, array in feed.items()}
