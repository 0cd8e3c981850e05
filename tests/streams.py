"""Small streaming models, and a loop that runs them as their callers do."""

import numpy as np
from graphs import codes, floats, graph, grid

from requant.commands.loading import load_own_file
from requant.execution.stepper import reference_session
from requant.frontend.load import load

_WEIGHTS = {name: codes(16, 16, seed=seed) for seed, name in enumerate("wuvz")}
_START = "xq = Pair(x, g) wd = Weight(w, h) ud = Weight(u, h) vd = Weight(v, h) zd = Weight(z, h) a = MatMul(xq, wd)"
CELLS = {
    "plain": "b = MatMul(s, ud) c = Add(a, b) t = Tanh(c) y = MatMul(t, vd)",
    "leaky": "old = Mul(s, keep) new = Mul(a, rate) t = Add(old, new) y = MatMul(t, vd)",
    "gated": """b = MatMul(s, ud) c = Add(a, b) fresh = Tanh(c) d = MatMul(xq, zd) gate = Sigmoid(d)
        gap = Sub(fresh, s) move = Mul(gate, gap) t = Add(s, move) y = MatMul(t, vd)""",
    "stated": "old = Pair(s, other) b = MatMul(old, ud) c = Add(a, b) e = Tanh(c) t = Pair(e, own) y = MatMul(t, vd)",
}


def cell(kind, batch=1):
    """A frame `x` and a state `s` give a result `y` and the next state `t`. All four have one shape."""
    row = f"float[{batch},16]"
    return graph(
        f"({row} x, {row} s) => ({row} y, {row} t) {{ {_START} {CELLS[kind]} }}",
        g=grid(0.03, 128),
        h=grid(0.005, 0, np.int8),
        own=grid(0.008, 128),
        other=grid(0.011, 110),
        keep=0.99,
        rate=0.01,
        **_WEIGHTS,
    )


def shift_register():
    """A causal convolution that keeps the last two of its input frames."""
    return graph(
        """(float[1,4,3] x, float[1,4,2] s) => (float[1,4,3] y, float[1,4,2] t) {
        xq = Pair(x, g) wd = Weight(w, h) vd = Weight(v, h) a = Conv(xq, wd) joined = Concat<axis=2>(s, a)
        t = Slice(joined, start, end, time) y = Conv(joined, vd) }""",
        g=grid(0.03, 128),
        h=grid(0.005, 0, np.int8),
        w=codes(4, 4, 1),
        v=codes(4, 4, 3, seed=1),
        start=[3],
        end=[5],
        time=[2],
    )


def frames(count, *shape, seed=0):
    """With a mean that turns slowly, which a state can follow."""
    wave = np.sin(np.arange(count) / 40).reshape(-1, *[1] * len(shape or (1, 16)))
    return (floats(count, *(shape or (1, 16)), spread=0.7, seed=seed) + wave).astype(np.float32)


def streamed(model, xs):
    """The results and the states of an ONNX model, for each frame."""
    shape = [dim.dim_value or 1 for dim in model.graph.input[1].type.tensor_type.shape.dim]
    session, rows = reference_session(load(model)), [[None, np.zeros(shape, np.float32)]]
    for x in xs:
        rows.append(session({"x": x, "s": rows[-1][1]}))
    return [np.stack(column) for column in zip(*rows[1:], strict=True)]


def as_firmware(content, xs):
    """The results of a file with integer ports, whose state's bytes are copied back. Also the state's port."""
    file = load_own_file(content)
    (frame, state), (result, _) = file.stored_inputs, file.stored_outputs
    kept, ys = state.stored(np.zeros(state.shape, np.float32)), []
    for x in xs:
        y, given = file.session({"x": frame.stored(x), "s": kept})
        kept = np.frombuffer(given.tobytes(), state.dtype).reshape(state.shape)
        ys.append(result.grid.dequantize(y))
    return np.stack(ys), state
