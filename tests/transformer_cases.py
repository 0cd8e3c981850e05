"""Parts of transformers with free sizes, as exporters and quantizers write them."""

from typing import NamedTuple

import numpy as np
from graphs import codes, floats, graph, grid

LOWEST = np.finfo(np.float32).min


class Attention(NamedTuple):
    scores: str = "s = Mul(p, factor)"
    """From the product `p` to the scores `s`. It may read the float mask `m` and the boolean one `b`."""
    weights: str = "w = Softmax(s)"
    mask: str = "n,1,1,t"
    pairs: str = ""
    """Which of q, k and v are quantized."""
    heads: tuple = (4, 4)
    depth: int = 24


_ROUNDED = "e = Softmax(s)   w = Pair(e, shares)"
ATTENTIONS = {
    "plain": Attention(),
    "padding": Attention("d = Div(p, factor)   s = Add(d, m)"),
    "a row for each query": Attention("s = Add(m, p)", mask="n,1,u,t", depth=7),
    "a bias for each head": Attention("a = Add(p, m)   s = Mul(a, factor)", mask="1,4,u,t"),
    "filled": Attention("s = Where(b, lowest, p)"),
    "kept, then biased": Attention("f = Where(b, p, lowest)   s = Add(f, m)", mask="1,1,u,t"),
    "guarded": Attention(
        "s = Where(b, p, never)", "e = Softmax(s)   bad = IsNaN(e)   w = Where(bad, zero, e)", "n,1,u,t"
    ),
    "shared heads": Attention("s = Add(p, m)", mask="n,1,u,t", heads=(4, 2)),
    "one head of keys": Attention(heads=(4, 1)),
    "quantized keys": Attention("s = Add(p, m)", pairs="qk", depth=13),
    "quantized throughout": Attention("r = Pair(p, wide)   s = Mul(r, factor)", _ROUNDED, pairs="qkv", depth=18),
    "rounded weights": Attention(weights=_ROUNDED),
}


def attention_model(case):
    """`n` batches of `u` queries and `t` keys. The queries come with their rows before their heads."""
    (heads, shared), depth = case.heads, case.depth
    ports = f"float[n,u,{heads},{depth}] xq, float[n,{shared},t,{depth}] xk, float[n,{shared},t,{depth}] xv"
    rounded = " ".join(f"{x}0 = " + (f"Pair(x{x}, g{x})" if x in case.pairs else f"Identity(x{x})") for x in "qkv")
    repeat = "Gather<axis=1>({}0, repeats)" if 1 < shared < heads else "Identity({}0)"
    return graph(
        f"""({ports}, float[{case.mask}] m, bool[{case.mask}] b) => (float[n,{heads},u,{depth}] y) {{
            {rounded}   q = Transpose<perm=[0,2,1,3]>(q0)   k1 = {repeat.format("k")}   v = {repeat.format("v")}
            k = Transpose<perm=[0,1,3,2]>(k1)   p = MatMul(q, k)   {case.scores}   {case.weights}
            y = MatMul(w, v) }}""",
        gq=grid(1 / 32, 120), gk=grid(1 / 32, 140), gv=grid(1 / 32, 7, np.int8), wide=grid(0.3, 131),
        shares=grid(1 / 255), repeats=np.arange(shared).repeat(heads // shared), factor=0.4, zero=0.0,
        lowest=LOWEST, never=-np.inf,
    )  # fmt: skip


def attention_feed(case, n, u, t):
    (heads, shared), depth = case.heads, case.depth
    mask = [{"n": n, "u": u, "t": t}.get(size) if size.isalpha() else int(size) for size in case.mask.split(",")]
    kept = floats(*mask, seed=4) > -0.5
    feed = {"xq": floats(n, u, heads, depth), "xk": floats(n, shared, t, depth, seed=1)}
    return feed | {"xv": floats(n, shared, t, depth, seed=2), "m": np.where(kept, floats(*mask), LOWEST), "b": kept}


def dynamic_layer(name, source, result):
    """As ONNX Runtime's dynamic quantizer writes a MatMul and its bias."""
    return f"""{name}q, {name}s, {name}z = DynamicQuantizeLinear({source})
        {name}i = MatMulInteger({name}q, {name}w, {name}z, {name}wz)   {name}f = Cast<to=1>({name}i)
        {name}u = Mul({name}s, {name}ws)   {name}p = Mul({name}f, {name}u)   {result} = Add({name}b, {name}p)"""


def dynamic_constants(name, inputs, outputs, dtype=np.int8):
    seed, zero = sum(map(ord, name)), 0 if dtype == np.int8 else 117
    return {
        f"{name}w": (codes(inputs, outputs, low=-110, high=110, seed=seed).astype(int) + zero).astype(dtype),
        f"{name}wz": np.array(zero, dtype),
        f"{name}ws": np.abs(floats(outputs, seed=seed)) / 90 / inputs**0.5 + 1e-4,
        f"{name}b": floats(outputs, spread=0.1, seed=seed),
    }


def encoder(width=32, heads=2, words=8, longest=160):
    """One dynamically quantized BERT layer, with the size arithmetic of PyTorch's exporter."""

    def norm(source, result):
        return f"""{result}m = ReduceMean({source}, last)   {result}c = Sub({source}, {result}m)
            {result}2 = Pow({result}c, two)   {result}v = ReduceMean({result}2, last)   {result}e = Add({result}v, eps)
            {result}r = Sqrt({result}e)   {result}n = Div({result}c, {result}r)   {result} = Mul({result}n, gain)"""

    ports = ", ".join(
        f"int64[batch_size,sequence_length] {name}" for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    split = "{0}1 = Reshape({0}0, apart)   {0}2 = Transpose<perm={1}>({0}1)"
    layers = {"a": (width, width), "b": (width, width), "c": (width, width), "up": (width, 70), "down": (70, width)}
    return graph(
        f"""({ports}) => (float[batch_size,sequence_length,{width}] last_hidden_state) {{
            sizes = Shape(input_ids)   length = Gather(sizes, second)   places = Slice(positions, first, length, second)
            e1 = Gather(words, input_ids)   e2 = Gather(kinds, token_type_ids)   e3 = Gather(offsets, places)
            e4 = Add(e1, e2)   e5 = Add(e4, e3)   {norm("e5", "h")}
            seen = Cast<to=1>(attention_mask)   row = Unsqueeze(seen, middle)   hidden = Sub(one, row)
            mask = Mul(hidden, lowest)   apart = Concat<axis=0>(sizes, head)   whole = Concat<axis=0>(sizes, all)
            {dynamic_layer("a", "h", "q0")}   {dynamic_layer("b", "h", "k0")}   {dynamic_layer("c", "h", "v0")}
            {split.format("q", [0, 2, 1, 3])}   {split.format("k", [0, 2, 3, 1])}   {split.format("v", [0, 2, 1, 3])}
            p = MatMul(q2, k2)   d = Div(p, two)   s = Add(d, mask)   w = Softmax(s)   o = MatMul(w, v2)
            o1 = Transpose<perm=[0,2,1,3]>(o)   o2 = Reshape(o1, whole)   r = Add(o2, h)   {norm("r", "x")}
            {dynamic_layer("up", "x", "u")}   g = Gelu(u)   {dynamic_layer("down", "g", "z")}
            last_hidden_state = Add(z, x) }}""",
        words=floats(words, width), kinds=floats(2, width, seed=1), offsets=floats(longest, width, seed=2),
        positions=np.arange(longest)[None], first=[0], second=[1], last=[-1], middle=[1, 2], one=1.0, two=2.0,
        eps=1e-6, gain=floats(width, seed=3), lowest=LOWEST, head=[heads, width // heads], all=[width],
        **{key: value for name, sizes in layers.items() for key, value in dynamic_constants(name, *sizes).items()},
    )  # fmt: skip


def sentences(batch, length):
    mask = (np.arange(length) < np.arange(batch)[::-1, None] + max(length - batch, 1)).astype(np.int64)
    return {
        "input_ids": codes(batch, length, low=0, high=7, dtype=np.int64),
        "attention_mask": mask,
        "token_type_ids": 0 * mask,
    }


def block_model(size=32, zeros=False, inputs=192, outputs=75):
    """A product with 4-bit blocks, whose input is rounded at run time."""
    count = inputs // size
    return graph(
        f"""(float[n,{inputs}] x) => (float[n,{outputs}] y) {{
            y = com.microsoft.MatMulNBits<K={inputs}, N={outputs}, bits=4, block_size={size}, accuracy_level=4>(
                x, w, s{", z" * zeros}) }}""",
        w=codes(outputs, count, size // 2, low=0, high=255, dtype=np.uint8),
        s=floats(outputs, count, spread=0.02),
        z=codes(outputs, (count + 1) // 2, low=0, high=255, dtype=np.uint8, seed=1),
    )


def dynamic_conv(groups=1, channels=6):
    """As in a speech model, with weights that have a zero point."""
    return graph(
        f"""(float[n,{channels},t] x) => (float[n,18,?] y) {{
            q, s, z = DynamicQuantizeLinear(x)   i = ConvInteger<pads=[4,4], dilations=[2], group={groups}>(q, w, z, wz)
            f = Cast<to=1>(i)   u = Mul(s, ws)   p = Mul(f, u)   y = Add(p, b) }}""",
        w=codes(18, channels // groups, 5, low=0, high=255, dtype=np.uint8), wz=np.uint8(131), ws=0.004,
        b=floats(18, 1),
    )  # fmt: skip
