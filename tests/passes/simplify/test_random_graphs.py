"""Properties that hold on any graph."""

from collections import Counter

import pytest
from graphs import largest_error, optimized
from random_graphs import random_graph
from structure import Structure

SEEDS = range(30)
every_target = pytest.mark.parametrize("target", ["generic", "ort-cpu"])


def fingerprint(model):
    """What each node computes, from the inputs on, whatever the names and the order."""
    constants = Structure(model).constants
    meaning = {name: hash((array.dtype, array.shape, array.tobytes())) for name, array in constants.items()}
    nodes = Counter()
    for node in model.graph.node:
        attributes = tuple(sorted(attribute.SerializeToString() for attribute in node.attribute))
        key = hash((node.op_type, attributes, *(meaning.get(name, name) for name in node.input)))
        meaning |= {name: hash((key, at)) for at, name in enumerate(node.output)}
        nodes[node.op_type, key] += 1
    return nodes


@every_target
@pytest.mark.parametrize("seed", SEEDS)
def test_exact_changes_no_bit_and_a_second_run_nothing(seed, target):
    builder, outputs = random_graph(seed)
    model = builder.model(outputs)
    once, _ = optimized(model, target=target, exact=True, verify=False)
    assert largest_error(model, once, spread=2) == 0
    twice, _ = optimized(once, target=target, exact=True, verify=False)
    assert fingerprint(twice) == fingerprint(once)


@every_target
@pytest.mark.parametrize("seed", SEEDS)
def test_node_order_does_not_matter_and_the_result_verifies(seed, target):
    builder, outputs = random_graph(seed)
    result, report = optimized(builder.model(outputs), target=target)
    shuffled, _ = optimized(builder.model(outputs, shuffled=True), target=target, verify=False)
    assert report.verification.status == "passed"
    assert fingerprint(shuffled) == fingerprint(result)
