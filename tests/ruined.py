"""Small networks that a min-max quantizer ruins, each beside its float original."""

import re

import numpy as np
from graphs import codes, floats, graph, grid, run


def quantized(text, samples, shrink=None, **constants):
    """`Round(x)` is a pair on the range that the samples give x. Returns the quantized model and the float one."""
    names = re.findall(r"Round\((\w+)\)", text)
    plain = graph(text.replace("Round(", "Identity("), **constants)
    probe = graph(text.replace("Round(", "Identity("), **constants)
    del probe.graph.output[:]
    for name in names:
        probe.graph.output.add(name=name)
    for name, arrays in zip(names, zip(*run(probe, samples), strict=True), strict=True):
        low, high = min(0.0, float(np.min(arrays))), max(0.0, float(np.max(arrays)))
        step = (high - low) / 255
        constants[f"g_{name}"] = grid(step * (shrink or {}).get(name, 1), round(-low / step))
    # Quantizers leave a Relu to the grid after it.
    return graph(re.sub(r"Round\((\w+)\)", r"Pair(\1, g_\1)", text).replace("Relu(", "Identity("), **constants), plain


def _weights(*shapes):
    constants = {}
    for seed, shape in enumerate(shapes):
        constants |= {f"k{seed}": codes(*shape, seed=seed), f"s{seed}": grid(0.03 / shape[0] ** 0.5, 0, np.int8)}
    return constants


def attention(seed=0):
    """The mask sets the step of the scores."""
    mask = np.where(np.arange(12) < 9, 0, -3e38).astype(np.float32)[None, None]
    samples = [{"x": floats(1, 12, 32, seed=seed + n), "padding": mask} for n in range(8)]
    text = """(float[1,12,32] x, float[1,1,12] padding) => (float[1,12,32] y) {
        w0 = Weight(k0, s0)   w1 = Weight(k1, s1)
        a = Round(x)   [query] q = MatMul(a, w0)   b = Round(q)   t = Transpose<perm=[0,2,1]>(a)
        scores = MatMul(b, t)   s = Mul(scores, factor)   masked = Add(s, padding)   c = Round(masked)
        p = Softmax(c)   d = Round(p)   mixed = MatMul(d, a)   e = Round(mixed)   [out] y = MatMul(e, w1) }"""
    return *quantized(text, samples, factor=0.25, **_weights((32, 32), (32, 32))), samples


def outliers(seed=0):
    """The first token is a thousand times as loud as the others, until a norm."""
    loud = np.where(np.arange(12) == 0, 1000, 1).astype(np.float32)[None, :, None]
    samples = [{"x": floats(1, 12, 32, seed=seed + n)} for n in range(8)]
    text = """(float[1,12,32] x) => (float[1,12,32] y) {
        w0 = Weight(k0, s0)   w1 = Weight(k1, s1)
        a = Round(x)   [up] h = MatMul(a, w0)   stream = Mul(h, loud)   b = Round(stream)
        [down] o = MatMul(b, w1)   n = LayerNormalization(o, gain)   y = Round(n) }"""
    return *quantized(text, samples, loud=loud, gain=np.ones(32), **_weights((32, 32), (32, 32))), samples


def detector(seed=0):
    """Boxes and scores share a grid."""
    samples = [{"x": floats(1, 50, 32, seed=seed + n)} for n in range(8)]
    text = """(float[1,50,32] x) => (float[1,50,7] y) {
        w0 = Weight(k0, s0)   w1 = Weight(k1, s1)   a = Round(x)
        b = MatMul(a, w0)   c = Round(b)   d = Sigmoid(c)   boxes = Mul(d, side)
        e = MatMul(a, w1)   f = Round(e)   scores = Sigmoid(f)
        joined = Concat<axis=2>(boxes, scores)   y = Round(joined) }"""
    return *quantized(text, samples, side=640.0, **_weights((32, 4), (32, 3))), samples


def convolutions(seed=0, shrink=0.1):
    """One range is clipped, and its grid also serves as a Relu."""
    samples = [{"x": floats(1, 8, 10, 10, seed=seed + n)} for n in range(8)]
    text = """(float[1,8,10,10] x) => (float[1,8,10,10] y) {
        w0 = Weight(k0, s0)   w1 = Weight(k1, s1)   w2 = Weight(k2, s2)
        a = Round(x)   c0 = Conv(a, w0)   first = Relu(c0)   b = Round(first)
        c1 = Conv(b, w1)   second = Relu(c1)   c = Round(second)   c2 = Conv(c, w2)   y = Round(c2) }"""
    return *quantized(text, samples, {"second": shrink}, **_weights(*[(8, 8, 1, 1)] * 3)), samples


def noise(model, standard, samples, columns=slice(None)):
    """Noise over signal of `model` with the runtime's optimizer on."""
    want, got = (np.array(run(each, samples, each is model))[..., columns] for each in (standard, model))
    return float(np.square(got - want).mean() / want.var())
