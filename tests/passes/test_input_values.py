import numpy as np
import onnx
import pytest
from graphs import floats, graph, ops, optimized, run

import requant
from requant.cli import main
from requant.cli.arguments import parse_values

MODEL = graph(
    """(float[2,4] x, int64 rate, bool[1] loud, float[2,1] gains) => (float[2,4] y) { wide = Equal(rate, usual)
        z = If(wide) <
            then_branch = a () => (float[2,4] p) {
                p = If(loud) <then_branch = c () => (float[2,4] r) <float k = {3}> { r = Add(x, k) },
                              else_branch = d () => (float[2,4] r) { r = Sin(x) }> },
            else_branch = b () => (float[2,4] p) { p = Neg(x) }>
        y = Mul(z, gains) }""",
    usual=np.int64(16000),
)


@pytest.mark.parametrize(("rate", "loud", "op"), [(16000, True, "Add"), (16000, False, "Sin"), (8000, True, "Neg")])
def test_only_the_taken_branch_is_left(rate, loud, op):
    x, result = floats(2, 4), optimized(MODEL, input_values={"rate": rate, "loud": loud, "gains": [2, 0.5]})[0]
    assert [value.name for value in result.graph.input] == ["x"] and ops(result) == {op: 1, "Mul": 1}
    feed = {"x": x, "rate": np.array(rate), "loud": np.array([loud]), "gains": np.float32([[2], [0.5]])}
    np.testing.assert_array_equal(run(result, [{"x": x}]), run(MODEL, [feed]))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"rates": 1}, "rate"),
        ({"rate": 0.5}, "cannot be"),
        ({"loud": 2}, "cannot be"),
        ({"gains": [1, 2, 3]}, "cannot be"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(values, words):
    with pytest.raises(requant.InputError, match=words):
        requant.optimize(MODEL, input_values=values)


def test_the_flag(tmp_path, capsys):
    assert parse_values(["a=True", "b=1,2.5"]) == {"a": [True], "b": [1, 2.5]}
    onnx.save(MODEL, source := tmp_path / "model.onnx")
    command = ["optimize", str(source), "-o", str(tmp_path / "out.onnx"), "--input-value"]
    assert main([*command, "rate=8000"]) == 0
    assert "If" not in ops(onnx.load(tmp_path / "out.onnx")) and "not compared" not in capsys.readouterr().out
    assert main([*command, "rate=fast"]) == 2
