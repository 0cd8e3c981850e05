"""Equal values may be ranked in any order, and no others."""

import numpy as np
import onnx_ir as ir
import pytest
from graphs import graph

from requant.verification.ties import with_ties_in_order


@pytest.mark.parametrize(
    ("got", "expected"),
    [([3, 1, 4], [1, 3, 0]), ([3, 1, 2], [1, 3, 2]), ([1, 1, 0], [1, 1, 0]), ([3, 1, 5], [3, 1, 5])],
    ids=["ties", "a-lesser-value", "repeated", "out-of-range"],
)
def test_only_ties_are_put_in_order(got, expected):
    text = "(float[5] x) => (float[3] v, int64[3] i) { v, i = TopK(x, k) }"
    model = ir.from_proto(graph(text, k=np.int64([3])))
    inputs = {model.graph.inputs[0]: [np.float32([5, 7, 2, 7, 5])]}
    (ordered,) = with_ties_in_order(model.graph.outputs[1], [np.int64([1, 3, 0])], [np.int64(got)], inputs)
    assert ordered.tolist() == expected
