"""Every algorithm gives the exact sums on worst-case inputs, and every path the same bits."""

import numpy as np
import pytest
from graphs import run
from native_cases import (
    LAYERS,
    Layer,
    compiled,
    exact_sums,
    kernels_of,
    layer_model,
    on_each_path,
    rounded_layer_model,
    weights_of,
    worst_inputs,
)

pytest.importorskip("ziglang")


def check_sums(layer, extreme):
    weights = weights_of(layer, extreme)
    result = compiled(layer_model(layer, weights))
    assert [each.integer for each in result.report.layers] == [True]
    libraries = on_each_path(result.model, threads=2)
    for x in worst_inputs(layer, weights):
        wanted = exact_sums(layer, weights, x).astype(np.float32)
        for path, library in libraries.items():
            assert np.array_equal(library.run(None, {"x": x})[0], wanted), path


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_sums_are_exact(name, extreme):
    check_sums(LAYERS[name], extreme)


@pytest.mark.parametrize("seed", range(30))
def test_sums_are_exact_for_random_shapes(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    width = int(rng.integers(2, 100))
    groups = pick(1, 1, width, 2, 3)
    inputs, outputs = (width, width) if groups == width else (groups * width, groups * int(rng.integers(2, 70)))
    kernel, size = pick((3, 3), (3, 3), (1, 1), (5, 5), (1, 7), (3, 1)), tuple(rng.integers(1, 30, 2).tolist())
    options = pick(1, 1, 2, 3), pick(1, 1, 1, 2), groups, pick(8, 8, 8, 16), pick(0, 0, 0, 20), pick(1, 1, 3)
    check_sums(Layer(inputs, outputs, kernel, size, *options), extreme=seed % 2)


@pytest.mark.parametrize("leaky", [False, True])
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "beyond int32"])
def test_the_epilogue_rounds_alike_on_every_path(name, leaky):
    model, layer = rounded_layer_model(LAYERS[name], leaky), LAYERS[name]
    feed = {"x": worst_inputs(layer, weights_of(layer, extreme=False))[1]}
    result = compiled(model)
    plain, *others = (library.run(None, feed)[0] for library in on_each_path(result.model).values())
    errors = np.abs(plain.astype(int) - run(model, [feed])[0][0])
    assert errors.max() <= 1 and errors.mean() < 0.01
    assert all(np.array_equal(plain, other) for other in others)
    assert layer.bits == 16 or not any("+" in kernel for kernel in kernels_of(result))


def test_winograd_is_offered_only_where_it_is_proved():
    def offered(name, extreme):
        steps = compiled(layer_model(LAYERS[name], weights_of(LAYERS[name], extreme))).artifact.plan.steps
        return any(step.settings.fields.get("winograd") for step in steps)

    assert offered("winograd", extreme=True) and offered("too large for winograd", extreme=False)
    assert not offered("too large for winograd", extreme=True)
