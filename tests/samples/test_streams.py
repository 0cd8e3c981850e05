"""Samples that leave the state out are a stream."""

import numpy as np
import pytest
from graphs import graph
from streams import cell, frames, streamed

from requant import RequantError
from requant.decoders.states import declare_states
from requant.frontend.opening import open_model
from requant.samples.samples import Samples

XS = frames(20)
SUM = "(float[1,16] x, float[1,16] s) => (float[1,16] t) { t = Add(x, s) }"


def states_of(source, model=None, declared=None):
    declare_states(opened := open_model(model or cell("gated")), declared)
    return np.stack([feed["s"] for feed in Samples(source, opened)])


def expected(xs):
    return np.concatenate([np.zeros((1, 1, 16), np.float32), streamed(cell("gated"), xs)[1][:-1]])


@pytest.mark.parametrize("source", [{"x": XS}, XS, [{"x": x} for x in XS]], ids=["named", "unnamed", "feeds"])
def test_each_frame_takes_the_state_that_the_one_before_gave(source):
    assert np.array_equal(states_of(source), expected(XS))


def test_some_of_the_frames_keep_their_states():
    some = Samples({"x": XS}, open_model(cell("gated"))).only([3, 19])
    assert np.array_equal([feed["s"] for feed in some], expected(XS)[[3, 19]])


def test_each_file_of_frames_is_a_recording_and_files_of_one_frame_follow_each_other(tmp_path):
    for at, part in enumerate([XS[:5], XS[5:9], XS[9:10], XS[10:11]]):
        np.savez(tmp_path / f"{at}.npz", x=part)
    assert np.array_equal(states_of(tmp_path), np.concatenate([expected(XS[:5]), expected(XS[5:11])]))


def test_a_state_that_is_given_once_is_the_first():
    found = states_of({"x": XS, "s": np.ones((1, 16))}, graph(SUM), {"s": "t"})
    assert np.allclose(found[1:], 1 + XS.cumsum(0)[:-1], atol=1e-5) and (found[0] == 1).all()


def test_given_states_are_kept_unless_they_are_blank_and_declared():
    zeros = np.zeros_like(XS)
    assert np.array_equal(states_of({"x": XS, "s": XS}, declared={"s": "t"}), XS)
    assert np.array_equal(states_of({"x": XS, "s": zeros}), zeros)
    assert np.array_equal(states_of({"x": XS, "s": zeros}, declared={"s": "t"}), expected(XS))


def test_the_state_has_the_batch_of_the_frames():
    samples = Samples([{"x": XS[:count, 0]} for count in (3, 3, 2)], open_model(cell("plain", "n")))
    assert [(len(feed["s"]), bool(feed["s"].any())) for feed in samples] == [(3, False), (3, True), (2, False)]


def test_a_missing_input_that_may_be_a_state_gets_the_flag_as_advice():
    with pytest.raises(RequantError, match="no array for the input `s`") as raised:
        states_of({"x": XS}, graph(SUM))
    assert "`--state s=t`" in raised.value.remedy


def test_a_state_that_overflows_is_named():
    model = graph("(float[1,16] x, float[1,16] s) => (float[1,16] t) { a = Exp(s) t = Add(x, a) }")
    with pytest.raises(RequantError, match="the state `s` has another shape, or is not finite"):
        states_of({"x": np.abs(XS)}, model, {"s": "t"})
