import onnx_ir as ir
import pytest
from graphs import graph

from requant.decoders.caches import cache_pairs


@pytest.mark.parametrize(
    ("inputs", "nodes", "pairs"),
    [
        ("float[1,n,4] past_key_0", "present_key_0 = Neg(x)", [("past_key_0", "present_key_0")]),
        ("float[1,9,4] k_cache_in", "k_cache_out = Neg(x)", [("k_cache_in", "k_cache_out")]),
        ("float[1,n,4] a", "r = Neg(x) b = Concat<axis=1>(a, r)", [("a", "b")]),
        ("float[1,n,4] a", "b = Concat<axis=1>(a, x)", []),
        ("float[1,3,4] a", "r = Neg(x) b = Concat<axis=1>(a, r)", []),
        ("float[1,n,4] past_key_0", "present_key_1 = Neg(x)", []),
    ],
)
def test_a_cache_is_known_by_its_names_or_by_growing(inputs, nodes, pairs):
    output = nodes.split(" = ")[-2].split()[-1]
    model = ir.from_proto(graph(f"(float[1,2,4] x, {inputs}) => (float[1,m,4] {output}) {{ {nodes} }}"))
    assert [(past.name, present.name) for past, present in cache_pairs(model.graph)] == pairs
