import ml_dtypes
import numpy as np
import pytest
from graphs import codes, floats, graph, grid, kernels, largest_error, optimized, rewrites

WORDS, WIDTH = 1024, 64
IDS = [{"ids": np.array([[0, 5, WORDS - 1, -2]])}]
LAYOUTS = {
    "blocks": ("<axis=1,block_size=32>", "<axis=0,block_size=32>", (WORDS, 2)),
    "rows": ("<axis=0>", "<axis=1>", (WORDS,)),
    "whole": ("", "", ()),
}


def tied(layout, dtype, *, zero_point=0, head="turned = Transpose(table)   y = MatMul(x, turned)", **more):
    own, _, scales = LAYOUTS[layout]
    return graph(
        f"""(int64[1,4] ids) => (float[1,4,{WORDS}] y) {{
            table = Weight{own}(m, g)   x = Gather(table, ids)   {head} }}""",
        m=codes(WORDS, WIDTH, low=-7, high=7, dtype=dtype),
        g=grid(0.01 + np.abs(floats(*scales)) / 100, zero_point, dtype),
        **more,
    )


def large_constants(model):
    return sum(np.prod(tensor.dims) >= WORDS * WIDTH // 2 for tensor in model.graph.initializer)


@pytest.mark.parametrize("target", ["ort-cpu", "generic"])
@pytest.mark.parametrize(("layout", "zero_point"), [*((each, 0) for each in LAYOUTS), ("blocks", 2), ("rows", 2)])
def test_a_table_of_4_bits_is_stored_once(target, layout, zero_point):
    model = tied(layout, ml_dtypes.int4, zero_point=zero_point)
    result, report = optimized(model, target=target)
    assert rewrites(report)["share-weights"] == 1 and large_constants(result) == 1
    assert largest_error(model, result, IDS, optimized=target != "generic") < 1e-5


def test_a_table_of_bytes_is_transposed_only_as_the_model_loads():
    head = "q = Pair(x, a)   turned = Transpose(table)   y = MatMul(q, turned)"
    model = tied("rows", np.int8, head=head, a=grid(0.002, 128))
    result, _ = optimized(model, target="ort-x86-vnni")
    assert large_constants(result) == 1 and "Transpose" not in kernels(result)
    assert largest_error(model, result, IDS, optimized=True) < 1e-5


@pytest.mark.parametrize("target", ["ort-cpu", "generic"])
@pytest.mark.parametrize("differs", ["code", "scale"])
def test_weights_that_differ_in_one_place_are_not_tied(target, differs):
    other, scales = codes(WORDS, WIDTH, low=-7, high=7).T.copy(), (0.01 + np.abs(floats(WORDS, 2)) / 100).T.copy()
    (other if differs == "code" else scales)[-1, -1] -= 1
    head = f"w = Weight{LAYOUTS['blocks'][1]}(n, h)   y = MatMul(x, w)"
    model = tied("blocks", ml_dtypes.int4, head=head, n=other.astype(ml_dtypes.int4), h=grid(scales, 0, ml_dtypes.int4))
    result, report = optimized(model, target=target)
    assert "share-weights" not in rewrites(report) and large_constants(result) == 2
    assert largest_error(model, result, IDS) < 1e-5
