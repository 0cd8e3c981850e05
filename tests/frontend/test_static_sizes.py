"""With every size fixed, no arithmetic on sizes is left."""

import pytest
from graphs import floats, graph, grid, largest_error, ops, optimized

EXPAND = """count = Shape(sizes) ones = ConstantOfShape<value=int64[1] {1}>(count) marks = Mul(ones, minus)
    kept = Equal(sizes, marks) target = Where(kept, ones, sizes)"""
SCALED = "real = Cast<to=1>(sizes) more = Mul(real, factor) whole = Floor(more) target = Cast<to=7>(whole)"


@pytest.mark.parametrize("arithmetic", [EXPAND, SCALED])
def test_sizes_are_followed_through_tests_and_floats(arithmetic):
    model = graph(
        f"""(float[batch,1,length] x) => (float[batch,wide] y) {{ p = Pair(x, g) shape = Shape(p)
        sizes = Mul(shape, thrice) {arithmetic} e = Expand(p, target) n = Size(e) b = Gather(shape, first)
        rest = Div(n, b) flat = Concat<axis=0>(b, rest) y = Reshape(e, flat) }}""",
        g=grid(0.05, 128),
        thrice=[1, 3, 1],
        minus=-1,
        factor=1.1,
        first=[0],
    )
    result, _ = optimized(model, target="generic", input_shapes={"x": (2, 1, 5)})
    assert set(ops(result)) == {"QuantizeLinear", "DequantizeLinear", "Expand", "Reshape"}
    assert [size.dim_value for size in result.graph.output[0].type.tensor_type.shape.dim] == [2, 15]
    assert largest_error(model, result, [{"x": floats(2, 1, 5)}]) == 0
