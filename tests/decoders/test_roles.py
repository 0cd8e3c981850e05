"""Roles follow from what the graph does with an input, whatever it is called."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from attention import ANGLES, MASKS, attention
from graphs import floats, graph
from networks import renamed

from requant.decoders.roles import Roles

MISLEADING = {"x": "mask", "position_ids": "input_ids", "attention_mask": "past_value", "past_key": "lengths"}


def roles_of(model, rename=None):
    model = renamed(model, lambda name: rename.get(name, name)) if rename else model
    return Roles(ir.from_proto(onnx.shape_inference.infer_shapes(model)))


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize("mask", MASKS)
def test_a_decoder_is_read_under_misleading_names(mask):
    roles = roles_of(attention(mask=mask), MISLEADING)
    assert roles.tokens.name == "mask"
    assert names(roles.positions) == ["input_ids"]
    assert names(roles.token_masks) == ["past_value"]
    assert names(roles.additive_masks) == ["past_value"] * (mask == "given")
    assert [(cache.past.name, cache.place, cache.grows) for cache in roles.caches] == [("lengths", 1, True)]


@pytest.mark.parametrize("angles", ANGLES)
def test_positions_are_what_becomes_an_angle(angles):
    assert names(roles_of(attention(angles)).positions) == ["position_ids"] * (angles != "counted")


def test_names_alone_give_no_role():
    model = graph(
        """(float[1,n,4] past_key_0, float[1,n,4] saliency_mask, int64[1,4] packet_lengths)
            => (float[1,n,4] present_key_0) { f = Cast<to=1>(packet_lengths) p = MatMul(f, w)
            m = Mul(past_key_0, saliency_mask) present_key_0 = Add(m, p) }""",
        w=floats(4, 4),
    )
    roles = roles_of(model)
    assert not (roles.caches or roles.token_masks or roles.additive_masks or roles.counts or roles.states)


@pytest.mark.parametrize(
    ("past", "nodes", "is_cache"),
    [
        ("float[1,n,4]", "r = Neg(x) b = Concat<axis=1>(a, r)", True),
        ("float[1,n,4]", "b = Concat<axis=1>(a, x)", False),
        ("float[1,3,4]", "r = Neg(x) b = Concat<axis=1>(a, r)", False),
    ],
)
def test_a_cache_grows_by_computed_rows(past, nodes, is_cache):
    roles = roles_of(graph(f"(float[1,2,4] x, {past} a) => (float[1,m,4] b) {{ {nodes} }}"))
    assert names(cache.past for cache in roles.caches) == ["a"] * is_cache


def test_the_mask_of_an_encoders_output_is_not_that_of_the_tokens():
    def attend(name, keys, mask):
        return f"""{name}_k = Transpose<perm=[0,2,1]>({keys}) {name}_s = MatMul(e, {name}_k)
            {name}_u = Unsqueeze({mask}, one) {name}_o = Cast<to=9>({name}_u) {name}_m = Where({name}_o, {name}_s, low)
            {name}_p = Softmax({name}_m) {name} = MatMul({name}_p, {keys})"""

    model = graph(
        f"""(int64[1,s] a, int64[1,t] b, int64[1,t] c, float[1,s,4] d) => (float[1,t,4] y) {{
            e = Gather(table, b) {attend("own", "e", "c")} {attend("cross", "d", "a")} y = Add(own, cross) }}""",
        table=floats(50, 4),
        one=[1],
        low=-1e4,
    )
    roles = roles_of(model)
    assert names(roles.binary_masks) == ["a", "c"] and roles.token_inputs == ("b", "c")


def test_the_states_and_lengths_of_a_recurrent_layer():
    model = graph(
        """(float[t,1,3] x, float[1,1,2] a, float[1,1,2] b, int32[1] n) => (float[1,1,2] p, float[1,1,2] q) {
            every, q, p = LSTM<hidden_size=2>(x, w, r, bias, n, a, b) }""",
        w=floats(1, 8, 3),
        r=floats(1, 8, 2),
        bias=np.zeros((1, 16)),
    )
    roles = roles_of(model)
    assert {state.name: place for state, place in roles.states.items()} == {"a": 1, "b": 0}
    assert names(roles.lengths) == ["n"]
