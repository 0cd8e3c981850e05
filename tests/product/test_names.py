"""Renaming every input, output, tensor and node of a model changes nothing in its result but names."""

import itertools
from collections import defaultdict

import numpy as np
import onnx
import pytest
from attention import attention, shapes_of, step
from graphs import feeds, floats, graph, grid
from networks import network, renamed
from random_graphs import random_graph

import requant

WORDS = "attention_mask past_key position_ids present_key lengths input_ids logits attn_bias seq_len state".split()
"""Names that suggest a role."""


def renaming(seed):
    rng, counter = np.random.default_rng(seed), itertools.count()
    given = defaultdict(lambda: f"{rng.choice(WORDS)}.{next(counter)}", {"": ""})
    return given.__getitem__


def nameless(graph, outer=()):
    """The nodes in order, with each tensor known by its contents or by where it is made."""
    known = dict(outer) | {value.name: ("input", at) for at, value in enumerate(graph.input)}
    known |= {each.name: contents(each) for each in graph.initializer}

    def attribute(each):
        if each.type == each.GRAPH:
            return nameless(each.g, known)
        return contents(each.t) if each.type == each.TENSOR else onnx.helper.get_attribute_value(each)

    nodes = []
    for node in graph.node:
        nodes.append((node.op_type, [*map(known.get, node.input)], {a.name: attribute(a) for a in node.attribute}))
        known |= {name: (len(known), at) for at, name in enumerate(node.output)}
    return nodes, [known[value.name] for value in graph.output]


def contents(tensor):
    return tensor.data_type, tuple(tensor.dims), onnx.numpy_helper.to_array(tensor).tobytes()


def check(model, seed, samples=None, input_shapes=None, **options):
    results = []
    for rename in (str, renaming(seed)):
        result = requant.optimize(
            renamed(model, rename),
            samples=samples and [{rename(name): array for name, array in feed.items()} for feed in samples],
            input_shapes={rename(name): shape for name, shape in (input_shapes or {}).items()},
            verify=False,
            **options,
        )
        results.append((nameless(result.model.graph), sorted(finding.code for finding in result.report.findings)))
    assert results[0] == results[1]


@pytest.mark.parametrize("options", [{}, {"target": "qnn"}, {"format": "integer"}, {"format": "float16"}], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_a_network(seed, options):
    check(network(), seed, **options)


@pytest.mark.parametrize("target", ["ort-cpu", "generic", "qnn"])
@pytest.mark.parametrize(("seed", "mask"), [(0, "chosen"), (1, "multiplied"), (2, "given")])
def test_a_decoder(seed, mask, target):
    steps = [step(5, seed=at, masked=at % 3, additive=mask == "given") for at in range(4)]
    check(attention(mask=mask), seed, steps, shapes_of(steps[0]), target=target, allow=["all"], max_positions=64)


@pytest.mark.parametrize("seed", range(8))
def test_inputs_that_are_only_data(seed):
    model = graph(
        """(float[1,6,8] x, float[1,6,8] z, int64[1,8] n) => (float[1,6,8] y) { m = Mul(x, z) f = Cast<to=1>(n)
            p = MatMul(f, w) s = Add(m, p) q = MatMul(s, w) y = Pair(q, g) }""",
        w=floats(8, 8, spread=0.3),
        g=grid(0.05, 128),
    )
    check(model, seed, feeds(model, spread=2), target="generic", allow=["all"])


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph(seed):
    builder, outputs = random_graph(seed)
    check(builder.model(outputs), seed, target="generic")
