"""A back end says what its layers can do to their sums, and shared code follows."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import codes, floats, graph, grid

from requant.analysis.support import KernelSupport
from requant.backends.registry import load_backend
from requant.frontend.lift import lift
from requant.frontend.load import load
from requant.graph.editor import Editor
from requant.graph.shapes import infer_shapes
from requant.kernels.epilogue import Fusion, epilogue_of
from requant.kernels.layer import layers_of
from requant.options import Options
from requant.record import Report

EVERYTHING = Fusion.RESIDUAL | Fusion.CLAMP | Fusion.CURVE
SILU = "s = Sigmoid(z) r = Mul(z, s)"


def block(nodes):
    return graph(
        f"""(float[1,4,6,6] x) => (float[1,4,6,6] y) {{
            a = Pair(x, g) w = Weight(c, gw) z = Conv(a, w) {nodes} y = Pair(r, g) }}""",
        g=grid(0.05, 128),
        gw=grid(0.01, 0, np.int8),
        c=codes(4, 4, 1, 1),
        slopes=floats(4, 1, 1),
    )


def lifted_layer(model):
    infer_shapes(lifted := load(model))
    lift(Editor(lifted, Options(), Report()))
    (layer,) = layers_of(lifted)
    return layer


@pytest.mark.parametrize(
    ("nodes", "fusions", "taken", "rounded"),
    [
        ("r = Relu(z)", Fusion.NONE, [], False),
        ("r = Relu(z)", Fusion.CLAMP, ["Relu"], True),
        (SILU, Fusion.CLAMP, [], False),
        (SILU, Fusion.CURVE, ["Sigmoid", "Mul"], True),
        ("r = PRelu(z, slopes)", Fusion.CURVE, ["PRelu"], True),
        ("t = Add(z, a) r = Relu(t)", Fusion.CLAMP, [], False),
        ("t = Add(z, a) r = Relu(t)", Fusion.RESIDUAL, ["Add"], False),
        ("t = Add(z, a) r = Relu(t)", EVERYTHING, ["Add", "Relu"], True),
        ("r = Add(z, x)", EVERYTHING, [], False),
        ("t = Relu(z) u = Add(t, a) r = Mul(u, z)", EVERYTHING, [], False),
    ],
)
def test_an_epilogue_takes_what_the_kernel_can_do(nodes, fusions, taken, rounded):
    epilogue = epilogue_of(lifted_layer(block(nodes)), fusions)
    assert [node.op_type for node in epilogue.nodes] == taken
    assert (epilogue.rounding is not None) == rounded


class Fusing(KernelSupport):
    def fusions(self, layer):
        return EVERYTHING


@pytest.mark.parametrize("nodes", [SILU, "t = Add(z, a) r = Relu(t)"])
def test_a_layer_needs_no_pair_inside_its_epilogue(nodes):
    target, layer = replace(load_backend("generic").target, complete="layers"), lifted_layer(block(nodes))
    assert KernelSupport(target).why_float(layer).code == "no-output-grid"
    assert Fusing(target).why_float(layer) is None
