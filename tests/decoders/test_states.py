"""The graph shows which inputs are fed back, and `--state` says so where it does not."""

import pytest
from attention import attention, shapes_of, step
from graphs import floats, graph
from streams import CELLS, cell, shift_register

from requant import RequantError
from requant.decoders.roles import Roles
from requant.decoders.states import declare_states
from requant.frontend.opening import lift_model, open_model
from requant.options import Options
from requant.record import Report

ROW = "float[1,16]"


def states(model, declared=None, shapes=None):
    declare_states(opened := open_model(model, shapes), declared)
    names = [value.name for value in opened.graph.outputs]
    found = {state.name: names[place] for state, place in Roles(opened).states.items()}
    lifted = lift_model(opened, Options(), Report()).model
    assert {state.name: names[place] for state, place in Roles(lifted).states.items()} == found
    return found


@pytest.mark.parametrize("model", [*map(cell, CELLS), cell("plain", "n"), shift_register()])
def test_a_state_is_what_the_result_is_computed_from(model):
    assert states(model) == {"s": "t"}


def test_a_spelled_out_lstm_has_two_states_whatever_their_names():
    text = f"""({ROW} x, {ROW} a, {ROW} b) => ({ROW} y, {ROW} a_out, {ROW} b_out) {{
        p = MatMul(x, w) q = MatMul(b, w) r = Add(p, q) gate = Sigmoid(r) kept = Mul(gate, a) b_out = Add(kept, r)
        squashed = Tanh(b_out) a_out = Mul(gate, squashed) y = MatMul(a_out, w) }}"""
    assert states(graph(text, w=floats(16, 16))) == {"a": "b_out", "b": "a_out"}


@pytest.mark.parametrize(
    "text",
    [
        f"({ROW} x, {ROW} s) => ({ROW} y) {{ y = Add(x, s) }}",
        f"({ROW} x, {ROW} s) => ({ROW} y, {ROW} t) {{ y = Add(x, s) t = Mul(x, s) }}",
        f"({ROW} x, {ROW} s) => ({ROW} y, float[16] t) {{ y = Add(x, s) t = Squeeze(y) }}",
        f"({ROW} x, float gain) => ({ROW} y, {ROW} t) {{ t = Mul(x, gain) y = Tanh(t) }}",
        "(float[n,m] x, float[n,m] s) => (float[n,m] y, float[n,m] t) { t = Add(x, s) y = Tanh(t) }",
    ],
    ids=["one output", "two heads", "a copy", "a setting", "no fixed size"],
)
def test_an_output_of_an_inputs_shape_is_no_state_by_that_alone(text):
    assert not states(graph(text))


def test_a_prefills_cache_is_no_state_of_its_embeddings():
    assert not states(attention(), shapes=shapes_of(step(0, 6)))


def test_the_user_has_the_last_word():
    assert states(graph(f"({ROW} x, {ROW} s) => ({ROW} y) {{ y = Add(x, s) }}"), {"s": "y"}) == {"s": "y"}
    assert states(cell("plain"), {"s": "y"}) == {"s": "y"}
    assert not states(shift_register(), {"s": ""})


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"z": "t"}, "input `z`"),
        ({"s": "z"}, "output `z`"),
        ({"s": "y"}, "cannot be fed back"),
        ({"s": "t", "x": "y"}, "no input for the frames"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, message):
    with pytest.raises(RequantError, match=message):
        states(shift_register(), declared)
