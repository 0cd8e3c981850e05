"""One library takes every size that its model does, and refuses the others."""

import subprocess

import numpy as np
import onnx
import pytest
from graphs import codes, floats, graph, grid, run
from native_cases import (
    LAYERS,
    compiled,
    exact_sums,
    free_layer_model,
    kernels_of,
    on_each_path,
    weights_of,
    worst_inputs,
)
from transformer_cases import encoder, sentences

import requant
from requant.backends.native.library import Library

pytest.importorskip("ziglang")


@pytest.mark.parametrize("name", ["first", "sliding", "winograd", "dilated", "sequence", "depthwise, flat", "16 bits"])
def test_sums_are_exact_at_any_size(name):
    layer = LAYERS[name]
    weights = weights_of(layer, extreme=True)
    libraries = on_each_path(compiled(free_layer_model(layer, weights)).model, threads=2).values()
    for batch, size in ((1, (1, 1)), (2, (2, 37)), (3, (30, 3)), (1, (17, 64))):
        sized = layer._replace(batch=batch, size=size)
        x = worst_inputs(sized, weights)[2]
        for library in libraries:
            assert np.array_equal(library.run(None, {"x": x})[0], exact_sums(sized, weights, x).astype(np.float32))


SIDES = [(1, 8, 8), (2, 5, 11), (3, 16, 6)]
OPS = {
    "same padding": 'k = Weight(c, gw)   y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(a, k)',
    "transposed": "k = Weight(c, gw)   y = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,0]>(a, k)",
    "overhanging pool": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)",
    "gate": "m = GlobalAveragePool(a)   s = Sigmoid(m)   y = Mul(a, s)",
    "doubled": """y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(
        a, , twice)""",
    "resized to another's size": """p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)   s = Shape(a)
        r = Resize<mode="linear">(p, , , s)   y = Add(r, a)""",
    "reflected": 'y = Pad<mode="reflect">(a, widths)',
    "joined and cut": "j = Concat<axis=3>(a, a)   y = Slice(j, starts, ends, axes, steps)",
    "halved": "l, r = Split<axis=2, num_outputs=2>(a)   y = Concat<axis=2>(r, l)",
    "shuffled": "y = DepthToSpace<blocksize=2>(a)",
    "positions": """s = Shape(a)   n = Gather(s, last)   r = Range(zero, n, one)   f = Cast<to=1>(r)   y = Mul(a, f)""",
    "rows": "f = Reshape(a, rows)   t = Transpose<perm=[0,2,1]>(f)   p = MatMul(t, f)   y = ReduceMax(p, axes1)",
    "sizes as data": "s = Shape(a)   f = Cast<to=1>(s)   m = ReduceSum<keepdims=0>(f)   y = Add(a, m)",
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_follows_its_sizes(name):
    model = graph(
        f"(float[n,4,h,w] x) => (y) {{ a = Pair(x, g)   {OPS[name]} }}",
        g=grid(0.03, 120), c=codes(4, 4, 3, 3), gw=grid(0.004, 0, np.int8), twice=[1.0, 1, 2, 2], last=3, zero=0, one=1,
        widths=[0, 0, 1, 2, 0, 0, 3, 0], starts=[1, -2], ends=[-1, -99], axes=[2, 3], steps=[2, -3], rows=[0, 4, -1],
        axes1=[1],
    )  # fmt: skip
    model, feeds = onnx.shape_inference.infer_shapes(model), [{"x": floats(n, 4, h, w)} for n, h, w in SIDES]
    library = Library(compiled(model).model, threads=2)
    for feed, (want,) in zip(feeds, run(model, feeds), strict=True):
        np.testing.assert_allclose(library.run(None, feed)[0], want, rtol=1e-5, atol=1e-5, strict=True)


def test_sizes_with_different_names_broadcast_where_one_is_1():
    model = graph("(float[a,3] x, float[b,3] z) => (float[?,3] y) { y = Sub(x, z) }")
    library = Library(compiled(model).model)
    for a, b in ((4, 4), (1, 5), (5, 1), (1, 1), (0, 1)):
        x, z = floats(a, 3), floats(b, 3, seed=1)
        np.testing.assert_array_equal(library.run(None, {"x": x, "z": z})[0], x - z, strict=True)
    with pytest.raises(requant.InputError, match="does not take these sizes: a = 2, b = 3"):
        library.run(None, {"x": floats(2, 3), "z": floats(3, 3)})


def test_a_gate_for_each_image_is_not_copied():
    model = graph(
        "(float[n,t,8] x, float[n,1,8] g, float[1,t,8] p) => (float[n,t,8] y) { m = Mul(x, g)  y = Add(m, p) }"
    )
    result, feed = compiled(model), {"x": floats(3, 5, 8), "g": floats(3, 1, 8, seed=1), "p": floats(1, 5, 8, seed=2)}
    assert kernels_of(result) == ["multiply+add"]
    assert np.array_equal(Library(result.model).run(None, feed)[0], feed["x"] * feed["g"] + feed["p"])


@pytest.fixture(scope="module")
def embedder():
    return compiled(encoder())


def test_empty_inputs_give_empty_outputs(embedder):
    library = Library(embedder.model, threads=2)
    assert library.get_inputs()[0].shape == ["batch_size", "sequence_length"]
    for sizes in ((0, 5), (2, 0), (0, 0)):
        assert library.run(None, sentences(*sizes))[0].shape == (*sizes, 32)


def test_sizes_that_do_not_fit_are_named(embedder):
    library = Library(embedder.model)
    with pytest.raises(requant.InputError, match="does not take these sizes: batch_size = 1, sequence_length = 161"):
        library.run(None, sentences(1, 161))
    with pytest.raises(requant.InputError, match=r"`attention_mask` has the shape \[1, 4\].* imply \[1, 5\]"):
        library.run(None, sentences(1, 5) | {"attention_mask": np.ones((1, 4), np.int64)})
    with pytest.raises(requant.InputError, match=r"`input_ids` has the shape \[5\]"):
        library.run(None, sentences(1, 5) | {"input_ids": np.ones(5, np.int64)})


def test_c_measures_a_run_and_refuses_absurd_sizes(embedder, tmp_path):
    embedder.save(tmp_path / "m.so")
    (tmp_path / "main.c").write_text("""#include "m.h"
        #include <stdio.h>
        int main(void) {
            m_sizes sizes[] = {{2, 9}, {-1, 9}, {2, 161}, {INT32_MAX, 160}, {INT64_MAX, 1}};
            for (int i = 0; i < 5; i++) {
                m_needs needs = {0};
                int status = m_measure(&sizes[i], &needs);
                printf("%d %d,", status, (int)needs.last_hidden_state_shape[1]);
            }
            return m_run(NULL, NULL, NULL, NULL, NULL, NULL) != 1;
        }""")
    subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", "main.c", "./m.so", "-o", "main"], cwd=tmp_path, check=True)
    done = subprocess.run(["./main"], cwd=tmp_path, env={"LD_LIBRARY_PATH": "."}, check=True, capture_output=True)
    assert done.stdout == b"0 9,3 0,3 0,3 0,3 0,"
